"""A loop with all that is known of its steps, and a set of some of those steps."""

import collections
import functools
from typing import NamedTuple

import attrs
import numpy as np

from collector.analysis.model.arrivals import arrivals, waiting_part
from collector.analysis.model.breakdown import Breakdown
from collector.analysis.model.host_spans import HostSpans
from collector.analysis.model.host_time import host_times
from collector.analysis.model.locations import Hotspot, Subject
from collector.analysis.model.sampled_time import SampledTime, sampled_time
from collector.analysis.model.step_spans import is_of_judged_attempt
from collector.analysis.reading.dataset import Dataset
from collector.analysis.reading.jobs import attempts_by_client
from collector.analysis.reading.settings import has_only_some_steps
from collector.intervals import Intervals, Mask, Times
from collector.vocabulary.activities import OVERHEADS, Activity

Spent = collections.Counter[Hotspot]


@attrs.frozen(eq=False, slots=False)
class Loop(HostSpans):
    """The thread that steps, in one process. Its breakdowns are as in `HostTime`."""

    activities: Breakdown
    phases: Breakdown = attrs.Factory(dict)
    phases_around: Breakdown = attrs.Factory(dict)

    @property
    def rank(self) -> int:
        return self.dataset.clients[self.client].rank

    @property
    def attempt(self) -> int:
        return self.dataset.once(attempts_by_client).get(
            self.dataset.clients[self.client].client, 0
        )

    @property
    def has_steps(self) -> bool:
        return self.steps.are_numbered

    @property
    def has_all_steps(self) -> bool:
        """Whether it was recorded from its start: no `--steps`, no pause and no folding."""
        record = self.dataset.clients[self.client]
        is_chosen = has_only_some_steps(self.dataset, self.client) or record.spans_filtered
        return not (is_chosen or any(folder.histories for folder in self.dataset.folders))

    @property
    def after_steps_ns(self) -> int:
        """From the end of its last step to its last sample."""
        end = self.steps.windows.end[-1]
        return int(self.samples["time_ns"].max(initial=end) - end)

    @functools.cached_property
    def sampled(self) -> SampledTime:
        return sampled_time(self)

    @functools.cached_property
    def _overhead_ns(self) -> Breakdown:
        """A wait for other ranks is part of a collective here."""
        nothing = np.zeros(len(self.steps), np.int64)
        parts = {each: self.activities.get(each, nothing) for each in OVERHEADS}
        waited_ns = self.activities.get(Activity.RANK_WAIT, nothing)
        return parts | {Activity.COMMUNICATION: parts[Activity.COMMUNICATION] + waited_ns}

    @functools.cached_property
    def _overheads_seen(self) -> dict[Hotspot, Times]:
        return {Hotspot(each): ns for each, ns in self._overhead_ns.items() if ns.any()}

    def spent(self, rows: Times) -> Spent:
        """In these steps: each overhead, each sampled hotspot, and the rest as WORK."""
        spent = Spent({spot: int(ns[rows].sum()) for spot, ns in self._overheads_seen.items()})
        hotspots, step, hotspot, ns = self.sampled
        near = slice(*np.searchsorted(step, [rows[0], rows[-1] + 1]))
        is_chosen = rows[rows.searchsorted(step[near])] == step[near]
        totals = np.bincount(hotspot[near][is_chosen], ns[near][is_chosen])
        spent.update({hotspots[at]: int(totals[at]) for at in np.flatnonzero(totals)})
        spent[Hotspot(Activity.WORK)] = int(self.steps.time_ns[rows].sum()) - spent.total()
        return Spent({spot: ns for spot, ns in spent.items() if ns})

    def series(self, subject: Subject) -> Times:
        """The time of an overhead or of some sampled hotspots, in each step."""
        for activity, ns in self._overhead_ns.items():
            if subject == (activity,):
                return ns
        hotspots, step, hotspot, ns = self.sampled
        is_its = np.array([each.subject == subject for each in hotspots])[hotspot]
        return np.bincount(step[is_its], ns[is_its], len(self.steps)).astype(np.int64)


class StepSet(NamedTuple):
    """Some steps of one loop, as rows of its `steps` in order."""

    loop: Loop
    rows: Times

    @property
    def size(self) -> int:
        return len(self.rows)

    @property
    def numbers(self) -> Times:
        return self.loop.steps.numbers[self.rows]

    @property
    def when(self) -> Intervals:
        return self.loop.steps.windows.select(self.rows)

    @property
    def time_ns(self) -> Times:
        return self.loop.steps.time_ns[self.rows]

    @property
    def mean_ns(self) -> float:
        return max(float(self.time_ns.mean()), 1)

    def only(self, is_kept: Mask | Times) -> "StepSet":
        """`is_kept` is for each of these steps, or has places among them."""
        return StepSet(self.loop, self.rows[is_kept])

    def preferring(self, is_preferred: Mask, least: int = 1) -> "StepSet":
        """Those for which a column of the loop's steps holds, or all if those are too few."""
        preferred = self.only(is_preferred[self.rows])
        return preferred if preferred.size >= least else self

    @property
    def with_operators(self) -> "StepSet":
        return self.only(self.loop.steps.has_operators[self.rows])

    def series(self, subject: Subject) -> Times:
        return self.loop.series(subject)[self.rows]

    def mean_spent(self) -> Spent:
        return Spent({spot: ns // self.size for spot, ns in self.loop.spent(self.rows).items()})


def loops(dataset: Dataset) -> list[Loop]:
    """Of the processes that step, or if none does, of all. Ask through `dataset.once`."""
    times, is_judged, every = dataset.once(host_times), is_of_judged_attempt(dataset), []
    for client, record in enumerate(dataset.clients):
        if time := times.get(record.client):
            parts = dict(time.activities)
            has_waits = is_judged[client] and not dataset.has_device_collectives
            waits = dataset.once(arrivals) if has_waits else None
            exposed_ns = parts[Activity.COMMUNICATION]
            waited_ns = waiting_part(waits, record.rank, time.steps.numbers, exposed_ns)
            parts |= {Activity.COMMUNICATION: exposed_ns - waited_ns, Activity.RANK_WAIT: waited_ns}
            every.append(Loop(dataset, client, time.steps, parts, time.phases, time.phases_around))
    return every


def by_subject(spent: Spent) -> Spent:
    """One entry for each subject, under its hottest hotspot."""
    leaders: dict[Subject, Hotspot] = {}
    merged = Spent()
    for spot, ns in spent.most_common():
        merged[leaders.setdefault(spot.subject, spot)] += ns
    return merged


def by_activity(spent: Spent) -> Spent:
    """One entry for each activity. Time with no location leads only if it is most of that."""
    leaders: dict[Activity, Hotspot] = {}
    merged = Spent()
    weighted = sorted(by_subject(spent).items(), key=lambda n: -n[1] * (2 if n[0].location else 1))
    for spot, ns in weighted:
        merged[leaders.setdefault(spot.activity, spot)] += ns
    return merged
