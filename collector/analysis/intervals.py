"""Unions of intervals of time, and how much of a window they cover."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Times = NDArray[np.int64]


class Union:
    """Each piece is merged as it is added, so nested spans take no room."""

    def __init__(self, *others: "Union") -> None:
        self._pieces: list[tuple[Times, Times]] = [p for other in others for p in other._pieces]

    def add(self, start: NDArray[Any], duration: NDArray[Any]) -> "Union":
        if len(start):
            self._pieces.append(_merged(start, start + duration))
        return self

    @property
    def bounds(self) -> tuple[Times, Times]:
        """The starts and the ends, in order and apart."""
        if not self._pieces:
            return np.empty(0, np.int64), np.empty(0, np.int64)
        if len(self._pieces) > 1:
            self._pieces = [_merged(*map(np.concatenate, zip(*self._pieces, strict=True)))]
        return self._pieces[0]

    def within(self, low: Times, high: Times) -> Times:
        """The time that is covered in each window."""
        start, end = self.bounds
        if not len(start):
            return np.zeros(len(low), np.int64)
        before = np.concatenate([[0], np.cumsum(end - start)])

        def until(time: Times) -> Times:
            begun = np.searchsorted(start, time, side="right")
            return np.asarray(before[begun] - np.maximum(end[begun - 1] - time, 0) * (begun > 0))

        return until(high) - until(low)


def _merged(start: NDArray[Any], end: NDArray[Any]) -> tuple[Times, Times]:
    order = np.argsort(start, kind="stable")
    start, reach = start[order], np.maximum.accumulate(end[order])
    is_first = np.concatenate([[True], start[1:] > reach[:-1]])
    return start[is_first], reach[np.append(is_first[1:], True)]
