"""Unions of intervals of time, and how much of a window they cover."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Times = NDArray[np.int64]

STRETCH_INTERVALS = 1 << 18
_STRIDE = 256


class Union:
    """The time that a set of intervals covers.

    Each piece is merged as it is added, so nested spans take no room.
    """

    def __init__(self, *others: "Union") -> None:
        self._pieces: list[tuple[Times, Times]] = [p for other in others for p in other._pieces]

    def add(self, start: NDArray[Any], duration: NDArray[Any]) -> "Union":
        if len(start):
            self._pieces.append(_merged(start, start + duration))
        return self

    @property
    def extent(self) -> tuple[int, int] | None:
        """From the first start to the last end."""
        if not self._pieces:
            return None
        return min(int(s[0]) for s, _ in self._pieces), max(int(e[-1]) for _, e in self._pieces)

    def length(self) -> int:
        return sum(int((end - start).sum()) for start, end in self._stretches())

    def intervals(self) -> tuple[Times, Times]:
        """The starts and the ends of its separate intervals, in order."""
        if not self._pieces:
            return np.empty(0, np.int64), np.empty(0, np.int64)
        return _merged(*map(np.concatenate, zip(*self._pieces, strict=True)))

    def within(self, low: Times, high: Times) -> Times:
        """The time that is covered in each window."""
        covered = np.zeros(len(low), np.int64)
        for start, end in self._stretches():
            before = np.concatenate([[0], np.cumsum(end - start)])
            for time, sign in ((high, 1), (low, -1)):
                begun = np.searchsorted(start, time, side="right")
                covered += sign * (
                    before[begun] - np.maximum(end[begun - 1] - time, 0) * (begun > 0)
                )
        return covered

    def _stretches(self) -> Iterator[tuple[Times, Times]]:
        """All pieces merged, one stretch of time after another, to need little memory on top."""
        if (extent := self.extent) is None:
            return
        starts = np.sort(np.concatenate([start[::_STRIDE] for start, _ in self._pieces]))
        cuts = [*np.unique(starts[:: STRETCH_INTERVALS // _STRIDE]).tolist(), extent[1]]
        for low, high in itertools.pairwise(cuts):
            rows = (
                (
                    start,
                    end,
                    slice(np.searchsorted(end, low), np.searchsorted(start, high, "right")),
                )
                for start, end in self._pieces
            )
            inside = zip(*((start[some], end[some]) for start, end, some in rows), strict=True)
            start, end = (np.concatenate(each).clip(low, high) for each in inside)
            yield _merged(start, end)


def _merged(start: NDArray[Any], end: NDArray[Any]) -> tuple[Times, Times]:
    order = np.argsort(start, kind="stable")
    start, reach = start[order], np.maximum.accumulate(end[order])
    is_first = np.concatenate([[True], start[1:] > reach[:-1]])
    return start[is_first], reach[np.append(is_first[1:], True)]
