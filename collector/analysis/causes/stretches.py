"""Stretches of time that are in order and do not overlap."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from collector.analysis.data.columns import Mask, pick
from collector.analysis.data.intervals import Times, Union
from collector.vocabulary.kinds import NONE


class Stretches(NamedTuple):
    """Their starts and their ends."""

    low: Times = np.empty(0, np.int64)
    high: Times = np.empty(0, np.int64)

    @classmethod
    def of(cls, start: Times, duration: Times) -> "Stretches":
        """What some spans cover together."""
        return cls(*Union().add(start, duration).intervals())

    @property
    def lengths(self) -> Times:
        return self.high - self.low

    @property
    def total(self) -> int:
        return int(self.lengths.sum())

    @property
    def middles(self) -> Times:
        return self.low + self.lengths // 2

    def select(self, rows: NDArray[Any]) -> "Stretches":
        return Stretches(**pick(self._asdict(), rows))

    def row_at(self, times: Times) -> NDArray[np.int64]:
        """Which holds each time, or NONE."""
        rows = np.searchsorted(self.low, times, "right") - 1
        return np.where(times < np.append(self.high, np.iinfo(np.int64).min)[rows], rows, NONE)

    def holds(self, times: Times) -> Mask:
        if not len(self.low):
            return np.zeros(len(times), bool)
        rows = np.searchsorted(self.low, times, "right")
        found: Mask = times < np.append(np.iinfo(np.int64).min, self.high).take(rows)
        return found

    def touches(self, start: Times, end: Times) -> Mask:
        """For each span, whether it shares time with any."""
        following = np.append(self.low, np.iinfo(np.int64).max)
        found: Mask = following[np.searchsorted(self.high, start, "right")] <= end
        return found

    def cut_at(self, *others: "Stretches") -> "Stretches":
        """The same time, in pieces that lie wholly in or out of each of the others."""
        cuts = np.concatenate([edges for each in (self, *others) for edges in each])
        cuts.sort(kind="stable")  # which merges the rows that are in order already
        pieces = Stretches(cuts[:-1], cuts[1:])
        return pieces.select(self.holds(pieces.low) & (pieces.lengths > 0))

    def within(self, other: "Stretches") -> "Stretches":
        pieces = self.cut_at(other)
        return pieces.select(other.holds(pieces.low))

    def without(self, other: "Stretches") -> "Stretches":
        pieces = self.cut_at(other)
        return pieces.select(~other.holds(pieces.low))

    def joined(self, other: "Stretches") -> "Stretches":
        return Stretches.of(np.append(self.low, other.low), np.append(self.lengths, other.lengths))
