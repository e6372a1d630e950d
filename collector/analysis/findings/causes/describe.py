"""Looks closer at one thing that a loop did in some of its time, and puts that into words."""

import collections
import os
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow.compute as pc

from collector.analysis.findings.cause import Cause, placed
from collector.analysis.findings.causes.loading import advice_for_workers, advice_without_workers
from collector.analysis.model.busy_lines import (
    OWN,
    PROCESS,
    THREAD,
    busy_lines,
    evaluating_line,
    helpers_of,
    hottest,
    waiting_stacks,
)
from collector.analysis.model.locations import Hotspot, Location
from collector.analysis.model.loop import Loop
from collector.analysis.model.stacks import Line
from collector.analysis.reading.columns import numbers
from collector.intervals import Intervals
from collector.text.units import counted, duration
from collector.vocabulary.activities import OVERHEADS, Activity
from collector.vocabulary.frameworks import Call
from collector.vocabulary.names import JAX_COMPILE, RECOMPILE_LIMIT

_Row = dict[str, object]  # of the table `torch_compiles`

MAX_REASONS = 6
_WHO = {OWN: "The loader spends it", THREAD: "A thread spends it", PROCESS: "The workers spend it"}
_BESIDES_WORKERS = (
    "That is the loop's own time, which workers do not take over. If that loader has none, give "
    "it some. Else have them hand over a few large tensors, and leave the loop less to do."
)


def describe(loop: Loop, spot: Hotspot, when: Intervals) -> Cause:
    if spot.activity in OVERHEADS:  # as in the breakdown, those before it in OVERHEADS come first
        before = (loop.overheads[each] for each in OVERHEADS[: OVERHEADS.index(spot.activity)])
        when = when.within(loop.overheads[spot.activity]).without(Intervals.union(*before))
    return _DESCRIBERS[spot.activity](loop, spot, when)


def _python(loop: Loop, spot: Hotspot, when: Intervals) -> Cause:
    if not len(loop.samples["stack"]):
        advice = "Do it less often, or in another thread. `collector run` names the very line."
        return Cause(spot, placed("It is outside operators", spot.location), advice)
    advice = "Do it in tensor or numpy operations, less often, or in a loader's workers."
    return Cause(spot, placed("It runs Python", spot.location), advice)


def _native(loop: Loop, spot: Hotspot, when: Intervals) -> Cause:
    advice = "Do it less often, or in a loader's workers or another thread."
    return Cause(spot, placed("It runs native code other than torch's", spot.location), advice)


def _unsplit(loop: Loop, spot: Hotspot, when: Intervals) -> Cause:
    advice = "Record those steps with --steps and without --overhead, which tells the two apart."
    return Cause(spot, placed("It runs operators or other native code", spot.location), advice)


def _waiting(loop: Loop, spot: Hotspot, when: Intervals) -> Cause:
    stacks = waiting_stacks(loop, when, spot.location)
    evidence: tuple[str, ...] = ()
    if any(each.waits_for_others for each in stacks) and (
        told := hottest(busy_lines(loop, when), THREAD, PROCESS)
    ):
        who = "thread" if told[0].who == THREAD else "process"
        evidence = (placed(f"Meanwhile another {who} is", told[0].location),)
    advice = "Take the wait out, do it less often, or hand it to another thread."
    return Cause(spot, placed("It waits", spot.location), advice, evidence)


def _imports(loop: Loop, spot: Hotspot, when: Intervals) -> Cause:
    return Cause(spot, "It imports a module.", "Import it before the first step.")


def starts_a_loader(loop: Loop, when: Intervals) -> Intervals:
    return when.within(loop.time_of(loop.dataset.labels.means(Call.LOADER_START)))


def _between_epochs(loop: Loop, when: Intervals) -> Intervals:
    """A loader's start, with the waits before and after it: for its end, and its first batch."""
    starts = loop.time_of(loop.dataset.labels.means(Call.LOADER_START))
    waits = loop.overheads[Activity.DATA].without(starts)
    following = np.searchsorted(waits.start, starts.end)
    is_beside = np.isin(np.arange(len(waits.start)), [following - 1, following])
    return when.within(Intervals.union(starts, waits.select(is_beside)))


def _data(loop: Loop, spot: Hotspot, when: Intervals) -> Cause:
    lines = busy_lines(loop, when)
    # The line that asks for a batch has the time in which the loader forks and joins.
    loading_ns = sum(ns for busy, ns in lines.items() if busy.who != OWN)
    has_workers = bool(loading_ns or helpers_of(loop))
    is_starting = starts_a_loader(loop, when).total > when.total / 2
    if has_workers and loading_ns < when.total / 3:
        is_starting = _between_epochs(loop, when).total > when.total / 2
    if is_starting:
        text = "Most of the wait is for a loader to start and to end."
        return Cause(spot, text, "Give the DataLoader persistent_workers=True, or longer epochs.")
    own_ns, workers_ns = (
        sum(ns for busy, ns in lines.items() if busy.who == who) for who in (OWN, PROCESS)
    )
    # Taking a batch from the workers is the loop's own time too, at the line that asks for it.
    is_own = own_ns > max(when.total / 3, workers_ns)
    told = hottest(lines, OWN) if is_own else hottest(lines, PROCESS) or hottest(lines, THREAD)
    if has_workers and not is_own:
        advice, reasons = advice_for_workers(loop, when, loading_ns)
    elif helpers_of(loop):
        advice, reasons = _BESIDES_WORKERS, ()
    elif told:
        advice, reasons = advice_without_workers(loop, when)
    else:
        advice, reasons = "Give the loader more workers, or make loading cheaper.", ()
    if told is None:
        return Cause(spot, "", advice, ("No line of the loader's was recorded.", *reasons))
    (who, location), share = told
    return Cause(
        spot._replace(location=location),
        placed(_WHO[who], location),
        advice,
        (f"That function has {share:.0%} of the loading.", *reasons),
    )


def _own_line(loop: Loop, when: Intervals) -> Location:
    told = hottest(busy_lines(loop, when), OWN)
    return told[0].location if told else Location()


def _evaluation(loop: Loop, spot: Hotspot, when: Intervals) -> Cause:
    location = evaluating_line(loop, when) or _own_line(loop, when).of_the_user
    advice = "Evaluate less often, on less data, or in another job."
    return Cause(Hotspot(spot.activity, location), placed("It evaluates", location), advice)


def _checkpoint(loop: Loop, spot: Hotspot, when: Intervals) -> Cause:
    location = _own_line(loop, when)
    advice = "Save less often or less, or in the background, as with `async_save`."
    return Cause(
        Hotspot(spot.activity, location), placed("It saves a checkpoint", location), advice
    )


def _garbage(loop: Loop, spot: Hotspot, when: Intervals) -> Cause:
    location = _own_line(loop, when)
    longest = duration(when.lengths.max(initial=0))
    pauses = f"{counted(len(when.start), 'collection')}, of up to {longest}"
    return Cause(
        Hotspot(spot.activity, location),
        placed("Python collects garbage" + ", mostly set off" * bool(location), location),
        "Take out any call of gc.collect(). Else call gc.freeze() after set-up, keep fewer Python "
        "objects, or raise gc's thresholds.",
        (f"There were {pauses}.",),
    )


def _compilation(loop: Loop, spot: Hotspot, when: Intervals) -> Cause:
    table = loop.dataset.table("torch_compiles").sort_by("time_ns")
    table = table.filter(pc.equal(table["process"], loop.client))
    start = numbers(table["time_ns"])
    is_inside = when.touches(start, start + numbers(table["duration_ns"], 0))
    rows = [row for row in table.filter(is_inside).to_pylist() if row["event"] == "recompile"]
    advice = "Pad to a few shapes, compile with dynamic=True, or keep changing values in tensors."
    if loop.dataset.labels.is_in("name", JAX_COMPILE).any():
        advice = "Pad to a few shapes. JAX_EXPLAIN_CACHE_MISSES=1 says what has changed."
    if not rows:
        return Cause(spot, "It compiles.", "`summary --table compilations` says what, and why.")
    by_function = collections.defaultdict(list)
    for row in rows:
        by_function[_compiled_place(row), row["function"]].append(row)
    (location, _), own = max(
        by_function.items(), key=lambda each: sum(row["duration_ns"] or 0 for row in each[1])
    )
    text = f"It recompiled {_named(own[0])}" + (f" {len(own)} times" if len(own) > 1 else "")
    reason = next(filter(None, (row["reason"] for row in own)), None)
    breaks, limits = (
        [row for row in table.to_pylist() if row["event"] == event]
        for event in ("graph break", RECOMPILE_LIMIT)
    )
    text += f"{', first' if len(own) > 1 else ','} as: {reason}" if reason else "."
    if any(_compiled_place(row) == location for row in limits):
        text = f"It has hit the recompile limit, so new cases now run uncompiled. {text}"
        advice += " A higher torch._dynamo.config.recompile_limit helps only if the cases are few."
    others = [row for row in limits if _compiled_place(row) != location]
    evidence = tuple(_reasons(rows, others, breaks))
    return Cause(Hotspot(spot.activity, location), text, advice, evidence)


def _compiled_place(row: _Row) -> Location:
    file, line = row["file"], row["line"]
    is_known = isinstance(file, str) and isinstance(line, int)
    return Location(Line(str(file), int(str(line)), str(row["function"])) if is_known else None)


def _named(row: _Row) -> str:
    at = f" ({os.path.basename(str(row['file']))}:{row['line']})" if row["file"] else ""
    return f"{row['function'] or 'a function'}{at}"


def _reasons(rows: list[_Row], limits: list[_Row], breaks: list[_Row]) -> Iterator[str]:
    for row in rows[:MAX_REASONS] if len(rows) > 1 else ():
        step = "" if row["step"] is None else f"Step {row['step']}, "
        yield f"{step}{_named(row)}: {row['reason'] or 'no reason was kept'}"
    if len(rows) > MAX_REASONS:
        yield f"`summary --table compilations` has all {len(rows):,}."
    for row in limits[:2]:
        yield f"{_named(row)} has hit the recompile limit, and now runs new cases uncompiled."
    for row in breaks[:2]:
        yield f"A graph breaks in {_named(row)}: {row['reason']}"


def _device(loop: Loop, spot: Hotspot, when: Intervals) -> Cause:
    advice = "Record these steps with --steps, which keeps their kernels."
    return Cause(spot, "It waits for the device.", advice)


def _communication(loop: Loop, spot: Hotspot, when: Intervals) -> Cause:
    advice = "Look at the other ranks in that step, and at the network."
    return Cause(spot, "It waits in a collective.", advice)


_DESCRIBERS: dict[Activity, Callable[[Loop, Hotspot, Intervals], Cause]] = {
    Activity.PYTHON: _python,
    Activity.NATIVE: _native,
    Activity.UNSPLIT: _unsplit,
    Activity.WAITING: _waiting,
    Activity.IMPORTS: _imports,
    Activity.DATA: _data,
    Activity.EVALUATION: _evaluation,
    Activity.CHECKPOINT: _checkpoint,
    Activity.GARBAGE_COLLECTION: _garbage,
    Activity.COMPILATION: _compilation,
    Activity.DEVICE_WAIT: _device,
    Activity.COMMUNICATION: _communication,
}
