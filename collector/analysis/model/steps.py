"""The table of steps: the one place that says how long a step took, and whether it counts.

A step's *time* is that of its window, without what collector added. Where a host runs ahead of its
device, the step is over only when the device is through with it too.
"""

from typing import Any

import attrs
import numpy as np

from collector.analysis.model.device_work import DeviceWork, device_work
from collector.analysis.model.processes import MAIN, processes
from collector.analysis.model.recording import folding
from collector.analysis.model.recording.overhead import recorded, usual_lengths
from collector.analysis.model.step_spans import step_windows
from collector.analysis.model.trace_facts import partial_steps
from collector.analysis.model.tracing.cost import disturbances
from collector.analysis.model.tracing.traced import own_stalls
from collector.analysis.model.without_steps import whole_processes
from collector.analysis.reading.columns import Columns, pick
from collector.analysis.reading.dataset import Dataset
from collector.intervals import Intervals, Mask, Times, end_to_end
from collector.vocabulary.activities import Activity
from collector.vocabulary.kinds import NONE

# The warm-up is up to one in so many steps, and between these two counts.
WARM_UP_ONE_IN, WARM_UP_STEPS = 8, (2, 5)
_ONLY_WAITING = 0.95  # of some time, for the host to have done nothing else in it
_COST_SPREAD = 1.5  # recording a step's operators may cost this many times what it usually does


def _for_each_step(value: int) -> Any:
    return attrs.Factory(lambda self: np.full(len(self.numbers), value), takes_self=True)


_ZEROS, _FALSE, _TRUE = map(_for_each_step, (0, False, True))


@attrs.frozen(eq=False, kw_only=True)
class Steps:
    """One process's steps, in order. One without steps has a single row, whose number is NONE."""

    numbers: Times
    windows: Intervals  # by the host's clock, as they ran
    time_ns: Times
    thread: int = NONE  # that takes them. NONE if several do
    is_on_the_host: bool = True  # else only its kernels have steps
    earlier_work_ns: int = 0  # that a trace's first step began by waiting for. It is in no window
    before_ns: Times = _ZEROS  # of its window, before its own span began
    stalled_ns: Times = _ZEROS  # collector held the thread up
    slowed_ns: Times = _ZEROS  # recording operators or kernels slowed the host
    is_warm_up: Mask = _FALSE
    is_partial: Mask = _FALSE  # a trace's end has cut it short or drawn it out
    is_usual: Mask = _TRUE  # false if a flight recorder kept it for being slow
    has_operators: Mask = _TRUE
    has_kernels: Mask = _FALSE
    is_undisturbed: Mask = _TRUE  # by collector's kernel tracing
    has_unknown_cost: Mask = _FALSE  # of that tracing, which is still in its time

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def are_numbered(self) -> bool:
        return bool(self.numbers[0] != NONE)


def steps(dataset: Dataset) -> dict[int, Steps]:
    """Of the processes that step, by row of `dataset.clients`. Ask through `dataset.once`."""
    devices: dict[int, list[DeviceWork]] = {}
    for work in dataset.once(device_work) if dataset.has_device_tasks else ():
        if len(work.steps) and work.steps[0] != NONE:
            devices.setdefault(work.client, []).append(work)
    by_client = {
        client: _of_the_host(dataset, client, windows, devices.get(client, []))
        for client, windows in dataset.once(step_windows).items()
    }
    return by_client or {
        client: _of_devices(dataset, client, own) for client, own in devices.items()
    }


def whole_runs(dataset: Dataset) -> dict[int, Steps]:
    """For a run that has no steps: each process's time, as one row."""
    return {
        client: Steps(
            numbers=np.array([NONE]),
            windows=each.window,
            time_ns=np.maximum(each.window.lengths - stalled_ns - each.left_out_ns, 1),
            thread=each.thread,
            stalled_ns=stalled_ns,
        )
        for client, each in whole_processes(dataset).items()
        if dataset.once(processes)[client].role == MAIN
        for stalled_ns in [own_stalls(dataset, client).covered(*each.window)]
    }


def _of_the_host(dataset: Dataset, client: int, spans: Columns, devices: list[DeviceWork]) -> Steps:
    numbers, windows = spans["step"], Intervals(spans["start"], spans["end"])
    stalled_ns = own_stalls(dataset, client).covered(*windows)
    sampled = dataset.once(recorded).get(client)
    has_operators = sampled.has_steps(*windows) if sampled else np.ones(len(numbers), bool)
    slowed_ns = _cost_of_operators(numbers, windows.lengths - stalled_ns, has_operators)
    table = Steps(
        numbers=numbers,
        windows=windows,
        time_ns=windows.lengths - slowed_ns,
        thread=dataset.once(processes)[client].thread,
        before_ns=(spans["start_ns"] - windows.start).clip(0),
        stalled_ns=stalled_ns,
        slowed_ns=slowed_ns,
        has_operators=has_operators,
        has_kernels=np.isin(numbers, [n for each in devices for n in each.steps.tolist()]),
    )
    if traced := dataset.once(disturbances).get(client):
        rows = traced.rows(windows.end)
        # A traced step has operators too, so both figures measure the same excess.
        slowed_ns = np.maximum(slowed_ns, traced.slowed_ns[rows])
        table = attrs.evolve(
            table,
            time_ns=traced.undisturbed_ns[rows] - (slowed_ns - traced.slowed_ns[rows]),
            slowed_ns=slowed_ns,
            is_undisturbed=traced.is_undisturbed[rows],
            has_unknown_cost=traced.is_unlike[rows],
        )
    elif devices and (np.diff(numbers) > 0).all():
        waited_ns = _wait_for_earlier_work(dataset, client, table, devices)
        windows = Intervals(np.append(windows.start[0] + waited_ns, windows.start[1:]), windows.end)
        time_ns = _at_the_devices_pace(numbers, windows, spans["follows"], devices)
        table = attrs.evolve(
            table, windows=windows, time_ns=time_ns - slowed_ns, earlier_work_ns=waited_ns
        )
    return _with_warm_up(dataset, client, table, spans["follows"])


def _device_extents(numbers: Times, devices: list[DeviceWork]) -> tuple[Times, Times, Times]:
    """For each step, the first `start`, the last `end` and the last `done` of its windows."""
    start = np.full(len(numbers), np.iinfo(np.int64).max)
    end, done = np.full((2, len(numbers)), np.iinfo(np.int64).min)
    for work in devices:
        is_known = np.isin(work.steps, numbers)
        rows = np.searchsorted(numbers, work.steps[is_known])
        np.minimum.at(start, rows, work.start[is_known])
        np.maximum.at(end, rows, work.end[is_known])
        np.maximum.at(done, rows, work.done[is_known])
    return start, end, done


def _at_the_devices_pace(
    numbers: Times, windows: Intervals, follows: Mask, devices: list[DeviceWork]
) -> Times:
    """The steps' times if each ends when both the host and its devices are through with it."""
    began, _, done = _device_extents(numbers, devices)
    done = np.maximum.accumulate(np.maximum(done, windows.end))
    # A trace may begin with the device far behind, which is no time of its first step.
    alone_ns = np.maximum(windows.lengths, done - np.minimum(began, done))
    return np.where(follows, np.diff(done, prepend=0), alone_ns)


def _wait_for_earlier_work(
    dataset: Dataset, client: int, table: Steps, devices: list[DeviceWork]
) -> int:
    """How long a trace's first step begins by waiting for a device that is still behind."""
    began, first = _device_extents(table.numbers, devices)[0][0], table.windows.select(slice(1))
    if not (dataset.clients[client].imported and table.has_kernels[0] and first.start[0] < began):
        return 0
    waits = dataset.all_spans(
        ["start_ns", "duration_ns"], dataset.labels.means(Activity.DEVICE_WAIT)
    )
    waits = pick(waits, waits["client"] == client)
    behind = first.between(first.start[0], began)
    waited_ns = behind.within(Intervals.of(waits["start_ns"], waits["duration_ns"])).total
    return behind.total * (waited_ns >= _ONLY_WAITING * behind.total)


def _of_devices(dataset: Dataset, client: int, devices: list[DeviceWork]) -> Steps:
    numbers = np.unique(np.concatenate([each.steps for each in devices]))
    start, end, _ = _device_extents(numbers, devices)
    order = np.argsort(start, kind="stable")
    follows = np.append(False, np.diff(numbers[order]) == 1)
    windows = end_to_end(start[order], end[order], follows)
    table = Steps(
        numbers=numbers[order],
        windows=windows,
        time_ns=windows.lengths,
        is_on_the_host=False,
        has_kernels=np.ones(len(numbers), bool),
    )
    return _with_warm_up(dataset, client, table, follows)


def _cost_of_operators(numbers: Times, lengths: Times, has_operators: Mask) -> Times:
    """For each step, how much longer it is than those around it because it has operators."""
    cost_ns, is_typical = np.zeros(len(numbers), np.int64), numbers[has_operators] != 0
    if not has_operators.all() and is_typical.any():
        usual_ns = usual_lengths(lengths, has_operators)
        excess_ns = np.maximum(lengths[has_operators] - usual_ns, 0)
        # What is far beyond the others' excess is the step's own.
        usual_share = np.quantile((excess_ns / usual_ns)[is_typical], 0.5, method="lower")
        cost_ns[has_operators] = np.minimum(excess_ns, _COST_SPREAD * usual_share * usual_ns)
    return cost_ns


def _with_warm_up(dataset: Dataset, client: int, table: Steps, follows: Mask) -> Steps:
    is_partial = np.isin(table.numbers, partial_steps(dataset, client))
    count = warm_up(table.numbers[~is_partial], table.time_ns[~is_partial])
    is_usual = table.is_usual
    if folding.is_folded(dataset):
        is_usual = folding.is_latest(follows)
        is_usual |= not table.time_ns[is_usual].any()  # an earlier step has outlasted them all
        count *= int(table.numbers[0] <= 1)  # else the job's first steps are gone
    if dataset.selection.since_ns and table.numbers[0] != 0:
        count = 0
    is_warm_up = np.arange(len(table)) < count
    is_warm_up[1:] &= np.logical_and.accumulate(follows[1:])
    return attrs.evolve(table, is_warm_up=is_warm_up, is_partial=is_partial, is_usual=is_usual)


def warm_up(numbers: Times, time_ns: Times) -> int:
    """How many steps to leave out: a job's first, and then a few leading ones that are slow."""
    if len(numbers) < 2:
        return 0
    later_ns = time_ns[len(numbers) // 2 :]
    usual_ns = max(np.quantile(later_ns, 0.9), 1.1 * np.median(later_ns))
    most = min(np.clip(len(numbers) // WARM_UP_ONE_IN, *WARM_UP_STEPS), len(numbers) // 3)
    count = int(numbers[0] == 0)
    while count < most and time_ns[count] > usual_ns:
        count += 1
    return count
