"""What is worked out for every trace once it is whole."""

import re

import numpy as np

from collector.importers.infer import nesting
from collector.importers.infer.last_steps import mark_partial_step
from collector.importers.infer.observed import add_observed
from collector.importers.trace import Trace, nearest
from collector.vocabulary.kinds import NONE

COVERED_TASKS = 4  # a kernel may truly overlap the next on its stream, but not outlast this many
_BACKWARD = re.compile(r"autograd::engine::|\w+Backward[0-9]*$|torch::autograd::AccumulateGrad")


def finish(trace: Trace) -> None:
    if len(trace):
        _doubt_durations(trace)
        if not trace.has("marks"):
            _mark_steps(trace)
        _give_samples_steps(trace)
        add_observed(trace)
        mark_partial_step(trace)


def _doubt_durations(trace: Trace) -> None:
    spans = trace.spans
    rows = np.flatnonzero(trace.is_kind("kernel") & (spans["stream"] != NONE))
    rows = rows[np.lexsort([spans[name][rows] for name in ("start_ns", "stream", "device")])]
    end = spans["start_ns"][rows] + spans["duration_ns"][rows]
    first, later = rows[:-COVERED_TASKS], rows[COVERED_TASKS:]
    is_beside = np.all([spans[n][first] == spans[n][later] for n in ("device", "stream")], axis=0)
    suspects = first[is_beside & (end[:-COVERED_TASKS] > end[COVERED_TASKS:])]
    if len(suspects):
        worst = suspects[spans["duration_ns"][suspects].argmax()]
        start, duration = spans["start_ns"][worst], spans["duration_ns"][worst]
        beside = np.all([spans[n][rows] == spans[n][worst] for n in ("device", "stream")], axis=0)
        covered = np.count_nonzero(
            beside & (spans["start_ns"][rows] > start) & (end <= start + duration)
        )
        more = f" So do {len(suspects) - 1:,} more." if len(suspects) > 1 else ""
        trace.notes.append(
            f"the kernel {trace.labels[spans['label'][worst]].name[:80]!r} lasts "
            f"{duration / 1e9:.3g} s and covers {covered:,} later ones on its stream, so its "
            f"duration may be wrong. It is kept.{more}"
        )


def _mark_steps(trace: Trace) -> None:
    """From a step's tasks on each device, or from its operators if the trace has no tasks."""
    spans = trace.spans
    on_device = spans["device"] != NONE
    rows = np.flatnonzero(
        (on_device if on_device.any() else trace.is_kind("op")) & (spans["step"] != NONE)
    )
    if not len(rows):
        return
    is_backward = trace.where(lambda label: label.kind == "op" and _BACKWARD.match(label.name))
    in_backward = (nearest(is_backward, spans["parent"]) != NONE) & ~trace.is_kind("communication")
    rows = rows[np.lexsort((spans["step"][rows], spans["device"][rows]))]
    step, device, start = (spans[name][rows] for name in ("step", "device", "start_ns"))
    end = start + spans["duration_ns"][rows]
    firsts = np.flatnonzero(np.diff(step, prepend=NONE) | np.diff(device, prepend=NONE - 1))
    nothing = np.iinfo(np.int64).min
    found = {
        "forward_start": np.minimum.reduceat(start, firsts),
        "backward_end": np.maximum.reduceat(np.where(in_backward[rows], end, nothing), firsts),
    }
    if on_device.any():  # on the host, the step's own span says when it starts and ends
        found |= {
            "step_start": found["forward_start"],
            "step_end": np.maximum.reduceat(end, firsts),
        }
    for name, time_ns in found.items():
        has = time_ns != nothing
        place = {"step": step[firsts][has], "device": device[firsts][has]}
        trace.tables.append(("marks", {"time_ns": time_ns[has], **place, "name": name}))


def _give_samples_steps(trace: Trace) -> None:
    is_step = trace.is_kind("step")
    start, duration, step = (trace.spans[n][is_step] for n in ("start_ns", "duration_ns", "step"))
    for name, columns in trace.tables:
        if name == "memory" and "step" not in columns:
            at = np.asarray(columns["time_ns"])
            columns["step"] = nesting.step_at(at, start, start + duration, step)
