"""The launch rule for whole batches. The job's own version must give the same answers."""

from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from collector.nodes import CaptureOptions

Mask = NDArray[np.bool_]

MAX_RANGES = 65_536


@attrs.define
class Counters:
    """How far one device of one client has come."""

    seen: int = 0
    matched: int = 0
    captured: int = 0

    def decide(self, options: CaptureOptions, wanted: Mask) -> Mask:
        """Which of these launches are captured.

        They are the ones inside `steps` and `ranks`, in the order they start. `wanted` says which
        pass `range` and `kernel_name`.
        """
        skipped = max(0, options.launch_skip_before_match - self.seen)
        self.seen += len(wanted)
        matches = np.flatnonzero(wanted[skipped:]) + skipped
        skipped = max(0, options.launch_skip - self.matched)
        self.matched += len(matches)
        chosen = matches[skipped:]
        if options.launch_count is not None:
            chosen = chosen[: options.launch_count - self.captured]
        self.captured += len(chosen)
        captured = np.zeros(len(wanted), bool)
        captured[chosen] = True
        return captured

    def is_complete(self, options: CaptureOptions) -> bool:
        return options.launch_count is not None and self.captured >= options.launch_count


def in_steps(options: CaptureOptions, steps: NDArray[Any]) -> Mask:
    if options.step_intervals is None:
        return np.ones(len(steps), bool)
    inside = np.zeros(len(steps), bool)
    for first, last in options.step_intervals:
        inside |= (steps >= first) & (steps <= last)
    return inside


class Ranges:
    """The latest ranges of the rule's name, for launches that only their times can place."""

    def __init__(self) -> None:
        self._rows = np.empty((0, 3), np.int64)

    def add(self, start: NDArray[Any], end: NDArray[Any], thread: NDArray[Any]) -> None:
        if len(start):
            rows = np.concatenate([self._rows, np.column_stack([start, end, thread])])
            self._rows = rows[np.argsort(rows[:, 0], kind="stable")][-MAX_RANGES:]

    def contain(self, start: NDArray[Any], end: NDArray[Any], thread: NDArray[Any]) -> Mask:
        """Whether each launch lies inside a range of its thread; with no thread, inside any."""
        inside = np.zeros(len(start), bool)
        for each in np.unique(thread):
            rows = self._rows if each < 0 else self._rows[self._rows[:, 2] == each]
            if len(rows):
                latest = np.searchsorted(rows[:, 0], start, side="right") - 1
                reach = np.maximum.accumulate(rows[:, 1])
                inside |= (thread == each) & (latest >= 0) & (reach[latest] >= end)
        return inside
