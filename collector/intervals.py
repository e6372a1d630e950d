"""Intervals of time, and the two things that every measure of a step is built from.

`end_to_end` turns steps' own spans into windows that leave no time out. `divide` gives each moment
of some windows to the first of several activities that goes on in it. Times are nanoseconds.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from collector.vocabulary.kinds import NONE

Times = NDArray[np.int64]
Mask = NDArray[np.bool_]
K = TypeVar("K")

NO_TIMES: Times = np.empty(0, np.int64)
_EARLIEST, _LATEST = np.iinfo(np.int64).min, np.iinfo(np.int64).max


class Intervals(NamedTuple):
    """Intervals that are in order and do not overlap. They may touch, as steps do."""

    start: Times = NO_TIMES
    end: Times = NO_TIMES

    @classmethod
    def of(cls, start: Times, duration: Times) -> "Intervals":
        """The time that some spans cover. Those may overlap, and be in any order."""
        return cls._merged(start, start + duration)

    @classmethod
    def union(cls, *several: "Intervals") -> "Intervals":
        """The time that any of them covers."""
        return cls._merged(*map(np.concatenate, zip(cls(), *several, strict=True)))

    @classmethod
    def _merged(cls, start: Times, end: Times) -> "Intervals":
        # Sorted apart, the ends show a gap wherever all that has begun has also ended.
        start, end = np.sort(start), np.sort(end)
        gaps = np.flatnonzero(start[1:] > end[:-1])
        return cls(np.append(start[:1], start[gaps + 1]), np.append(end[gaps], end[-1:]))

    @property
    def lengths(self) -> Times:
        return self.end - self.start

    @property
    def total(self) -> int:
        return int(self.lengths.sum())

    @property
    def extent(self) -> tuple[int, int]:
        """The first start and the last end. There must be an interval."""
        return int(self.start[0]), int(self.end[-1])

    @property
    def has_gaps(self) -> bool:
        return bool((self.start[1:] > self.end[:-1]).any())

    @property
    def middles(self) -> Times:
        return self.start + self.lengths // 2

    def select(self, rows: NDArray[Any] | slice) -> "Intervals":
        return Intervals(self.start[rows], self.end[rows])

    def row_at(self, times: Times) -> NDArray[np.int64]:
        """For each time, the row of the interval that holds it, or NONE."""
        rows = np.searchsorted(self.start, times, "right") - 1
        return np.where(times < np.append(self.end, _EARLIEST)[rows], rows, NONE)

    def holds(self, times: Times) -> Mask:
        """For each time, whether it lies in any interval."""
        if not len(self.start):
            return np.zeros(len(times), bool)
        begun = np.searchsorted(self.start, times, "right")
        is_held: Mask = times < np.append(_EARLIEST, self.end).take(begun)
        return is_held

    def touches(self, start: Times, end: Times) -> Mask:
        """For each span, whether it shares time with any interval."""
        next_start = np.append(self.start, _LATEST)[np.searchsorted(self.end, start, "right")]
        is_touching: Mask = next_start <= end
        return is_touching

    def covered(self, start: Times, end: Times) -> Times:
        """For each window, how much of it lies in the intervals. Windows may overlap."""
        if not len(self.start):
            return np.zeros(len(start), np.int64)
        before = np.append(0, np.cumsum(self.lengths))

        def until(times: Times) -> Times:
            begun = np.searchsorted(self.start, times, "right")
            still_to_come = np.maximum(self.end[begun - 1] - times, 0) * (begun > 0)
            return np.asarray(before[begun] - still_to_come)

        return until(end) - until(start)

    def between(self, first: int, last: int) -> "Intervals":
        """The part that lies between two times."""
        rows = slice(np.searchsorted(self.end, first), np.searchsorted(self.start, last, "right"))
        return Intervals(*(edges[rows].clip(first, last) for edges in self))

    def cut_at(self, *others: "Intervals") -> "Intervals":
        """The same time, in pieces that lie wholly in or out of each of the others."""
        cuts = np.concatenate([edges for each in (self, *others) for edges in each])
        cuts.sort(kind="stable")  # which merges the rows that are in order already
        pieces = Intervals(cuts[:-1], cuts[1:])
        return pieces.select(self.holds(pieces.start) & (pieces.lengths > 0))

    def within(self, other: "Intervals") -> "Intervals":
        pieces = self.cut_at(other)
        return pieces.select(other.holds(pieces.start))

    def without(self, other: "Intervals") -> "Intervals":
        pieces = self.cut_at(other)
        return pieces.select(~other.holds(pieces.start))


def end_to_end(start: Times, end: Times, follows: Mask) -> Intervals:
    """Steps' windows, from their own spans in the order they began.

    A step runs from the end of the one before to its own end. `follows` is false for a step whose
    predecessor was not recorded, which begins with its own span.
    """
    end = np.maximum.accumulate(end)
    previous_end = np.append(start[:1], end[:-1])
    return Intervals(np.where(follows, previous_end, np.maximum(start, previous_end)), end)


def divide(activities: Mapping[K, Intervals], start: Times, end: Times) -> dict[K, Times]:
    """Each activity's time in each window. Where several go on at once, the first takes it."""
    parts: dict[K, Times] = {}
    so_far, covered = Intervals(), np.zeros(len(start), np.int64)
    for activity, when in activities.items():
        before = covered
        if len(when.start):
            so_far = Intervals.union(so_far, when) if len(so_far.start) else when
            covered = so_far.covered(start, end)
        parts[activity] = covered - before
    return parts
