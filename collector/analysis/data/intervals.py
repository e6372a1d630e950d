"""Unions of intervals of time, and how much of a window they cover."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collector.analysis.data.shelf import STRIDE, HeldPiece, Piece, Shelf

Times = NDArray[np.int64]

STRETCH_INTERVALS = 1 << 18


class Union:
    """The time that a set of intervals covers.

    Each piece is merged as it is added, so nested spans take no room. With a `shelf`, those of a
    long run go to disk, and only `intervals` needs the memory for all of them.
    """

    def __init__(self, *others: "Union", shelf: Shelf | None = None) -> None:
        self._pieces: list[Piece] = [piece for other in others for piece in other._pieces]
        self._shelf = shelf

    def add(self, start: NDArray[Any], duration: NDArray[Any]) -> "Union":
        if len(start):
            piece = HeldPiece(*_merged(start, start + duration))
            self._pieces += self._shelf.keep(piece) if self._shelf else [piece]
        return self

    @property
    def extent(self) -> tuple[int, int] | None:
        """From the first start to the last end."""
        if not self._pieces:
            return None
        return min(each.low for each in self._pieces), max(each.high for each in self._pieces)

    def length(self) -> int:
        stretches = itertools.starmap(self._between, self._stretches())
        return sum(int((end - start).sum()) for start, end in stretches)

    def intervals(self) -> tuple[Times, Times]:
        """The starts and the ends of its separate intervals, in order."""
        if not self._pieces:
            return np.empty(0, np.int64), np.empty(0, np.int64)
        pieces = (each.read() for each in self._pieces)
        return _merged(*map(np.concatenate, zip(*pieces, strict=True)))

    def within(self, low: Times, high: Times) -> Times:
        """The time that is covered in each window."""
        covered = np.zeros(len(low), np.int64)
        for start, end in self._touching(low, high):
            before = np.concatenate([[0], np.cumsum(end - start)])
            for time, sign in ((high, 1), (low, -1)):
                begun = np.searchsorted(start, time, side="right")
                covered += sign * (
                    before[begun] - np.maximum(end[begun - 1] - time, 0) * (begun > 0)
                )
        return covered

    def around(self, low: Times, high: Times) -> "Union":
        """A smaller union that is the same in each window, and until it is next covered after."""
        found = Union()
        if extent := self.extent:  # which follows any window before it
            found.add(np.array(extent[:1]), np.zeros(1, np.int64))
        for start, end in self._touching(low, high):
            first, after = np.searchsorted(end, low), np.searchsorted(start, high) + 1
            begun, ended = (np.bincount(each, minlength=len(start) + 2) for each in (first, after))
            is_kept = np.cumsum(begun - ended)[: len(start)] > 0
            found.add(start[is_kept], (end - start)[is_kept])
        return found

    def _stretches(self) -> Iterable[tuple[int, int]]:
        """Its time, cut at some starts into stretches that each need little memory."""
        if (extent := self.extent) is None:
            return ()
        starts = np.sort(np.concatenate([each.some_starts for each in self._pieces]))
        cuts = np.unique(starts[:: STRETCH_INTERVALS // STRIDE]).tolist()
        return itertools.pairwise([*cuts, extent[1]])

    def _touching(self, low: Times, high: Times) -> Iterator[tuple[Times, Times]]:
        """The intervals of each stretch that some window touches."""
        for first, last in self._stretches():
            if ((low <= last) & (high >= first)).any():
                yield self._between(first, last)

    def _between(self, low: int, high: int) -> tuple[Times, Times]:
        """All pieces merged, and cut to one stretch."""
        inside = []
        for piece in self._pieces:
            if piece.low <= high and piece.high >= low:
                start, end = piece.read()
                rows = slice(np.searchsorted(end, low), np.searchsorted(start, high, "right"))
                inside.append((start[rows].clip(low, high), end[rows].clip(low, high)))
        return _merged(*map(np.concatenate, zip(*inside, strict=True)))


def _merged(start: NDArray[Any], end: NDArray[Any]) -> tuple[Times, Times]:
    order = np.argsort(start, kind="stable")
    start, reach = start[order], np.maximum.accumulate(end[order])
    is_first = np.concatenate([[True], start[1:] > reach[:-1]])
    return start[is_first], reach[np.append(is_first[1:], True)]
