"""Ties each task of a Kineto window to the operator and the line that launched it.

A task has the correlation id of its launch call. That call has a thread and a time, for which the
log of callers has the operator. Python code runs for each name, and not for each event.
"""

import functools
import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from collector.formats import kineto
from collector.formats.launch_config import LaunchConfigs
from collector.frameworks.pytorch.device.caller_log import CallerLog
from collector.frameworks.pytorch.device.records import (
    CHANGE,
    CONFIG_MARK,
    CONFIG_MEMBER,
    Records,
    Trace,
)
from collector.vocabulary.frameworks import Call, meanings_of
from collector.vocabulary.kinds import IN_RANGE, NONE
from collector.vocabulary.labels import Meaning
from collector.vocabulary.names import FULL_QUEUE

Numbers = NDArray[np.int64]

_LAUNCHES_A_KERNEL = re.compile(r"Launch\w*Kernel|GraphLaunch")
_NOBODY = np.array([(0, 0, 0, NONE, NONE, 0, 0, False)], CHANGE)
_ALLOCATOR = {Call.DEVICE_MALLOC, Call.DEVICE_FREE}
_configs = LaunchConfigs()


class Batch(NamedTuple):
    """Some spans. The column `label` has places in `labels`."""

    labels: list[Meaning]
    columns: dict[str, Numbers]

    def select(self, is_kept: NDArray[np.bool_]) -> "Batch":
        return Batch(self.labels, {name: each[is_kept] for name, each in self.columns.items()})


class Seen(NamedTuple):
    """What a window has seen. Times are on the clock of spans."""

    tasks: Batch  # `call` is a row of `calls`, or NONE
    calls: Batch  # the launches that no operator made
    queue_waits: Batch
    allocations: Batch  # the calls that get a device's memory from its driver, or give it back
    lost_ns: Numbers  # when each kernel was launched that has no record

    def before(self, end_ns: int) -> "Seen":
        """Without what was launched from then on. Kineto runs on until the device has caught up."""
        tasks, waits = self.tasks.columns, self.queue_waits
        launched = np.where(tasks["launch_ns"] == NONE, tasks["start_ns"], tasks["launch_ns"])
        return self._replace(
            tasks=self.tasks.select(launched < end_ns),
            queue_waits=waits.select(waits.columns["start_ns"] < end_ns),
            allocations=self.allocations.select(self.allocations.columns["start_ns"] < end_ns),
            lost_ns=self.lost_ns[self.lost_ns < end_ns],
        )


def read(trace: Trace, epoch_offset_ns: int, log: CallerLog, samples: Records) -> Seen:
    events, names = trace.events.copy(), trace.names
    events["start_ns"] -= epoch_offset_ns
    is_wait = np.array([name == FULL_QUEUE for name in names], bool)[events["name"]]
    tasks = events[(events["device"] != NONE) & ~is_wait]
    calls = _outermost(events[(events["device"] == NONE) & ~is_wait & (events["correlation"] > 0)])
    must_give = np.array([bool(_LAUNCHES_A_KERNEL.search(name)) for name in names], bool)
    has_task = _rows_of(calls["correlation"], np.sort(tasks["correlation"])) != NONE
    lost_ns = calls["start_ns"][must_give[calls["name"]] & ~has_task]
    changes = log.take()
    allocations = _allocations(calls, names, changes)
    calls = calls[has_task]

    callers = _callers(calls, changes)
    call_of_task = _rows_of(tasks["correlation"], calls["correlation"])
    kernel = np.zeros(len(calls) + 1, np.int64)
    plain: dict[str, int] = {}
    numbers = [plain.setdefault(each.partition(CONFIG_MARK)[0], len(plain)) for each in names]
    kernel[call_of_task] = np.array(numbers, np.int64)[tasks["name"]]
    bare = np.flatnonzero(callers["label"] == NONE)
    callers["site"][bare] = _sampled_sites(calls[bare], callers[bare], kernel[bare], samples, log)

    launchers = np.concatenate([callers, _NOBODY])[call_of_task]
    labels, label = _task_labels(tasks["name"], launchers["label"], names, log)
    columns = _times(tasks) | _origins(launchers)
    columns |= {"label": label, "device": tasks["device"], "stream": tasks["resource"]}
    columns |= {"task": tasks["correlation"], "call": _rows_of(call_of_task, bare)}
    columns["launch_ns"] = np.append(calls["start_ns"], NONE)[call_of_task]
    of_calls = _on_the_host(calls[bare], names)
    of_calls.columns.update(_origins(callers[bare]), thread=_or_none(callers["thread"][bare]))
    queue_waits = _on_the_host(events[is_wait], names)
    return Seen(Batch(labels, columns), of_calls, queue_waits, allocations, lost_ns)


def _allocations(calls: Records, names: list[str], changes: Records) -> Batch:
    """Of the threads that run operators. Only a call inside one has a line."""
    is_one = np.zeros(len(names), bool)
    for number in _distinct(calls["name"]).tolist():
        is_one[number] = bool(meanings_of("api", names[number]) & _ALLOCATOR)
    calls = calls[is_one[calls["name"]]]
    callers = _callers(calls, changes)
    callers["site"][callers["label"] == NONE] = 0
    batch = _on_the_host(calls, names)
    batch.columns.update(_origins(callers), thread=_or_none(callers["thread"]))
    return batch.select(callers["thread"] > 0)


def _outermost(calls: Records) -> Records:
    """By correlation id. A call of the runtime shares that with the driver's inside it."""
    calls = calls[np.lexsort((calls["start_ns"], calls["correlation"]))]
    return np.compress(np.diff(calls["correlation"], prepend=NONE) != 0, calls)


def _distinct(numbers: Numbers) -> Numbers:
    """Sorted. Plain `np.unique` and `np.isin` import `numpy.ma`, which holds up the job's step."""
    return np.unique(numbers, return_counts=True)[0]


def _rows_of(wanted: Numbers, in_order: Numbers) -> Numbers:
    """Where each is, or NONE."""
    at = np.searchsorted(in_order, wanted)
    return np.where(np.append(in_order, NONE - 1)[at] == wanted, at, NONE)


def _callers(calls: Records, changes: Records) -> Records:
    """For each call, the last change of its thread before it."""
    found = np.repeat(_NOBODY, len(calls))
    middles = calls["start_ns"] + calls["duration_ns"] // 2  # as the two clocks differ a little
    for thread in _distinct(calls["resource"]).tolist():
        is_own = changes["thread"] == thread
        if not is_own.any():  # older releases of Kineto give half of a pthread id, or its negative
            is_own = np.isin(changes["posix_thread"], [thread % 2**32, -thread % 2**32])
        own, rows = np.concatenate([_NOBODY, changes[is_own]]), calls["resource"] == thread
        found[rows] = own[np.searchsorted(own["time_ns"][1:], middles[rows], "right")]
    return found


def _sampled_sites(
    calls: Records, callers: Records, kernel: Numbers, samples: Records, log: CallerLog
) -> Numbers:
    """For launches that no operator made. One that no sample has met keeps its module's site.

    Unless it is like others that were met: of one kernel, in one module, and all from one line.
    """
    stacks = np.zeros(len(calls), np.int64)
    for thread in _distinct(callers["thread"]).tolist():
        own, rows = samples[samples["thread"] == thread], callers["thread"] == thread
        at = np.searchsorted(own["time_ns"], calls["start_ns"][rows])
        first_ns = np.append(own["time_ns"], np.iinfo(np.int64).max)[at]
        is_met = first_ns <= calls["start_ns"][rows] + calls["duration_ns"][rows]
        stacks[rows] = np.where(is_met, np.append(own["stack"], 0)[at], 0)
    _, sort = np.unique(kernel << 32 | callers["site"], return_inverse=True)
    met = _distinct(sort[stacks > 0] << 32 | stacks[stacks > 0])
    of_sort = np.zeros(len(calls), np.int64)
    of_sort[met >> 32] = met & 0xFFFF_FFFF
    of_sort[np.bincount(met >> 32, minlength=len(calls)) != 1] = 0
    stacks = np.where(stacks > 0, stacks, of_sort[sort])
    pairs, which = np.unique(stacks << 32 | callers["modules"], return_inverse=True)
    sites = [each >> 32 and log.site_of(*divmod(each, 2**32)) for each in pairs.tolist()]
    found = np.array(sites, np.int64)[which]
    return np.where(found > 0, found, callers["site"])


def _task_labels(
    name: Numbers, operator: Numbers, names: list[str], log: CallerLog
) -> tuple[list[Meaning], Numbers]:
    pairs, label = np.unique(name.astype(np.int64) << 32 | operator + 1, return_inverse=True)
    labels = []
    for named, after_label in (divmod(each, 2**32) for each in pairs.tolist()):
        task, launcher = _task_meaning(names[named]), after_label and log.meaning(after_label - 1)
        labels.append(task.launched_by(launcher) if launcher else task)
    return labels, label


@functools.lru_cache(maxsize=4096)
def _task_meaning(text: str) -> Meaning:
    name, _, members = text.partition(CONFIG_MARK)
    told = {key: re.findall("[0-9]+", value) for key, value in CONFIG_MEMBER.findall(members)}
    grid, block, registers = (told.get(key, []) for key in kineto.LAUNCH_KEYS)
    details = _configs.details(name, grid, block, "".join(registers)) if told else ""
    kind = {"Memcpy": "memcpy", "Memset": "memset"}.get(name[:6], "kernel")
    return kineto.task_meaning(kind, name)._replace(details=details)


def _on_the_host(events: Records, names: list[str]) -> Batch:
    used, label = np.unique(events["name"], return_inverse=True)
    labels = [Meaning(names[each], "api") for each in used.tolist()]
    return Batch(labels, _times(events) | {"label": label})


def _times(events: Records) -> dict[str, Numbers]:
    return {"start_ns": events["start_ns"], "duration_ns": events["duration_ns"]}


def _origins(callers: Records) -> dict[str, Numbers]:
    flags = callers["is_in_range"] * IN_RANGE
    return {"parent": callers["span"], "site": _or_none(callers["site"]), "flags": flags}


def _or_none(numbers: Numbers) -> Numbers:
    """Native code has zero for what is not known."""
    return np.where(numbers > 0, numbers.astype(np.int64), NONE)
