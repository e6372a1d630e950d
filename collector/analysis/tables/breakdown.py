"""How much of each step a device computed, communicated, did both or did neither."""

import collections
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from collector.analysis.data.cells import INTEGER, REAL, TEXT, device_name, from_rows
from collector.analysis.data.columns import Columns, grouped, numbers, pick, within
from collector.analysis.data.intervals import Times, Union
from collector.analysis.tables.registry import Inputs, Needs, assembler
from collector.vocabulary.kinds import DEVICE_KINDS, NONE

_TIMES = (
    "Step Time(us)",
    "Computing(us)",
    "Communication(us)",
    "Overlapped(us)",
    "Communication Not Overlapped(us)",
    "Idle(us)",
    "Copying While Idle(us)",
)
_COMPUTING, _COMMUNICATING, _COPYING = range(3)


@assembler(
    Needs(columns=("device", "step", "start_ns", "duration_ns"), tables=("windows",), by_rank=True),
    fed_by="device tasks, or operators and steps",
)
def step_breakdown(data: Inputs) -> pa.Table:
    chosen, on_device = data.selection.steps, data.has_device_tasks
    data = data.with_following_steps() if on_device else data  # the next step ends this one
    labels = data.labels
    doing = np.where(labels.is_kind("communication"), _COMMUNICATING, _COMPUTING)
    doing[labels.is_kind("memcpy", "memset")] = _COPYING
    wanted = labels.is_kind("communication", *(DEVICE_KINDS if on_device else ("op",)))
    if not on_device:
        doing[labels.matching("^_?c10d")] = _COMMUNICATING
    unions: dict[tuple[int, ...], list[Union]] = {}
    extents: dict[tuple[int, ...], dict[int, tuple[int, int]]] = collections.defaultdict(dict)
    for chunk in data.spans(wanted):
        chunk = pick(chunk, (chunk["device"] != NONE) == on_device)
        for place, own in grouped(chunk, "rank", "client", "device"):
            what = doing[own["label"]]
            for each, union in enumerate(unions.setdefault(place, [Union(), Union(), Union()])):
                union.add(own["start_ns"][what == each], own["duration_ns"][what == each])
            _extend(extents[place], pick(own, what != _COPYING))

    known = _known_windows(data, on_device)
    rows = []
    for place in sorted(unions):
        rank, client, device = place
        if client in known:
            step, low, high = known[client]
        elif extents[place] and (on_device or not known):
            step, low, high = _between_first_tasks(extents[place])
        else:
            continue  # a process with no steps beside those that have them, such as a data worker
        for number, times in _measure(unions[place], step, low, high):
            is_known = (
                times[0] > 0 or not on_device
            )  # a window that has lost kernels covers no time
            if is_known and within(chosen, np.array([number]))[0]:
                rows.append((rank, device_name(device), None if number == NONE else number, *times))
    return from_rows(
        {"Rank": INTEGER, "Device_id": TEXT, "Step": INTEGER} | dict.fromkeys(_TIMES, REAL), rows
    )


def _extend(extents: dict[int, tuple[int, int]], tasks: Columns) -> None:
    for (step,), own in grouped(tasks, "step"):
        first, last = int(own["start_ns"].min()), int((own["start_ns"] + own["duration_ns"]).max())
        earlier = extents.get(step, (first, last))
        extents[step] = min(first, earlier[0]), max(last, earlier[1])


def _known_windows(data: Inputs, on_device: bool) -> dict[int, tuple[Times, Times, Times]]:
    """By client: when its kernels were sampled, or on the host when its steps ran."""
    if on_device:
        table = data.table("windows")
        names = {
            "client": "process",
            "step": "step",
            "start_ns": "time_ns",
            "duration_ns": "duration_ns",
        }
        windows = {name: numbers(table[column]) for name, column in names.items()}
    else:
        windows = data.whole_steps()
    return {
        client: (own["step"], own["start_ns"], own["start_ns"] + own["duration_ns"])
        for (client,), own in grouped(windows, "client")
    }


def _between_first_tasks(extents: dict[int, tuple[int, int]]) -> tuple[Times, Times, Times]:
    """A step runs until the next one's first task; with no next one, until its own last."""
    steps = sorted(extents.keys() - {NONE}) or [NONE]
    low = np.array([extents[step][0] for step in steps])
    high = [extents[step + 1][0] if step + 1 in extents else extents[step][1] for step in steps]
    return np.array(steps), low, np.maximum(high, low)


def _measure(
    unions: list[Union], step: Times, low: Times, high: Times
) -> Iterator[tuple[int, list[float]]]:
    computing, communicating = (each.within(low, high) for each in unions[:2])
    busy, with_copies = Union(*unions[:2]).within(low, high), Union(*unions).within(low, high)
    both = computing + communicating - busy
    columns = [high - low, computing, communicating, both, communicating - both]
    columns += [high - low - busy, with_copies - busy]
    steps, which = np.unique(step, return_inverse=True)
    sums = np.zeros((len(steps), len(columns)), np.int64)
    np.add.at(sums, which, np.column_stack(columns))
    yield from zip(steps.tolist(), (sums / 1000).tolist(), strict=True)
