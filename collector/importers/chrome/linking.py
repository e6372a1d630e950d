"""Fills in what a trace leaves implicit: parents, self times, steps and launches."""

import re

import numpy as np
from numpy.typing import NDArray

from collector.importers.chrome.ascend_timeline import Timeline
from collector.importers.chrome.event_columns import Gatherer
from collector.importers.chrome.sites import add_sites
from collector.importers.infer import nesting
from collector.importers.trace import Columns, Trace, nearest
from collector.vocabulary.kinds import NONE

Rows = NDArray[np.int64]

_UNNUMBERED_THREADS = 2**40


def link(trace: Trace, gathered: Gatherer, ascend: Timeline, step_numbers: Rows) -> None:
    spans = trace.spans
    track, external = spans.pop("track"), spans.pop("external")
    start, end = spans["start_ns"], spans["start_ns"] + spans["duration_ns"]
    on_device = trace.where(lambda label: label.engine)
    host_track = np.where(on_device, NONE, track)
    parent = nesting.parents(host_track, start, end)
    spans["self_ns"] = nesting.self_times(spans["duration_ns"], parent)

    is_op, is_api = trace.is_kind("op"), trace.is_kind("api")
    if ascend:
        launcher = _by_flows(gathered.columns("flows"), host_track, track, start, end)
        launcher = np.where(launcher == NONE, _match(external, is_api), launcher)
    else:
        operator = _match(external, is_op)
        launcher = _match(spans["task"], is_api)
        launcher = np.where(launcher == NONE, operator, launcher)
    spans["parent"] = parent = np.where(on_device, launcher, parent)

    steps = np.flatnonzero(trace.is_kind("step"))
    # A task belongs to the step that launched it, however late it runs.
    launched = np.where(on_device & (parent != NONE), start[parent], start)
    spans["step"] = nesting.step_at(launched, start[steps], end[steps], step_numbers[steps])
    spans["step"][steps] = step_numbers[steps]
    if marked := ascend.steps():
        numbers, starts, ends = map(np.array, zip(*marked, strict=True))
        spans["step"] = nesting.step_at(start, starts, ends, numbers)
    if not ascend:
        _name_origins(trace, np.where(on_device, nearest(is_op, parent), NONE))
        add_sites(trace, track, gathered.columns("backward flows"))

    tracks = list(gathered.tracks)
    spans["thread"] = np.where(on_device, NONE, _threads(trace, gathered, host_track)[track])
    devices = [ascend.device(pid) if ascend else number_in(pid) for pid, *_ in tracks]
    fallbacks = {
        "device": np.clip(devices, 0, 2**31 - 1),
        "stream": np.array(
            [NONE if ascend.is_collectives(t[0]) else number_in(t[1]) for t in tracks]
        ),
    }
    for name, fallback in fallbacks.items():
        given = np.where(spans[name] == NONE, fallback[track], spans[name])
        spans[name] = np.where(on_device, given, NONE)
    spans["task"] = np.where(on_device, spans["task"], NONE)


def number_in(text: object) -> int:
    """The number in an id such as 7, "7" or "stream 7"."""
    found = re.search(r"([0-9]{1,18})\s*$", str(text))
    return int(found[1]) if found else NONE


def _threads(trace: Trace, gathered: Gatherer, host_track: Rows) -> Rows:
    """Each track's thread: its own number, unless it has none or another process has it too."""
    tracks, names = list(gathered.tracks), gathered.names
    used = [row for row in np.unique(host_track).tolist() if row != NONE]
    has_processes = len({tracks[row][0] for row in used}) > 1
    threads, numbers, rows = np.full(len(tracks), NONE), {}, []
    taken: set[int] = set()
    for row in used:
        pid, tid, *category = tracks[row][:3]
        if (key := (pid, tid, *category)) not in numbers:
            number = number_in(tid)
            numbers[key] = _UNNUMBERED_THREADS + row if number in taken or number < 0 else number
            taken.add(number)
            name = f"async {category[0] or ''}" if category else f"thread {tid}"
            name = names.get(("thread_name", pid, tid)) or name
            process = f"{names.get(('process_name', pid), pid)}: " if has_processes else ""
            rows.append({"thread": numbers[key], "name": process + name})
        threads[row] = numbers[key]
    trace.add("threads", rows)
    return threads


def _match(ids: Rows, among: NDArray[np.bool_]) -> Rows:
    """For each row, the first row `among` the chosen that has the same id."""
    rows = np.flatnonzero(among & (ids > 0))
    if not len(rows):
        return np.full(len(ids), NONE)
    rows = rows[np.argsort(ids[rows], kind="stable")]
    found = rows[np.minimum(np.searchsorted(ids[rows], ids), len(rows) - 1)]
    return np.where(ids[found] == ids, found, NONE)


def _by_flows(flows: Columns | None, host_track: Rows, track: Rows, start: Rows, end: Rows) -> Rows:
    """For each task, the host span in which the arrow to it starts."""
    launcher = np.full(len(start), NONE)
    if flows is None:
        return launcher
    tail = flows["is_start"]
    at = flows["time_ns"][tail]
    joined = (
        np.append(*pair) for pair in ((host_track, flows["track"][tail]), (start, at), (end, at))
    )
    is_span = np.arange(len(start) + len(at)) < len(start)
    inside = nearest(is_span, nesting.parents(*joined))[len(start) :]
    source = dict(zip(flows["flow"][tail].tolist(), inside.tolist(), strict=True))
    heads = zip(
        *(flows[name][~tail].tolist() for name in ("track", "time_ns", "flow")), strict=True
    )
    by_head = {(on, time): source.get(flow, NONE) for on, time, flow in heads}
    tasks = np.flatnonzero(host_track == NONE)
    places = zip(track[tasks].tolist(), start[tasks].tolist(), strict=True)
    launcher[tasks] = [by_head.get(place, NONE) for place in places]
    return launcher


def _name_origins(trace: Trace, operator: Rows) -> None:
    label = trace.spans["label"]
    rows = np.flatnonzero(operator != NONE)
    both = label[rows].astype(np.int64) << 32 | label[operator[rows]]
    pairs, which = np.unique(both, return_inverse=True)
    label[rows] = len(trace.labels) + which
    trace.labels += [
        trace.labels[pair >> 32].launched_by(trace.labels[pair & 0xFFFFFFFF])
        for pair in pairs.tolist()
    ]
