"""Why some steps took longer than others, of the same loop or of another."""

import collections

import attrs
import numpy as np
import pyarrow.compute as pc

from collector.analysis.findings.cause import Cause, placed
from collector.analysis.findings.causes import gil
from collector.analysis.findings.causes.describe import describe
from collector.analysis.findings.causes.hooks import piled_up_hooks
from collector.analysis.findings.causes.machine import blamed, paging
from collector.analysis.findings.thresholds import MOST, GilLimits, MachineLimits
from collector.analysis.memory.records import process_memories
from collector.analysis.model import machine
from collector.analysis.model.locations import Hotspot
from collector.analysis.model.loop import Spent, StepSet, by_subject
from collector.analysis.model.operators import Difference, affordable, difference, work_in
from collector.analysis.reading.columns import numbers
from collector.analysis.reading.shape_text import readable
from collector.text.units import duration
from collector.vocabulary.activities import Activity
from collector.vocabulary.allocations import STEP_END
from collector.vocabulary.kinds import NONE

MAX_STEPS = 12  # of each side, whose operators are read


def leading_gain(spent: Spent, usual: Spent, *left_out: Activity) -> tuple[Hotspot, int]:
    """What has gained the most over the usual, and by how much."""
    gains = Spent({each: ns - usual[each] for each, ns in spent.items()})
    gains.update({each: -ns for each, ns in usual.items() if each not in spent})
    ranked = by_subject(gains).most_common()
    kept = (each for each in ranked if each[0].activity not in left_out)
    return next(kept, (Hotspot(Activity.WORK), 0))


def compare(slow: StepSet, usual: StepSet, excess_ns: float, *left_out: Activity) -> Cause:
    """`excess_ns` is for one step. The activities `left_out` are known to be no cause."""
    loop, usual_loop, count = slow.loop, usual.loop, slow.size
    pressure = machine.pressure(loop, slow.when, usual_loop, usual.when)
    taken, signs = pressure.taken_ns / count / excess_ns, paging(pressure, count * excess_ns)
    spot, gained_ns = leading_gain(slow.mean_spent(), usual.mean_spent(), *left_out)
    could_be_the_gil = spot.activity == Activity.WORK or (
        spot.activity == Activity.WAITING and spot.location.line in loop.locations.operator_lines
    )
    if could_be_the_gil and (holder := _holder_of_the_gil(slow, usual, excess_ns)):
        return holder
    if spot.activity != Activity.WORK and gained_ns >= MOST * excess_ns:
        if taken >= MachineLimits.OVER_A_LINE:
            return blamed(pressure, count)
        if spot.activity == Activity.DEVICE_WAIT and (batches := _batches(slow, usual)):
            return Cause(Hotspot(Activity.SHAPES), batches, _ADVICE[Activity.SHAPES])
        told = describe(loop, spot, slow.when)
        if spot.activity == Activity.DATA:
            told = attrs.evolve(told, text=f"It waits for data. {told.text}".strip())
        return attrs.evolve(told, evidence=told.evidence + signs)
    if not (slow.with_operators.size and usual.with_operators.size):
        if taken >= MachineLimits.OVER_WORK:
            return blamed(pressure, count)
        text = "The cause is not known, as --overhead has left the operators out."
        return Cause(Hotspot(Activity.UNKNOWN), text, "Record these steps without it.", signs)
    work, usual_work = (
        work_in(each.loop, [affordable(each.loop, each.rows, MAX_STEPS)])[0]
        for each in (slow.with_operators, usual.with_operators)
    )
    differs = difference(work, usual_work)
    if differs and differs.spot.activity != Activity.UNKNOWN and differs.ns >= MOST / 2 * excess_ns:
        if differs.spot.activity == Activity.PYTHON:
            return describe(loop, differs.spot, slow.when)
        return other_work(differs, _batches(slow, usual))
    if hooks := piled_up_hooks((slow, usual), (work, usual_work), MOST * excess_ns):
        return hooks
    if taken >= MachineLimits.OVER_WORK:
        return blamed(pressure, count)
    if differs and differs.ns >= MOST * excess_ns:
        return attrs.evolve(other_work(differs, ""), evidence=signs or _no_sign(slow))
    text = "The cause is not known: no one thing that was recorded took most of that time."
    return Cause(Hotspot(Activity.UNKNOWN), text, "See these steps in `collector report`.", signs)


def _holder_of_the_gil(slow: StepSet, usual: StepSet, excess_ns: float) -> Cause | None:
    """If other threads ran Python for a far greater share of the slow steps."""
    usual_share = gil.held_ns(usual.loop, usual.when) / max(usual.when.total, 1)
    more_ns = GilLimits.HELD_SHARE * excess_ns * slow.size
    return gil.holder(slow.loop, slow.when, usual_share * slow.when.total + more_ns)


_ADVICE = {
    Activity.SHAPES: "Cap the size of a batch, or build batches of equal work.",
    Activity.EXTRA_WORK: "Do that work less often, or on less data.",
    Activity.UNKNOWN: "Look at their values (denormal numbers are slow), and at the clock's speed.",
}


def other_work(differs: Difference, batches: str) -> Cause:
    spot, name, calls, usual = differs.spot, differs.operator.name, differs.calls, differs.usual
    times = f"{duration(calls.ns)}, against {duration(usual.ns)}"
    evidence: tuple[str, ...] = ()
    if spot.activity == Activity.EXTRA_WORK:
        text = placed(
            f"It does extra work: {differs.more_calls:,.0f} more operators, led by {name}",
            spot.location,
        )
        evidence = (f"{name} has {calls.count:,.0f} calls there, against {usual.count:,.0f}.",)
    elif spot.activity == Activity.SHAPES:
        (larger, ns), (smaller, usual_ns) = (n.shapes.most_common(1)[0] for n in (calls, usual))
        inputs = f"{name} takes {readable(larger)}, against {readable(smaller)}"
        times = f"{duration(ns)}, against {duration(usual_ns)}"
        text = batches or f"It has larger shapes: {inputs}."
        evidence = (placed(f"{inputs}, and {times},", spot.location).replace(",.", "."),)
    else:
        text = placed(
            f"The same operators took longer with the same shapes, led by {name}", spot.location
        )
        text = text if spot.location else f"{text.removesuffix('.')} ({times})."
    return Cause(spot, text, _ADVICE[spot.activity], evidence)


def _no_sign(slow: StepSet) -> tuple[str, ...]:
    if machine.is_sampled(slow.loop):
        return ("The machine shows no cause: no wait for a core, throttling or paging to match.",)
    return ("The machine was not sampled, so it is neither blamed nor cleared.",)


def _batches(slow: StepSet, usual: StepSet) -> str:
    """A sentence, if the slow steps' batches are larger."""
    told = []
    for each in (slow, usual):
        loop = each.loop
        ends = loop.dataset.once(process_memories)[loop.client].moments(NONE, STEP_END)
        ends = ends.filter(np.isin(numbers(ends["step"]), each.numbers))
        ends = ends.filter(pc.is_valid(ends["batch_shapes"]))
        batches = zip(
            ends["batch_bytes"].to_pylist(), ends["batch_shapes"].to_pylist(), strict=True
        )
        told += [batch for batch, _ in collections.Counter(batches).most_common(1)]
    if len(told) < 2 or told[0][0] < 1.2 * told[1][0]:
        return ""
    larger, smaller = (readable(shapes) for _, shapes in told)
    return f"It has larger shapes: a batch of {larger}, against {smaller}."
