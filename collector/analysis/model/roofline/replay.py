"""Runs some steps again on paper, with one cost changed, to see how much shorter they get.

The host works through its calls, and the device through its queue. A kernel starts when it has
been launched and the one before it is over. A host that waits for the device goes on when the
queue is empty. So the time between two such waits stands alone, and steps are joined in a ring.
What is saved on the side that is not the bottleneck comes out as nothing.
"""

import functools
from typing import NamedTuple

import attrs
import numpy as np

from collector.analysis.model.busy_lines import helpers_of
from collector.analysis.model.roofline.calls import Calls
from collector.analysis.model.roofline.waits import Waits
from collector.analysis.reading.columns import Columns
from collector.intervals import Intervals, Mask, Times
from collector.vocabulary.activities import Activity
from collector.vocabulary.kinds import NONE

CALL_GAP_NS = 50_000  # up to this much before a call is the cost of making it
FULL_QUEUE, LAUNCH_NS = 512, 20_000  # behind so many kernels, a longer launch is a wait for room
UNPROFILED = 0.5  # of a host's time in a trace, that may be left without that trace's profiler
LEAST_PACE = 0.2  # the same for our own tracer
KNOCK_ON = 0.6  # on a CPU the rest may get quicker by so much of the share that was saved
SPAN_NS = 1000  # what recording one span costs a job
LOADER_SHARE = 0.1  # of a usual step in a wait for workers, from which those set the pace


@attrs.frozen(eq=False, kw_only=True)
class Change:
    """What a fix does to the sampled steps. Whatever is None stays as it was."""

    time_ns: np.ndarray | None = None  # for each call
    task_ns: np.ndarray | None = None  # for each of the device's tasks
    host_share: np.ndarray | None = None  # for each call, what is left of the cost of making it
    host_cut: Intervals = attrs.Factory(Intervals)  # other time of the host's that goes
    no_waits: Intervals = attrs.Factory(Intervals)  # the synchronizations in it go too


class Replayed(NamedTuple):
    """The time of the sampled steps, before a change and after it."""

    before_ns: float
    after_ns: float


@attrs.frozen(eq=False, slots=False)
class Timeline:
    """Of the calls' steps."""

    calls: Calls

    def replayed(self, change: Change) -> list[Replayed]:
        """One for each end of what is not known of the host."""
        whole_ns: float = self.calls.sample.time_ns
        if self._is_paced_by_workers:
            return [Replayed(whole_ns, whole_ns)]
        if self.calls.is_on_a_device:
            return [
                Replayed(self._period_ns(Change(), pace), self._period_ns(change, pace))
                for pace in self._host_paces
            ]
        time_ns = self.calls["time_ns"]
        saved_ns = 0 if change.time_ns is None else (time_ns - change.time_ns).sum()
        if change.host_share is not None:  # the Python between the calls
            saved_ns += ((1 - change.host_share) * (self._call_costs[1] - time_ns).clip(0)).sum()
        saved_ns += change.host_cut.total
        # The job that is to gain runs without collector, whose cost is in these steps.
        whole_ns = max(whole_ns - self._recording_ns, saved_ns, 1)
        # Fewer and smaller tensors also spare the other calls cache misses and page faults.
        left_ns = whole_ns - saved_ns
        return [Replayed(whole_ns, left_ns * (1 - n * saved_ns / whole_ns)) for n in (0, KNOCK_ON)]

    @property
    def _recording_ns(self) -> float:
        """As far as it lies outside the calls. It is not known of another profiler."""
        sample, loop = self.calls.sample, self.calls.steps.loop
        if loop.dataset.clients[loop.client].imported or loop.steps.slowed_ns.any():
            return 0
        return min(SPAN_NS * sample.is_of_the_loop.sum(), max(sample.time_ns - sample.busy_ns, 0))

    @functools.cached_property
    def _is_paced_by_workers(self) -> bool:
        """Then a quicker step only waits longer for its batch."""
        steps = self.calls.steps
        if self.calls.is_on_a_device and not self._device_is_starved:
            return False
        waited_ns = np.median(steps.series((Activity.DATA,)))
        return bool(helpers_of(steps.loop) and waited_ns >= LOADER_SHARE * steps.mean_ns)

    @property
    def _device_is_starved(self) -> bool:
        tasks, sample = self.calls.sample.tasks, self.calls.sample
        busy_ns = Intervals.of(tasks["start_ns"], tasks["duration_ns"]).total
        return busy_ns < (1 - LOADER_SHARE) * sample.time_ns

    @functools.cached_property
    def waits(self) -> Waits:
        return Waits(self.calls.sample)

    @functools.cached_property
    def _host_work(self) -> Intervals:
        sample = self.calls.sample
        ours = sample.steps.loop.overheads[Activity.COLLECTOR]
        return sample.when.without(Intervals.union(self.waits.blocked, ours, self._waits_for_room))

    @property
    def _waits_for_room(self) -> Intervals:
        """Not every tracer says when a launch is held up by a full queue."""
        tasks = self.calls.sample.tasks
        launch_ns = np.sort(tasks["launch_ns"])
        pending = np.arange(len(launch_ns)) - np.searchsorted(tasks["start_ns"], launch_ns)
        is_held = (pending[1:] >= FULL_QUEUE) & (np.diff(launch_ns) > LAUNCH_NS)
        return Intervals(launch_ns[:-1][is_held] + LAUNCH_NS, launch_ns[1:][is_held])

    @functools.cached_property
    def _host_paces(self) -> list[float]:
        """What would be left of the host's time without a tracer of kernels."""
        steps = self.calls.steps
        loop, table = steps.loop, steps.loop.steps
        if loop.dataset.clients[loop.client].imported:
            return [1, UNPROFILED]
        is_untraced = table.is_undisturbed & ~table.has_kernels & ~table.is_warm_up
        if not (loop.has_steps and is_untraced.any()):
            return [1]
        # In the quickest untraced step the host has had the least to wait for.
        lengths = table.windows.lengths - loop.activities[Activity.DEVICE_WAIT]
        quickest_ns = max(lengths[is_untraced].min(), 1)
        return [self._fitted(min(quickest_ns * steps.size / max(self._host_work.total, 1), 1))]

    def _fitted(self, pace: float) -> float:
        """That pace, or the lower one that gives the steps' time.

        Untraced steps hide their waits for copies and frees, and so make the host seem slower.
        """
        wanted_ns, low, high = self.calls.sample.time_ns, LEAST_PACE * pace, pace
        if not self._period_ns(Change(), low) < wanted_ns < self._period_ns(Change(), high):
            return pace
        while high - low > pace / 100:
            middle = (low + high) / 2
            is_slow = self._period_ns(Change(), middle) > wanted_ns
            low, high = (low, middle) if is_slow else (middle, high)
        return high

    @functools.cached_property
    def _call_costs(self) -> tuple[Times, Times]:
        """For each call, when it has been made, and what making it has cost the host."""
        spans, rows = self.calls.sample.spans, self.calls["row"]
        start_ns = spans["start_ns"][rows]
        # On a CPU, a call around others has only its own time.
        length_ns = (
            spans["duration_ns"][rows] if self.calls.is_on_a_device else self.calls["time_ns"]
        )
        end_ns = np.maximum.accumulate(start_ns + length_ns)
        since_ns = np.maximum(start_ns - CALL_GAP_NS, np.append(0, end_ns[:-1]))
        return start_ns, self._host_work.without(self.waits.every).covered(since_ns, end_ns)

    @functools.cached_property
    def _queue(self) -> Columns:
        """For each task, by how much it delays those behind it, and what of that it ran alone."""
        tasks = self.calls.sample.tasks
        start_ns, end_ns = tasks["start_ns"], tasks["start_ns"] + tasks["duration_ns"]
        reach_ns = np.maximum.accumulate(end_ns)
        before_ns = np.append(start_ns[0], reach_ns[:-1])
        # A kernel whose predecessor is not among these may have waited for that.
        is_first = np.diff(self.calls.sample.when.row_at(tasks["launch_ns"]), prepend=-2) != 0
        ready_ns = np.where(is_first, start_ns, tasks["launch_ns"])
        following_ns = np.append(start_ns[1:], end_ns[-1])
        return {
            "delay_ns": (reach_ns - np.maximum(before_ns, ready_ns)).clip(0),
            "alone_ns": (np.minimum(end_ns, following_ns) - np.maximum(before_ns, start_ns)).clip(
                0
            ),
        }

    def _delays_ns(self, change: Change) -> np.ndarray:
        """A kernel that runs beside another saves nothing while that one goes on."""
        tasks, owners = self.calls.sample.tasks, self.calls.task_calls
        left = np.ones(len(owners))
        if change.time_ns is not None:
            left = np.where(owners == NONE, 1, (change.time_ns / self.calls["time_ns"])[owners])
        if change.task_ns is not None:
            left *= change.task_ns / np.maximum(tasks["duration_ns"], 1)
        return np.asarray(self._queue["delay_ns"] - (1 - left) * self._queue["alone_ns"])

    def _period_ns(self, change: Change, host_pace: float) -> float:
        call_ns, cost_ns = self._call_costs
        left = 1 if change.host_share is None else change.host_share
        saved_ns = np.append(0, np.cumsum((1 - left) * cost_ns))
        syncs = self.waits.synchronizations
        is_kept: Mask = ~change.no_waits.holds(syncs.middles)
        cut = Intervals.union(change.host_cut, syncs.select(~is_kept)).within(self._host_work)

        def host_ns(times: Times) -> np.ndarray:
            """How long the host has worked by then."""
            since = np.full(len(times), self.calls.sample.when.start[0])
            gone_ns = saved_ns[np.searchsorted(call_ns, times)] + cut.covered(since, times)
            return np.asarray(host_pace * (self._host_work.covered(since, times) - gone_ns))

        launch_ns = self.calls.sample.tasks["launch_ns"]
        [whole_ns] = host_ns(self.calls.sample.when.end[-1:])
        # What a call takes after the queue is empty is the host's work, and delays what follows.
        ends = self.waits.done_ns(syncs.end - 1).clip(*syncs)[is_kept]
        parts = np.searchsorted(ends, launch_ns)
        return _ring_ns(host_ns(launch_ns), self._delays_ns(change), parts, host_ns(ends), whole_ns)


def _ring_ns(
    ready_ns: np.ndarray, delay_ns: np.ndarray, parts: Times, syncs_ns: np.ndarray, whole_ns: float
) -> float:
    """The time of one round. Times are on the host's clock, and `parts` counts earlier syncs."""
    if not len(syncs_ns):
        return float(max(whole_ns, delay_ns.sum()))
    # What comes before the first sync follows what comes after the last.
    is_wrapped = parts == 0
    ready_ns, parts = ready_ns + whole_ns * is_wrapped, np.where(is_wrapped, len(syncs_ns), parts)
    order = np.lexsort((is_wrapped, parts))
    ready_ns, delay_ns, parts = ready_ns[order], delay_ns[order], parts[order]
    queued_ns = np.cumsum(delay_ns)
    behind_ns = queued_ns[np.searchsorted(parts, parts, "right") - 1] - queued_ns + delay_ns
    done_ns = np.append(syncs_ns[1:], syncs_ns[0] + whole_ns)
    np.maximum.at(done_ns, parts - 1, ready_ns + behind_ns)
    return float((done_ns - syncs_ns).sum())
