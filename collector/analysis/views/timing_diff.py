"""A comparison of timings, for a person."""

from collections.abc import Iterator

from collector.analysis.compare.gate import Compared
from collector.analysis.compare.setup import SHAPES
from collector.analysis.compare.timing import LEAST_STEP_CHANGE, SAME, UNCLEAR, Change, SameWork
from collector.analysis.model import coverage
from collector.analysis.model.model import Model
from collector.analysis.model.step_costs import LEAST_STEPS, LINE, OUTSIDE
from collector.analysis.reading.cells import TEXT, from_rows
from collector.analysis.reading.dataset import Dataset
from collector.analysis.reading.settings import settings
from collector.analysis.views.savings import prediction_sentences
from collector.analysis.views.table_text import table_lines
from collector.text.printable import printable
from collector.text.units import duration, rate
from collector.vocabulary.activities import INTERRUPTIONS

SHOWN, SHOWN_LINES = 12, 3
LEAST_LEFT_OUT_NS = 500_000_000  # from this change on, time that is not compared is told


def timing_lines(compared: Compared, width: int) -> Iterator[str]:
    yield from map(printable, _sentences(compared))
    for title, verdicts in (("Changed", ("slower", "faster")), ("Came or went", ("came", "went"))):
        if listed := [each for each in compared.timing.changes if each.verdict in verdicts]:
            names = (title, "Kind", "BASE", "NEW", "Change", "Why")
            rows = (
                (c.name, c.kind, _time(c.base_us), _time(c.new_us), _signed(c.change_us), _why(c))
                for c in listed[:SHOWN]
            )
            yield ""
            yield from table_lines(from_rows(dict.fromkeys(names, TEXT), rows), width)
            if len(listed) > SHOWN:
                yield f"and {len(listed) - SHOWN:,} more, which --format csv lists"


def _sentences(compared: Compared) -> Iterator[str]:
    timing, step = compared.timing, compared.timing.step
    yield from (f"{side} did not end well: {why}." for side, why in compared.failures.items())
    if compared.changed:
        yield "What changed:"
        yield from (f"  {each.text}" for each in compared.changed)
    if (work := timing.same_work) is None:
        yield f"Too short to judge: {_shortage(compared)}"
        yield from [f"Step time {_both(step)}, which may be noise."] * all(timing.steps)
        return
    yield from _causes(compared, work)
    yield f"Step time {_both(step)}, give or take {duration(1000 * (step.noise_us or 0))}."
    if not compared.is_work_unknown:
        yield f"For the same work, {_range(work)}."
    yield from prediction_sentences(compared.predictions)
    yield "Compared {:,} steps against {:,}, after {} and {} of warm-up.".format(
        *timing.steps, *timing.warm_up_steps
    )
    base, new = compared.both
    for what, before_ns, after_ns in (
        ("the warm-up", base.warm_up_ns, new.warm_up_ns),
        ("the time after the last step", base.after_ns, new.after_ns),
    ):
        if abs(after_ns - before_ns) >= max(LEAST_LEFT_OUT_NS, base.step_ns.values.sum() / 10):
            yield f"Not in the verdict: {what} took {duration(before_ns)} -> {duration(after_ns)}."


def _causes(compared: Compared, work: SameWork) -> Iterator[str]:
    """The first is the answer."""
    timing, step = compared.timing, compared.timing.step
    phases, culprits = (
        [each for each in changes if abs(each.change_us) >= abs(step.change_us) / 10]
        for changes in (timing.phases[:SHOWN_LINES], timing.changes[:1])
    )
    is_placed = any(each.line for each in phases[:1])
    if work.unit != "step":
        before, after = (
            rate(1e6 * n / us)
            for n, us in zip(work.per_step, (step.base_us, step.new_us), strict=True)
        )
        verdict = {SAME: "no change beyond noise", UNCLEAR: "cannot tell"}.get(
            work.verdict, work.verdict
        )
        counts = " -> ".join(f"{round(each, 1):,.7g}" for each in work.per_step)
        yield f"Throughput {before} -> {after} {work.unit}s/s, at {counts} a step: {verdict}."
        if work.other_unit and work.verdict == UNCLEAR:
            yield _ambiguity(work, step)
    elif work.verdict == UNCLEAR and work.high <= 100 * LEAST_STEP_CHANGE:
        yield "NEW is not slower, and may be faster."
    elif compared.is_work_unknown or work.verdict == UNCLEAR:
        yield f"Cannot tell whether NEW is slower: {_doubt(compared, work)}"
        yield from map(_of_a_part, culprits)
    elif work.verdict == SAME:
        yield "No change beyond noise" + " in the step time" * bool(phases or culprits) + "."
    elif phases and phases[0].name in INTERRUPTIONS:
        yield _of_a_part(phases.pop(0))
    elif any(each.kind == SHAPES for each in compared.changed):
        yield f"The step got {step.verdict} with that."  # every part changes, and none is to blame
    elif any(each.parts is None for each in compared.both):
        yield f"The step got {step.verdict}. Its parts could not be compared."
    elif culprits:
        yield _of_a_part(culprits[0])
    else:
        yield f"The step got {step.verdict}, and no one part stands out."
    yield from map(_of_a_part, phases)
    if wait := timing.rank_wait:
        yield f"Waiting for late ranks: {_both(wait)} a step, on the mean rank."
    yield from map(_of_a_line, () if is_placed else timing.lines[:SHOWN_LINES])


def why_not_judged(compared: Compared, limit_percent: float) -> str:
    work, limit = compared.timing.same_work, f"the limit is {limit_percent:g}%"
    for side, why in compared.failures.items():
        return f"--fail-above cannot judge, as {side} did not end well: {printable(why)}."
    why = f"{limit}, and {_doubt(compared, work)}" if work else _shortage(compared)
    return f"--fail-above cannot judge: {why}"


def _range(work: SameWork) -> str:
    return f"the change lies between {work.low:+,.1f}% and {work.high:+,.1f}%"


def _doubt(compared: Compared, work: SameWork) -> str:
    if compared.is_work_unknown:
        return "the batch changed, and the shapes do not say how many samples it has."
    if work.other_unit:
        return f"{_range(work)}, by how the work is counted. Compare runs with the same batches."
    if any(each.is_loaded for each in compared.both):
        return f"{_range(work)}, under CPU contention. Use a quieter machine, or more steps."
    return f"{_range(work)}. Record more steps."


def _ambiguity(work: SameWork, step: Change) -> str:
    # `other_percent` leaves out what the machine took, and so would differ from the step time's.
    percent = step.change_percent if work.other_unit == "step" else work.other_percent
    change = f"a {work.other_unit}'s time changed by {percent:+,.1f}%"
    return f"The shapes do not tell more data from padding or a second pass, and {change}."


def _shortage(compared: Compared) -> str:
    if min(steps := compared.timing.steps) >= LEAST_STEPS:
        return f"under {LEAST_STEPS} steps have operators. Record more steps, or raise --overhead."
    how = " Steps are found from a PyTorch optimizer, or marked with collector.step()."
    counts = "{:,} steps against {:,}, after the warm-up".format(*steps)
    return f"{counts}. Record more steps: each run needs {LEAST_STEPS}." + how * (0 in steps)


def notes(base: Dataset, new: Dataset, compared: Compared) -> Iterator[str]:
    """What has narrowed the comparison."""
    is_unlike = len({each.is_sampled for each in compared.both}) > 1
    for side, dataset, costs in zip(("BASE", "NEW"), (base, new), compared.both, strict=True):
        model = dataset.once(Model)
        if dataset.counts_folded:
            yield f"{side} is a flight recorder, so only its latest steps are compared."
        if any(coverage.has_unknown_cost(model.whole, n.loop.client) for n in model.judged):
            yield f"{side}'s times include collector's unknown cost of tracing kernels."
        if costs.is_loaded:
            yield f"CPU contention: {side} had no core for {costs.load:.0%} of its time."
        if costs.is_sampled and costs.parts is None:
            yield f"{side} has too few steps with operators to compare parts. Raise --overhead."
        elif costs.is_sampled and is_unlike and costs.recording_ns:
            cost = duration(costs.recording_ns)
            yield f"The verdict adds {cost} to {side}'s step, as only the other has all operators."
        if coverage.sampled_clients(dataset):
            yield f"Peaks of memory are not compared: --overhead has left {side}'s allocations out."


def unknown_settings(base: Dataset, new: Dataset) -> list[str]:
    sides = [side for side, n in (("BASE", base), ("NEW", new)) if "python" not in n.once(settings)]
    return [f"Versions and settings were not recorded in {' and '.join(sides)}."] if sides else []


def _of_a_part(part: Change) -> str:
    what = f"The {part.kind} {part.name[:200]}"
    if part.name == OUTSIDE:
        what = "The step's own code, outside modules and operators,"
    if part.kind == "module's kernels":
        what = f"The device's work for the module {part.name[:200]}"
    line = f" Its line is {part.line}" if part.line else ""
    if not (part.base_us and part.new_us):
        verdict = "is new" if part.new_us else "is gone"
        return f"{what} {verdict}: {_signed(part.change_us)} a step.{line}"
    why = "" if part.base_count == part.new_count == 1 else f"; {_why(part)}"
    return f"{what} got {part.verdict}: {_both(part)} a step{why}.{line}"


def _of_a_line(line: Change) -> str:
    what = "The line" if line.kind == LINE else "The kernels of the line"
    if line.base_us and line.new_us:
        return f"{what} got {line.verdict}, {_both(line)} a step, {line.name}"
    if line.new_us:
        return f"{what} took no time before, and now {_time(line.new_us)} a step, {line.name}"
    return f"{what} took {_time(line.base_us)} a step before, and now none, {line.name}"


def _both(change: Change) -> str:
    percent = "" if change.change_percent is None else f" ({change.change_percent:+,.1f}%)"
    return f"{_time(change.base_us)} -> {_time(change.new_us)}{percent}"


def _why(change: Change) -> str:
    calls = f"{change.base_count:,.6g} -> {change.new_count:,.6g} calls"
    if not (change.base_count and change.new_count):
        return calls
    each = change.base_us / change.base_count, change.new_us / change.new_count
    cost = f"{_time(each[0])} -> {_time(each[1])} a call"
    if change.base_count == change.new_count:
        return f"cost: {cost}"
    if abs(change.from_cost_us) < abs(change.from_count_us) / 2:
        return f"count: {calls}"
    return f"both: {calls}, {cost}"


def _time(microseconds: float) -> str:
    return duration(1000 * microseconds) if microseconds else "-"


def _signed(microseconds: float) -> str:
    return ("+" if microseconds > 0 else "") + duration(1000 * microseconds)
