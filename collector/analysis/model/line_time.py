"""Charges each thread's time to the job's lines.

Time inside operators is exact: each has its site. The time between them comes from samples, which
are taken only while a thread is in no recorded operator, so that nothing counts twice.
"""

import collections
import enum
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import attrs
import numpy as np

from collector.analysis.model.host_spans import meanings
from collector.analysis.model.locations import Location, locations
from collector.analysis.model.model import Model
from collector.analysis.model.processes import MAIN, OTHER_THREAD, processes
from collector.analysis.model.recording.overhead import beside_operators
from collector.analysis.model.samples import sample_rows
from collector.analysis.model.stacks import Stack
from collector.analysis.model.step_spans import is_of_judged_attempt
from collector.analysis.reading.columns import Columns, grouped, pick
from collector.analysis.reading.dataset import Dataset
from collector.analysis.reading.sums import sums
from collector.analysis.reading.totals import totals
from collector.intervals import Intervals, Times
from collector.vocabulary.activities import Activity
from collector.vocabulary.frameworks import Call
from collector.vocabulary.kinds import NONE

_OPERATOR, _PYTHON, _KERNEL, _WAIT, _DEVICE_WAIT = range(5)
_FOREVER_NS = 1 << 62
IN_OPERATORS = (Activity.OPERATORS, Activity.BACKWARD)
WAITS = (Activity.WAITING, Activity.IDLE)  # an idle thread only waits for others


class Period(enum.IntEnum):
    """A part of a run. One without steps has no AFTER, and its imports are its START_UP."""

    START_UP = 0  # before the first step, and in Python's exit
    WARM_UP = 1
    UNJUDGED = 2  # gaps between steps, other attempts, and a flight recorder's kept steps
    JUDGED = 3
    AFTER = 4


class Owner(NamedTuple):
    """Whose time it is."""

    rank: int
    thread: str  # a role
    location: Location


@attrs.define
class LineTime:
    """One owner's time, in nanoseconds."""

    note: str | None = None  # why its line has less detail than others
    spent_ns: collections.Counter[tuple[int, Activity]] = attrs.Factory(collections.Counter)
    device_ns: int = 0  # of its kernels, which is no part of the rest

    def during(self, *periods: Period) -> collections.Counter[Activity]:
        """By activity, in these periods or else in all."""
        spent: collections.Counter[Activity] = collections.Counter()
        for (period, activity), ns in self.spent_ns.items():
            spent[activity] += ns if period in periods or not periods else 0
        return spent


LineTimes = dict[Owner, LineTime]


def line_times(dataset: Dataset) -> LineTimes:
    """Ask through `dataset.once`."""
    model = dataset.once(Model)
    judged, starts = {}, {}
    for steps, later in (
        zip(model.judged, model.past_warm_up, strict=True) if model.has_steps else ()
    ):
        client = model.whole.clients[steps.loop.client].client
        judged[client] = steps.when
        starts[client] = int(steps.loop.steps.windows.start[0]), int(later.when.start[0])
    partitions = dataset.gather(functools.partial(_line_times, judged, starts))
    return {owner: time for each in partitions for owner, time in each.items()}


def over_ranks(times: LineTimes) -> LineTimes:
    """The mean of the ranks, so that it compares with the job's own length."""
    ranks = len({owner.rank for owner in times})
    merged: LineTimes = {}
    for owner, time in times.items():
        whole = merged.setdefault(owner._replace(rank=0), LineTime(time.note))
        whole.spent_ns.update({key: ns // ranks for key, ns in time.spent_ns.items()})
        whole.device_ns += time.device_ns // ranks
    return merged


def judged_ns(model: Model, times: LineTimes) -> collections.Counter[tuple[int, str]]:
    """What lines' shares are of, by rank and role.

    For a loop that is its judged steps' time, with what recording slowed them by, as lines have it.
    Samples may add up to a little more, and then it is their sum.
    """
    whole_ns: collections.Counter[tuple[int, str]] = collections.Counter()
    for owner, time in times.items():
        whole_ns[owner.rank, owner.thread] += time.during(Period.JUDGED).total()
    of_loops: collections.Counter[tuple[int, str]] = collections.Counter()
    for steps in model.judged if model.has_steps else ():
        of_loops[steps.loop.rank, MAIN] += int(
            (steps.time_ns + steps.loop.steps.slowed_ns[steps.rows]).sum()
        )
    return collections.Counter({key: max(of_loops[key], ns) for key, ns in whole_ns.items()})


def _line_times(
    judged: dict[int, Intervals], starts: dict[int, tuple[int, int]], dataset: Dataset
) -> LineTimes:
    """By the id of each loop's client: its judged steps, and when its warm-up starts and ends."""
    ledger = _Ledger(dataset, judged, starts)
    if any(each.catalog.has_lines for each in ledger.locations):
        _add_spans(dataset, ledger)
        _add_samples(dataset, ledger)
    return ledger.times


class _Ledger:
    """The times so far."""

    def __init__(
        self, dataset: Dataset, judged: dict[int, Intervals], starts: dict[int, tuple[int, int]]
    ) -> None:
        self.locations, self.processes = dataset.once(locations), dataset.once(processes)
        self.times: LineTimes = {}
        self.on_autograds_thread = collections.Counter[tuple[int, int]]()  # by process and period
        self.judged = [judged.get(each.client) for each in dataset.clients]
        self._with_gaps = {
            client: own for client, own in enumerate(self.judged) if own and own.has_gaps
        }
        self._is_of_judged_attempt = is_of_judged_attempt(dataset)
        self._ranks = [each.rank for each in dataset.clients]
        forever = -_FOREVER_NS, _FOREVER_NS
        warm_up = [starts.get(each.client, [-_FOREVER_NS] * 2) for each in dataset.clients]
        # For each process, the times at which one period gives way to the next.
        self.bounds = np.column_stack([warm_up, [n.extent if n else forever for n in self.judged]])

    def period_of(self, chunk: Columns) -> Times:
        """For each span, by its start. A device's time is not told apart by period."""
        periods = np.sum(chunk["start_ns"] >= self.bounds[chunk["client"]].T, axis=0)
        for client, judged in self._with_gaps.items():
            rows = np.flatnonzero((chunk["client"] == client) & (periods == Period.JUDGED))
            periods[rows[~judged.holds(chunk["start_ns"][rows])]] = Period.UNJUDGED
        return np.where(chunk["device"] == NONE, periods, Period.JUDGED)

    def by_process(self, chunk: Columns) -> Iterator[tuple[int, Columns]]:
        """The rows of each process that has lines, with `is_main`."""
        for (client,), own in grouped(chunk, "client"):
            if self.locations[client].catalog.has_lines:
                yield client, own | {"is_main": self.processes[client].is_main(own["thread"])}

    def beyond_autograds_thread(self, client: int, period: int, ns: int) -> int:
        """What is left of a wait for that thread, whose own time is in its operators' lines."""
        counted_ns = min(ns, self.on_autograds_thread[client, period])
        self.on_autograds_thread[client, period] -= counted_ns
        return ns - counted_ns

    def time_of(self, client: int, is_main: bool, stack: Stack) -> LineTime:
        role, location = self.processes[client].role, self.locations[client].of(stack)
        role = OTHER_THREAD if role == MAIN and not is_main else role
        owner = Owner(self._ranks[client], role, location)
        if owner not in self.times:
            note = location.line and self.locations[client].catalog.note(location.line)
            self.times[owner] = LineTime(note)
        return self.times[owner]

    def add(
        self, client: int, is_main: bool, stack: Stack, period: int, activity: Activity, ns: int
    ) -> None:
        has_steps = self.judged[client] is not None
        period = period if self._is_of_judged_attempt[client] else Period.UNJUDGED
        # Where the thread that steps has no frame of the job's, Python is exiting.
        is_exit = is_main and period == Period.AFTER and stack.innermost and not stack.line
        if is_exit or (stack.imports and not has_steps):
            period = Period.START_UP
        self.time_of(client, is_main, stack).spent_ns[period, activity] += ns


def _add_spans(dataset: Dataset, ledger: _Ledger) -> None:
    labels = dataset.labels
    sort = np.where(labels.means(Activity.OPERATORS), _OPERATOR, _PYTHON)
    sort[labels.means(Call.PYTHON_WAIT) & labels.is_kind("range")] = _WAIT
    if dataset.is_imported:
        sort[dataset.once(meanings)[Activity.DEVICE_WAIT]] = _DEVICE_WAIT
    wanted = ~labels.is_kind("step")
    if not any(each.catalog.is_by_function for each in ledger.locations):
        wanted &= ~labels.is_kind("range", "module")
    if not dataset.is_imported:  # such a call lies inside an operator, or else it was sampled
        wanted &= ~labels.is_kind("api")
    is_collective, is_torch = labels.is_kind("communication"), labels.means(Call.TORCH_OPERATOR)

    def chunks() -> Iterator[Columns]:
        columns = ["site", "thread", "device", "start_ns", "duration_ns", "self_ns"]
        for chunk in totals(dataset, columns, wanted, apart=ledger.period_of):
            is_task, label = chunk["device"] != NONE, chunk["label"]
            chunk["sort"] = np.where(is_task, _KERNEL, sort[label])
            chunk["period"] = ledger.period_of(chunk)
            # A backend's thread runs a collective while the caller waits, or goes on.
            is_kept = is_task | ~is_collective[label]
            is_kept &= (chunk["site"] != NONE) | is_torch[label]
            chunk = chunk if is_kept.all() else pick(chunk, is_kept)
            yield from (own for _, own in ledger.by_process(chunk))

    keys = ("client", "site", "sort", "is_main", "period")
    by_key = sums(chunks(), keys, "self_ns")
    # The thread that steps comes last, when the work that autograd's has done for it is known.
    for key in sorted(by_key, key=lambda each: each[keys.index("is_main")]):
        (client, number, kind, is_main, period), (_, ns) = key, by_key[key]
        catalog = ledger.locations[client].catalog
        site = catalog.site(number)
        if not catalog.sites or (kind in (_PYTHON, _WAIT) and not catalog.is_by_function):
            continue  # the samples have that time
        if kind == _KERNEL:
            ledger.time_of(client, True, site.stack).device_ns += ns
        elif not site.stack.samples_kernels:  # collector's own time is in no line
            ledger.on_autograds_thread[client, period] += ns * (site.is_backward and not is_main)
            if kind == _PYTHON and is_main and site.stack.runs_backward:
                ns = ledger.beyond_autograds_thread(client, period, ns)
            activity = {
                _DEVICE_WAIT: Activity.WAITING,
                _OPERATOR: Activity.BACKWARD if site.is_backward else Activity.OPERATORS,
                _WAIT: Activity.WAITING if is_main else Activity.IDLE,
            }.get(kind, Activity.PYTHON)
            # Autograd's thread works in place of the one that waits for it.
            ledger.add(client, bool(is_main or site.is_backward), site.stack, period, activity, ns)


def _add_samples(dataset: Dataset, ledger: _Ledger) -> None:
    keys = ("client", "stack", "running", "native", "is_recorded", "is_main", "period")
    for key, (_, ns) in sums(_samples(dataset, ledger), keys, "duration_ns").items():
        client, number, is_running, is_native, is_recorded, is_main, period = key
        lines = ledger.locations[client]
        stack, is_a_loop = lines.catalog.stack(number), ledger.processes[client].has_steps
        # A library's thread may wait for ever, and so may a worker that has nothing to do.
        is_nobodys = not stack.line or (not stack.own_line and stack.waits_for_others)
        if stack.samples_kernels or (not is_running and is_nobodys and not (is_main and is_a_loop)):
            continue
        if is_running:
            activity, may_be_an_operator = Activity.PYTHON, is_native or stack.is_in_torch
        else:
            activity = Activity.IDLE if stack.waits_for_others else Activity.WAITING
            # Operators let go of the GIL, and on a device they may wait.
            calls_operators = lines.of(stack).line in lines.operator_lines
            may_be_an_operator = calls_operators and not stack.waits_for_others
            if is_recorded and stack.runs_backward:
                ns = ledger.beyond_autograds_thread(client, period, ns)
        activity = Activity.UNSPLIT if may_be_an_operator and not is_recorded else activity
        ledger.add(client, bool(is_main), stack, period, activity, ns)


def _samples(dataset: Dataset, ledger: _Ledger) -> Iterator[Columns]:
    """The part of each row of samples that lies in each period. Chosen steps have only theirs."""
    is_narrowed = dataset.selection.steps is not None
    for client, rows in ledger.by_process(dataset.once(sample_rows)):
        start, end = rows["time_ns"], rows["time_ns"] + rows["duration_ns"]
        rows["is_recorded"] = beside_operators(dataset, client, end, rows["step"])
        rank, judged = dataset.clients[client].rank, ledger.judged[client]
        if judged is None and is_narrowed:  # a worker's samples have no steps of their own
            loops = zip(dataset.clients, ledger.judged, strict=True)
            judged = Intervals.union(*(own for each, own in loops if own and each.rank == rank))
        lengths: dict[int, Times] = {}
        edges = itertools.pairwise([-_FOREVER_NS, *ledger.bounds[client], _FOREVER_NS])
        for each, (first, last) in () if is_narrowed else zip(Period, edges, strict=True):
            lengths[each] = (np.minimum(end, last) - np.maximum(start, first)).clip(0)
        judged_ns = judged.covered(start, end) if judged else end - start
        if not is_narrowed:
            lengths[Period.UNJUDGED] += lengths[Period.JUDGED] - judged_ns
        lengths[Period.JUDGED] = judged_ns
        for period, ns in lengths.items():
            yield pick(rows | {"duration_ns": ns, "period": np.full(len(ns), period)}, ns > 0)
