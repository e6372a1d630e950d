"""Fills in what a trace leaves implicit: parents, self times, steps and launches."""

import numpy as np
from numpy.typing import NDArray

from collector.importers.chrome.ascend_timeline import Timeline
from collector.importers.chrome.event_columns import Gatherer
from collector.importers.chrome.threads import number_in, threads_of
from collector.importers.infer import launches, nesting
from collector.importers.infer.sites import add_sites
from collector.importers.infer.thinning import mark_thinning
from collector.importers.trace import Columns, Trace, nearest
from collector.vocabulary.kinds import NONE

Rows = NDArray[np.int64]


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
        launcher = np.where(launcher == NONE, launches.match(external, is_api), launcher)
    else:
        operator = launches.match(external, is_op)
        launcher = launches.match(spans["task"], is_api)
        launcher = np.where(launcher == NONE, operator, launcher)
    spans["parent"] = parent = np.where(on_device, launcher, parent)

    steps = np.flatnonzero(trace.is_kind("step"))
    runtime_ids = np.full(len(start), NONE) if ascend else spans["task"]
    launched = launches.launch_times(trace, runtime_ids, on_device)
    spans["step"] = nesting.step_at(launched, start[steps], end[steps], step_numbers[steps])
    spans["step"][steps] = step_numbers[steps]
    if marked := ascend.steps():
        numbers, starts, ends = map(np.array, zip(*marked, strict=True))
        spans["step"] = nesting.step_at(start, starts, ends, numbers)
    if not ascend:
        launches.name_origins(trace, on_device)
        mark_thinning(trace, external, track)
    add_sites(trace, track, gathered.columns("backward flows"))

    tracks = list(gathered.tracks)
    spans["thread"] = np.where(on_device, NONE, threads_of(trace, gathered, host_track)[track])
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
