"""Finds the steps that a trace's end has cut short or drawn out.

A profiler's last step lasts until the profiler stops. After a final `step()` it is an empty stub,
and without one it takes in all that follows the loop. Where only kernels have steps, the last one
lacks the gap that follows each of the others.
"""

import numpy as np

from collector.importers.trace import Trace
from collector.intervals import Mask, Times
from collector.vocabulary.kinds import NONE
from collector.vocabulary.names import PARTIAL_STEP

NOTABLE_SHARE = 0.1  # of a usual step
STUB_SHARE = 0.5


def mark_partial_step(trace: Trace) -> None:
    """Adds a fact with the last step's number, if its length is not that of a step."""
    spans, is_step = trace.spans, trace.is_kind("step")
    is_work = (trace.is_kind("op") | (spans["device"] != NONE)) & (spans["step"] != NONE)
    if not is_work.any():
        return
    numbers = np.unique(spans["step"][is_step if is_step.any() else is_work])
    if len(numbers) < 2 or numbers[-1] != numbers[-2] + 1:
        return
    if is_step.any():
        is_partial = _ends_with_the_profiler(trace, numbers, is_step, is_work)
    else:
        start, end = _extents(trace, numbers, spans["device"] != NONE)
        is_partial = np.median(start[1:] - end[:-1]) > NOTABLE_SHARE * np.median(end - start)
    if is_partial:
        trace.add("facts", [{"name": PARTIAL_STEP, "value": str(numbers[-1])}])


def _ends_with_the_profiler(trace: Trace, numbers: Times, is_step: Mask, is_work: Mask) -> bool:
    start, end = _extents(trace, numbers, is_step)
    usual_ns = np.median((end - start)[:-1])
    has_work = np.isin(numbers, trace.spans["step"][is_work])
    if not has_work[-1]:
        return bool(has_work[-2] and end[-1] - start[-1] < STUB_SHARE * usual_ns)
    _, last_event_ns = _extents(trace, numbers, ~is_step)
    silent_ns = (end - last_event_ns).clip(0)[has_work]
    return len(silent_ns) > 2 and silent_ns[-1] > silent_ns[:-1].max() + NOTABLE_SHARE * usual_ns


def _extents(trace: Trace, numbers: Times, wanted: Mask) -> tuple[Times, Times]:
    """For each of those steps, the first start and the last end of its wanted spans."""
    step, start, length = (trace.spans[name] for name in ("step", "start_ns", "duration_ns"))
    rows = np.flatnonzero(wanted & np.isin(step, numbers))
    place = np.searchsorted(numbers, step[rows])
    first, last = np.full(len(numbers), start.max()), np.full(len(numbers), start.min())
    np.minimum.at(first, place, start[rows])
    np.maximum.at(last, place, start[rows] + length[rows])
    return first, last
