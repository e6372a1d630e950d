"""What a host was doing at any moment around some windows of its device."""

import collections

import numpy as np
from numpy.typing import NDArray

from collector.analysis.model.locations import Hotspot, Location
from collector.analysis.model.loop import Loop, Spent
from collector.analysis.model.operators import is_of_the_loop
from collector.analysis.model.span_sample import parent_rows
from collector.analysis.model.start_up import is_start_up
from collector.analysis.reading.columns import Columns, pick
from collector.analysis.reading.sums import sums
from collector.intervals import Intervals, Mask, Times
from collector.ordering import order_by
from collector.vocabulary.activities import OVERHEADS, Activity
from collector.vocabulary.frameworks import Call
from collector.vocabulary.kinds import NONE

BETWEEN_LAUNCHES_NS = 200_000  # Python that takes less between two operators is part of launching
LONG_OPERATOR_NS = 500_000
BETWEEN_KERNELS_NS = 10_000  # a shorter gap before a kernel of unknown launch is the device's own
_SLACK_NS, _SAMPLED_SLACK_NS = 50_000, 10_000_000  # between a wait's end and the device's

Rows = NDArray[np.int64]


class Host:
    """The spans around some windows, as the innermost one of each thread at any time."""

    def __init__(self, loop: Loop, spans: Columns, device: int) -> None:
        labels, label = loop.dataset.labels, spans["label"]
        self._loop, self._spans, self._up = loop, spans, parent_rows(spans)
        self._end = spans["start_ns"] + spans["duration_ns"]
        tasks = np.flatnonzero(spans["device"] == device)
        self.tasks = tasks[np.argsort(spans["start_ns"][tasks], kind="stable")]
        launchers = self._up[self.tasks][self._up[self.tasks] != NONE]
        is_launching = is_of_the_loop(loop, spans) | np.isin(
            spans["thread"], spans["thread"][launchers]
        )
        # These are recorded afterwards, and are no span's parent.
        is_late = labels.is_kind("step") | labels.means(Call.FULL_QUEUE)
        is_late |= labels.means(Activity.EVALUATION, Activity.CHECKPOINT)
        is_kept = (
            is_launching & (spans["device"] == NONE) & ~is_late[label] & (spans["duration_ns"] > 0)
        )
        self._is_operator = np.append(labels.is_kind("op", "api", "communication")[label], False)
        starts_up = is_start_up(loop.dataset, loop.client, spans, self._up, LONG_OPERATOR_NS)
        self._is_start_up = np.append(starts_up, False)
        inside = is_kept & self._is_operator[:-1]
        self._operators = Intervals.of(spans["start_ns"][inside], spans["duration_ns"][inside])
        threads = sorted(
            np.unique(spans["thread"][is_kept]).tolist(), key=lambda n: n != loop.steps.thread
        )
        self._threads = [
            self._flattened(np.flatnonzero(is_kept & (spans["thread"] == n))) for n in threads
        ]

    def _flattened(self, rows: Rows) -> tuple[Intervals, Rows]:
        """A thread's time in pieces, each with its innermost span."""
        length, up = self._spans["duration_ns"][rows], self._up[rows]
        times = np.append(self._end[rows], self._spans["start_ns"][rows])
        after = np.append(np.where(np.isin(up, rows), up, NONE), rows)
        order = order_by(times, np.arange(len(times)) >= len(rows), np.append(length, -length))
        pieces, inner = Intervals(times[order][:-1], times[order][1:]), after[order][:-1]
        is_kept = (inner != NONE) & (pieces.lengths > 0)
        return pieces.select(is_kept), inner[is_kept]

    def edges(self) -> list[Intervals]:
        return [pieces for pieces, _ in self._threads]

    def has_launch(self, task: Rows) -> Mask:
        """For each task, whether the call that launched it was recorded."""
        has_parent: Mask = np.append(self._spans["parent"], NONE)[task] != NONE
        return has_parent

    def ending(self, gaps: Intervals) -> tuple[Rows, Times]:
        """The task after each gap, and when its launch was over."""
        at = np.searchsorted(self._spans["start_ns"][self.tasks], gaps.end)
        task = np.append(self.tasks, NONE)[at]
        launcher = np.append(self._up, NONE)[task]
        # A launch that is not among these spans was over before the window began.
        # That does not hold for a task long after the window: the time between was not read.
        is_near = np.append(self._spans["start_ns"], 0)[task] - gaps.end <= gaps.lengths
        is_early = (self.has_launch(task) & is_near) | (gaps.lengths < BETWEEN_KERNELS_NS)
        unknown_ns = np.where(is_early, gaps.start, gaps.end)
        return task, np.where(launcher == NONE, unknown_ns, np.append(self._end, 0)[launcher])

    def draining_waits(self, gaps: Intervals) -> Intervals:
        """The host's waits after which the device had nothing to do. A copy may be one."""
        loop, spans = self._loop, self._spans
        copies = self.tasks[loop.dataset.labels.is_kind("memcpy")[spans["label"][self.tasks]]]
        copies = copies[self._up[copies] != NONE]
        callers = self._up[copies][self._end[self._up[copies]] >= self._end[copies]]
        blocking = Intervals.of(spans["start_ns"][callers], spans["duration_ns"][callers])
        is_full = loop.dataset.labels.means(Call.FULL_QUEUE)
        waits = loop.overheads[Activity.DEVICE_WAIT].without(
            loop.time_of(is_full, Activity.DEVICE_WAIT)
        )
        waits = Intervals.union(waits, blocking).without(loop.overheads[Activity.COLLECTOR])
        slack_ns = _SAMPLED_SLACK_NS if len(loop.samples["stack"]) else _SLACK_NS
        return waits.select(gaps.touches(waits.end - _SLACK_NS, waits.end + slack_ns))

    def _innermost(self, times: Times) -> tuple[Rows, Times]:
        """The span at each time, and for how long it is innermost. An operator comes first."""
        innermost, lengths = np.full(len(times), NONE), np.zeros(len(times), np.int64)
        for pieces, inner in self._threads:
            at = pieces.row_at(times)
            own = np.append(inner, NONE)[at]
            is_better = (innermost == NONE) | (
                self._is_operator[own] & ~self._is_operator[innermost]
            )
            innermost[is_better], lengths[is_better] = (
                own[is_better],
                np.append(pieces.lengths, 0)[at][is_better],
            )
        return innermost, lengths

    def hotspots(self, pieces: Intervals, task: Rows) -> tuple[list[Hotspot], Rows]:
        """What the host does in each piece, before that `task`."""
        span, own_ns = self._innermost(pieces.start)
        following = np.searchsorted(self._operators.start, pieces.start, "right")
        free_ns = np.append(self._operators.start, 2**62)[following]
        free_ns = free_ns - np.append(self._operators.end, -(2**62))[following - 1]
        activities = [
            *OVERHEADS,
            Activity.START_UP,
            Activity.HOST_OPERATOR,
            Activity.PYTHON,
            Activity.UNKNOWN,
            Activity.LAUNCHES,
        ]
        overhead, is_operator = self._loop.overhead_at(pieces.start), self._is_operator[span]
        # A short call of a device's collective only launches it, and waits for no other rank.
        is_short_call = is_operator & (own_ns < LONG_OPERATOR_NS)
        is_short_call &= overhead == OVERHEADS.index(Activity.COMMUNICATION)
        overhead[is_short_call & self._has_only_device_collectives(pieces.start)] = NONE
        tests = [
            self._is_start_up[span],
            is_operator & (own_ns >= LONG_OPERATOR_NS),
            ~is_operator & (free_ns >= BETWEEN_LAUNCHES_NS) & bool(len(self._operators.start)),
            np.full(len(span), not len(self._operators.start)),
        ]
        kind = np.where(
            overhead == NONE, len(OVERHEADS) + np.select(tests, [0, 1, 2, 3], 4), overhead
        )
        row = np.where(kind == len(activities) - 1, task, np.where(overhead == NONE, span, NONE))
        label, site = (np.append(self._spans[name], NONE)[row] for name in ("label", "site"))
        label[kind == len(activities) - 1] = NONE
        key_of_each = (label + 1) << 32 | (site + 1) << 4 | kind
        keys = np.unique(key_of_each)  # they are few, so this is sooner done than sorting all
        spots: dict[Hotspot, int] = {}
        found = (
            Hotspot(
                activities[key & 15], self._location((key >> 32) - 1, (key >> 4 & 2**28 - 1) - 1)
            )
            for key in keys.tolist()
        )
        numbers = np.array([spots.setdefault(each, len(spots)) for each in found], np.int64)
        return list(spots), numbers[np.searchsorted(keys, key_of_each)]

    def _has_only_device_collectives(self, times: Times) -> Mask:
        """For each time, whether a collective that is called then runs on a device."""
        dataset = self._loop.dataset
        if not dataset.has_device_collectives:
            return np.zeros(len(times), bool)
        is_on_the_host = dataset.labels.means(Call.HOST_COLLECTIVE)
        return ~self._loop.time_of(is_on_the_host, Activity.OPERATORS).holds(times)

    def _location(self, label: int, site: int) -> Location:
        name = None if label == NONE else self._loop.dataset.labels["name"][label].as_py()
        location = self._loop.locations.of_site(site)
        is_operator = label != NONE and self._loop.dataset.labels["kind"][label].as_py() in (
            "op",
            "api",
        )
        return location._replace(span=name) if is_operator or not location else location

    def by_samples(self, spot: Hotspot, when: Intervals) -> Spent:
        """Weights by which to divide time outside operators among lines."""
        loop, at_lines = self._loop, Spent()
        if spot.activity == Activity.PYTHON:
            samples = pick(loop.samples, when.holds(loop.samples["time_ns"]))
            for (stack, is_running), (_, ns) in sums(
                [samples], ("stack", "running"), "duration_ns"
            ).items():
                location = loop.locations.of_stack(stack)
                at_lines[
                    Hotspot(Activity.PYTHON if is_running else Activity.WAITING, location)
                ] += ns
        at_lines[spot] += (
            max(when.total - at_lines.total(), 0) if at_lines.total() < when.total / 2 else 0
        )
        return +at_lines

    def location_of_wait(self, wait: Intervals) -> Location:
        [span], _ = self._innermost(wait.middles)
        loop, location = self._loop, Location()
        while span != NONE and self._is_operator[span]:  # up to the operator that the job called
            location, span = (
                self._location(*(int(self._spans[n][span]) for n in ("label", "site"))),
                self._up[span],
            )
        stacks = collections.Counter(
            loop.samples["stack"][wait.holds(loop.samples["time_ns"])].tolist()
        )
        for stack, _ in stacks.most_common(1) if not location else ():
            catalog = loop.locations.catalog
            return loop.locations.of(catalog.stack(catalog.caller(stack)))
        return location
