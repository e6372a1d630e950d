"""Chooses the windows of a long run whose spans are read, to learn why its device is idle.

How long the device is idle is known for every window, but why only for a few. Evenly spaced ones
would miss a rare stall or count it many times over, and fall in step with work that recurs. So each
window is chosen in proportion to its idle time, and stands for as much idle time as it was chosen.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from collector.analysis.causes.loop import Loop
from collector.analysis.causes.operators import MAX_SPANS, affordable
from collector.analysis.causes.stretches import Stretches
from collector.analysis.data.device_time import DeviceTime
from collector.analysis.data.intervals import Times, Union
from collector.analysis.data.sample import spread
from collector.vocabulary.kinds import NONE

MAX_WINDOWS = 50
SPANS_A_TASK = 10  # generously: its launch, and the operators and modules around that

Rows = NDArray[np.int64]


class IdleSample(NamedTuple):
    """Some windows in the order of time, and how many times the idle time of each counts."""

    low: Times
    high: Times
    weights: NDArray[np.float64]
    share: float  # of all windows

    @property
    def when(self) -> Stretches:
        return Stretches.of(self.low, self.high - self.low)

    def weighed(self, times: Times, lengths: Times) -> Times:
        """What some lengths of idle time stand for, which begin at these times."""
        weights = self.weights[np.searchsorted(self.low, times, "right") - 1]
        return np.rint(lengths * weights).astype(np.int64)


def sample_of(loop: Loop, time: DeviceTime, rows: Rows, idle_ns: Times) -> IdleSample:
    """Of these rows of the device's windows, each of which is idle for so long."""
    low, high = time.low[rows], time.high[rows]
    if time.steps[rows[0]] != NONE:
        return _by_idle_time(low, high, idle_ns, _affordable_windows(loop, time, rows))
    if (spans := _spans_of(loop, time)) <= 2 * MAX_SPANS:
        return _by_idle_time(low, high, idle_ns, len(rows))
    low, high = _sliced(low, high, spans * MAX_WINDOWS // MAX_SPANS)
    idle_ns = high - low - Union(time.computing, time.communicating).within(low, high)
    return _by_idle_time(low, high, idle_ns, MAX_WINDOWS)


def _spans_of(loop: Loop, time: DeviceTime) -> int:
    """About how many the process has in the time that the reader has chosen."""
    stored, chosen = loop.dataset.clients[loop.client].spans_stored, loop.dataset.selection
    is_whole = chosen.since_ns is None and chosen.until_ns is None
    return stored if is_whole else min(stored, SPANS_A_TASK * time.tasks)


def _affordable_windows(loop: Loop, time: DeviceTime, rows: Rows) -> int:
    if loop.has_steps:
        return len(affordable(loop, rows, MAX_WINDOWS))
    most = MAX_SPANS * len(time.steps) // max(_spans_of(loop, time), 1)
    return min(max(most, 1), MAX_WINDOWS)


def _sliced(low: Times, high: Times, count: int) -> tuple[Times, Times]:
    """The same time, in about so many slices."""
    length_ns = max(int((high - low).sum()) // count, 1)
    starts = [np.arange(first, last, length_ns) for first, last in zip(low, high, strict=True)]
    limits = np.repeat(high, list(map(len, starts)))
    return np.concatenate(starts), np.minimum(np.concatenate(starts) + length_ns, limits)


def _by_idle_time(low: Times, high: Times, idle_ns: Times, most: int) -> IdleSample:
    if len(low) <= most or not idle_ns.any():
        rows = spread(np.arange(len(low)), most)
        return IdleSample(low[rows], high[rows], np.ones(len(rows)), len(rows) / len(low))
    # Windows that are alike come together, so each sort gets its share. Equal ones are shuffled.
    order = np.lexsort((np.random.default_rng(0).random(len(low)), idle_ns))
    portion_ns = idle_ns.sum() / most
    middles = (np.arange(most) + 0.5) * portion_ns
    chosen = order[np.searchsorted(np.cumsum(idle_ns[order]), middles)]
    rows, portions = np.unique(chosen, return_counts=True)
    weights = portions * portion_ns / idle_ns[rows]
    return IdleSample(low[rows], high[rows], weights, len(rows) / len(low))
