"""When a loop is held up, and what its samples saw: all that is rare enough to hold in memory."""

import collections
import functools

import attrs
import numpy as np

from collector.analysis.model.locations import Location, Locations, locations
from collector.analysis.model.processes import uses_a_device
from collector.analysis.model.samples import as_samples, device_waits, sample_rows
from collector.analysis.model.steps import Steps
from collector.analysis.reading.columns import Columns, grouped, pick
from collector.analysis.reading.dataset import Dataset
from collector.analysis.reading.sums import sums
from collector.analysis.reading.totals import totals
from collector.intervals import Intervals, Mask, Times
from collector.vocabulary.activities import OVERHEADS, PASSES, Activity
from collector.vocabulary.frameworks import Call
from collector.vocabulary.kinds import NONE

# These hold up a whole process, or are done for the loop by other threads.
_ON_ANY_THREAD = (
    *(Activity.COLLECTOR, Activity.COMPILATION, Activity.GARBAGE_COLLECTION),
    *(Activity.BACKWARD, Activity.OPERATORS),
)
_FOR_COLLECTIVES = 0.8  # of a line's waiting that lies beside collectives, if it waits for those
_COLUMNS = ("thread", "device", "start_ns", "duration_ns")


@attrs.frozen(eq=False, slots=False)
class HostSpans:
    """Those of one loop. Operators are left out, as there are too many."""

    dataset: Dataset
    client: int
    steps: Steps

    @property
    def locations(self) -> Locations:
        return self.dataset.once(locations)[self.client]

    def is_stepping(self, threads: Times) -> Mask:
        """For each thread, whether it takes the steps."""
        is_stepping: Mask = (threads == self.steps.thread) | (self.steps.thread == NONE)
        return is_stepping

    def is_own(self, threads: Times) -> Mask:
        """For each thread, whether it takes the steps, runs their backward passes or is unknown."""
        others = [NONE, *self.dataset.once(_autograd_threads)[self.client]]
        return self.is_stepping(threads) | np.isin(threads, others)

    @functools.cached_property
    def samples(self) -> Columns:
        """Of the thread that takes the steps."""
        return as_samples(self._stepping(self.dataset.once(sample_rows)))

    def _stepping(self, rows: Columns) -> Columns:
        return pick(rows, (rows["client"] == self.client) & self.is_stepping(rows["thread"]))

    def time_of(self, labels: Mask, activity: str = Activity.DATA) -> Intervals:
        """Of the spans with these labels, on the threads on which that activity counts."""
        spans = self.dataset.once(_rare_spans)[self.client]
        rows = labels[spans["label"]] & is_of_the_loop(self, activity, spans["thread"])
        return Intervals.of(spans["start_ns"][rows], spans["duration_ns"][rows])

    @functools.cached_property
    def collectives(self) -> Intervals:
        """When any runs, on any thread."""
        return self.time_of(self.dataset.labels.is_kind("communication"), Activity.OPERATORS)

    @functools.cached_property
    def _spanned(self) -> dict[Activity, Intervals]:
        masks = dict(self.dataset.once(meanings))
        masks[Activity.COMMUNICATION] = masks[Activity.COMMUNICATION] | self.dataset.labels.is_kind(
            "communication"
        )
        return {each: self.time_of(masks[each], each) for each in OVERHEADS}

    @functools.cached_property
    def sampled_waits(self) -> Intervals:
        """The waits for the device that only samples show."""
        if not uses_a_device(self.dataset):
            return Intervals()
        rows = self._stepping(self.dataset.once(device_waits))
        waits = Intervals.of(rows["time_ns"], rows["duration_ns"])
        return waits.without(Intervals.union(*self._spanned.values()))

    @functools.cached_property
    def overheads(self) -> dict[Activity, Intervals]:
        """When each of OVERHEADS goes on, whatever else does."""
        waits = Intervals.union(self._spanned[Activity.DEVICE_WAIT], self.sampled_waits)
        return self._spanned | {Activity.DEVICE_WAIT: waits}

    def overhead_at(self, times: Times) -> Times:
        """For each time, the place in OVERHEADS of the first that goes on, or NONE."""
        holding = [self.overheads[each].holds(times) for each in OVERHEADS]
        return np.select(holding, range(len(holding)), NONE)

    @functools.cached_property
    def waits_for_a_collective(self) -> Mask:
        """For each sample. Such a wait is inside torch, or at a line that waits only for those."""
        samples = self.samples
        is_beside = self.collectives.holds(samples["time_ns"])
        if not is_beside.any():
            return is_beside
        waits = pick(samples | {"is_beside": is_beside}, ~samples["running"])
        by_stack = sums([waits], ("stack", "is_beside"), "duration_ns")
        spare_ns: dict[Location, float] = collections.defaultdict(float)
        for (stack, beside), (_, ns) in by_stack.items():
            spare_ns[self.locations.of_stack(stack)] += ns * (beside - _FOR_COLLECTIVES)
        stacks = [
            stack
            for stack, _ in by_stack
            if self.locations.catalog.stack(stack).is_in_torch
            or spare_ns[self.locations.of_stack(stack)] >= 0
        ]
        return is_beside & ~samples["running"] & np.isin(samples["stack"], stacks)

    @property
    def share_waiting(self) -> float:
        """Of its time outside operators while a collective runs, the share in which it waits."""
        times, lengths = self.samples["time_ns"], self.samples["duration_ns"]
        is_beside = self.collectives.holds(times) & self.steps.windows.holds(times)
        if is_beside.any():
            is_beside &= self.overhead_at(times) == NONE
        if not (whole_ns := lengths[is_beside].sum()):
            return 1
        return float(lengths[is_beside & self.waits_for_a_collective].sum() / whole_ns)


def is_of_the_loop(loop: HostSpans, activity: str, threads: Times) -> Mask:
    """For each thread, whether that activity counts for the loop there."""
    if activity == Activity.DATA:  # another thread loads ahead, and keeps nobody waiting
        return loop.is_stepping(threads)
    # Without steps there is no loop to speak of: a server's requests may be on any thread.
    return loop.is_own(threads) | (activity in _ON_ANY_THREAD or not loop.steps.are_numbered)


def meanings(dataset: Dataset) -> dict[Activity, Mask]:
    """The labels of each activity that the host's spans show. Ask through `dataset.once`."""
    masks = {each: dataset.labels.means(each) for each in (*OVERHEADS, *PASSES, Activity.OPERATORS)}
    if uses_a_device(dataset):
        masks[Activity.DEVICE_WAIT] = dataset.labels.means(Activity.DEVICE_WAIT, Call.RESULT_WAIT)
    return masks


def _rare_spans(dataset: Dataset) -> dict[int, Columns]:
    masks = [dataset.once(meanings)[each] for each in OVERHEADS]
    spans = dataset.all_spans(
        _COLUMNS, np.any([*masks, dataset.labels.is_kind("communication")], 0)
    )
    by_client = {n: own for (n,), own in grouped(pick(spans, spans["device"] == NONE), "client")}
    nothing = pick(spans, spans["client"][:0])
    return {client: by_client.get(client, nothing) for client in range(len(dataset.clients))}


def _autograd_threads(dataset: Dataset) -> list[set[int]]:
    threads: list[set[int]] = [set() for _ in dataset.clients]
    nodes = totals(dataset, ["thread", "duration_ns"], dataset.labels.means(Call.AUTOGRAD_NODE))
    for client, thread in sums(nodes, ("client", "thread"), "duration_ns"):
        threads[client].add(thread)
    return threads
