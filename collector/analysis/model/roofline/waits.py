"""When the host of some sampled steps waits for its device, and in which of the job's calls."""

import functools

import attrs
import numpy as np

from collector.analysis.model.device_work import device_work
from collector.analysis.model.locations import Location
from collector.analysis.model.roofline.sample import Sample
from collector.analysis.model.samples import SAMPLE_NS, cache_releases
from collector.analysis.model.span_sample import nearest_above
from collector.analysis.reading.interval_store import divide_stored
from collector.intervals import Intervals, Mask, Times
from collector.vocabulary.activities import Activity
from collector.vocabulary.frameworks import Call
from collector.vocabulary.kinds import NONE

CLOCK_ERROR_NS = 20_000  # between a device's times and the host's
LONG_CALL_NS = 100_000  # a call that only queues a copy is over sooner
PROMPT_NS = 200_000  # from its launch, by when a kernel starts on a device with nothing to do
LEAST_RECURRENCES = 3  # in a job without steps


@attrs.frozen(eq=False, slots=False)
class Waits:
    """A *synchronization* is a wait that lasts until the device's queue is empty."""

    sample: Sample

    def spans_meaning(self, *calls: Call) -> Mask:
        is_meant = self.sample.labels.means(*calls)[self.sample.spans["label"]]
        return np.asarray(is_meant & self.sample.is_of_the_loop)

    @functools.cached_property
    def is_operator(self) -> Mask:
        sample = self.sample
        return np.asarray(sample.labels.is_kind("op")[sample.spans["label"]])

    @functools.cached_property
    def outermost(self) -> Times:
        """For each span, the row of the outermost operator that it is or is in, or else its own."""
        up = self.sample.spans["up"]
        is_outer = self.is_operator & (nearest_above(up, self.is_operator) == NONE)
        above = nearest_above(up, is_outer)
        return np.where(above == NONE, np.arange(len(up)), above)

    @functools.cached_property
    def copy_calls(self) -> Times:
        """For each task, the row of the operator that launched it, or else of its launch."""
        tasks = self.sample.tasks
        operator = nearest_above(self.sample.spans["up"], self.is_operator)[tasks["row"]]
        is_copy = self.sample.labels.is_in("name", "aten::copy_")[self.sample.spans["label"]]
        return np.where((operator != NONE) & is_copy[operator], operator, tasks["up"])

    @functools.cached_property
    def _blocking_copies(self) -> Intervals:
        tasks, spans, labels = self.sample.tasks, self.sample.spans, self.sample.labels
        length_ns = spans["duration_ns"][self.copy_calls]
        returned_ns = spans["start_ns"][self.copy_calls] + length_ns
        # A copy of pageable memory may return once its last piece is staged.
        is_staged = labels.matching("Pageable")[tasks["label"]] & (tasks["start_ns"] <= returned_ns)
        is_awaited = tasks["start_ns"] + tasks["duration_ns"] <= returned_ns + CLOCK_ERROR_NS
        is_blocking = is_staged | (is_awaited & (length_ns >= LONG_CALL_NS))
        is_blocking &= (labels.is_kind("memcpy") & ~labels.matching("DtoD|PtoP"))[tasks["label"]]
        return self.sample.time_of(self.copy_calls[is_blocking])

    @functools.cached_property
    def sampled_releases(self) -> Intervals:
        """When Python's samples show `empty_cache()`."""
        loop = self.sample.steps.loop
        rows = loop.dataset.once(cache_releases)
        is_own = (rows["client"] == loop.client) & loop.is_stepping(rows["thread"])
        return self._widened(Intervals.of(rows["time_ns"][is_own], rows["duration_ns"][is_own]))

    @functools.cached_property
    def releases(self) -> Intervals:
        """When memory is given back to the driver. Spans are more exact than samples."""
        spanned = self.sample.time_of(self.spans_meaning(Call.DEVICE_FREE))
        return spanned if spanned.total else self.sampled_releases

    def _widened(self, sampled: Intervals) -> Intervals:
        """A call goes on after its last sample, though at most until the next operator."""
        sample = self.sample
        is_call = sample.labels.is_kind("op")[sample.spans["label"]] & sample.is_of_the_loop
        is_call &= self.outermost == np.arange(len(is_call))
        free = sample.when.without(self.sample.time_of(is_call))
        gap = free.row_at(sampled.end - 1)
        sampled, gap = sampled.select(gap != NONE), gap[gap != NONE]
        start = np.maximum(sampled.start, free.start[gap])
        return Intervals.of(start, np.minimum(sampled.end + SAMPLE_NS, free.end[gap]) - start)

    @functools.cached_property
    def every(self) -> Intervals:
        """The calls in which the host waits."""
        sample, loop = self.sample, self.sample.steps.loop
        # `.item()` of a tensor on the host, as of Adam's step count, calls no device.
        is_local = self.spans_meaning(Call.RESULT_WAIT) & (
            sample.spans["duration_ns"] < LONG_CALL_NS
        )
        is_local[sample.spans["up"][sample.spans["up"] != NONE]] = False
        not_these = Intervals.union(self.sample.time_of(is_local), loop.sampled_waits)
        spanned = loop.overheads[Activity.DEVICE_WAIT].without(not_these)
        sampled = self._widened(loop.sampled_waits)
        done_ns = self.done_ns(sampled.start) + CLOCK_ERROR_NS
        end = np.minimum(sampled.end, np.maximum(done_ns, sampled.end - SAMPLE_NS))
        sampled = Intervals(sampled.start, end).select(end > sampled.start)
        releases = self.releases.select(self._drains(self.releases))
        waits = Intervals.union(spanned, sampled, self._blocking_copies, releases)
        return waits.select(sample.when.holds(waits.start))

    @functools.cached_property
    def synchronizations(self) -> Intervals:
        """The other waits only keep the host's lead short."""
        is_full = self.sample.labels.means(Call.FULL_QUEUE)
        for_room = self.sample.steps.loop.time_of(is_full, Activity.DEVICE_WAIT)
        waits = self.every.select(~for_room.holds(self.every.middles))
        return waits.select(self._drains(waits))

    @functools.cached_property
    def blocked(self) -> Intervals:
        """The time of `every` but for what a synchronization takes on a device with no work."""
        tasks, syncs = self.sample.tasks, self.synchronizations
        end_ns = tasks["start_ns"] + tasks["duration_ns"]
        pending = Intervals.of(tasks["launch_ns"], end_ns - tasks["launch_ns"])
        first = syncs.select(self._follows_unread_work(syncs))
        following_ns = np.append(tasks["start_ns"], first.end.max(initial=0))
        until_ns = following_ns[np.searchsorted(tasks["start_ns"], first.start)]
        unread = Intervals(first.start, np.minimum(until_ns, first.start + self._busy_ns(first)))
        return self.every.without(syncs.without(Intervals.union(pending, unread)))

    def _busy_ns(self, waits: Intervals) -> Times:
        """For how long the device works in each. All of it, if the step before has no kernels."""
        loop, sample = self.sample.steps.loop, self.sample
        if not len(waits.start):
            return waits.lengths
        device = sample.spans["device"][sample.tasks["row"][0]]
        busy_ns = sum(
            ns
            for work in loop.dataset.once(device_work)
            if (work.client, work.device) == (loop.client, device)
            for ns in divide_stored(work.when, *waits).values()
        )
        is_known = np.append(False, loop.steps.has_kernels)[
            loop.steps.windows.row_at(waits.start).clip(0)
        ]
        return np.where(is_known, busy_ns, waits.lengths)

    @functools.cached_property
    def _by_launch(self) -> tuple[Times, Times, Times]:
        """When each task is launched, when it starts, and when all before it are done."""
        tasks = self.sample.tasks
        is_work = ~self.sample.labels.is_kind("communication")[tasks["label"]]
        order = np.argsort(tasks["launch_ns"], kind="stable")
        ends = np.where(is_work, tasks["start_ns"] + tasks["duration_ns"], 0)[order]
        done_ns = np.append(0, np.maximum.accumulate(ends))
        return tasks["launch_ns"][order], tasks["start_ns"][order], done_ns

    def done_ns(self, times: Times) -> Times:
        """For each time, when the tasks that were launched by then are over, or 0."""
        launch_ns, _, done_ns = self._by_launch
        return np.asarray(done_ns[np.searchsorted(launch_ns, times, "right")])

    def _follows_unread_work(self, waits: Intervals) -> Mask:
        """Whether nothing was launched since a step that is not in the sample."""
        launch_ns, read = self._by_launch[0], Intervals.union(self.sample.when)
        latest_ns = np.append(NONE, launch_ns)[np.searchsorted(launch_ns, waits.start, "right")]
        return np.asarray(latest_ns < read.start[read.row_at(waits.start)])

    def _drains(self, waits: Intervals) -> Mask:
        launch_ns, start_ns, _ = self._by_launch
        delay_ns = np.append(start_ns - launch_ns, 0)[np.searchsorted(launch_ns, waits.start)]
        is_empty = self.done_ns(waits.start) <= waits.end + CLOCK_ERROR_NS
        return np.asarray(is_empty & ~(self._follows_unread_work(waits) & (delay_ns > PROMPT_NS)))

    def recurs(self, times: Times) -> bool:
        """Whether something at these times is in most steps, or again and again between kernels."""
        sample, tasks = self.sample, self.sample.tasks
        if sample.steps.loop.has_steps:
            return 2 * len(set(sample.when.row_at(times).tolist()) - {NONE}) > sample.steps.size
        kernels_ns = np.sort(tasks["launch_ns"][sample.labels.is_kind("kernel")[tasks["label"]]])
        return len(set(np.searchsorted(kernels_ns, times).tolist())) >= LEAST_RECURRENCES

    def locations(self, calls: Intervals) -> list[Location]:
        """Each one's line, with the name of its outermost operator or of its runtime's call."""
        sample, loop = self.sample, self.sample.steps.loop
        spans, labels = sample.spans, sample.labels
        is_call = labels.is_kind("op", "api")[spans["label"]] & sample.is_of_the_loop
        rows = np.flatnonzero(is_call)
        start_ns = spans["start_ns"][rows]
        rows = rows[np.lexsort((-spans["duration_ns"][rows], start_ns))]
        # The first span that begins in each. Those inside it lead to the same operator.
        first = np.append(rows, NONE)[np.searchsorted(np.sort(start_ns), calls.start)]
        first = np.where((first != NONE) & (spans["start_ns"][first] < calls.end), first, NONE)
        seen_ns = loop.samples["time_ns"]
        order = np.argsort(seen_ns)
        stacks = np.append(loop.samples["stack"][order], NONE)
        at = np.searchsorted(seen_ns[order], calls.start)
        stacks = np.where(
            np.append(seen_ns[order], calls.end.max(initial=0))[at] < calls.end, stacks[at], NONE
        )

        @functools.cache
        def location(label: int, site: int, stack: int) -> Location:
            place = loop.locations.of_site(site) or loop.locations.of_stack(stack)
            return place._replace(span=None if label == NONE else labels["name"][label].as_py())

        outer = np.append(self.outermost, NONE)[first]
        label, site = (np.append(spans[name], NONE)[outer].tolist() for name in ("label", "site"))
        return list(map(location, label, site, stacks.tolist()))
