"""Finds communication that nothing hides. Waits for a late rank are `straggler.py`'s matter."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from collector.analysis.findings.cause import Cause, placed
from collector.analysis.findings.finding import Finding, caused
from collector.analysis.findings.registry import Results, rule
from collector.analysis.findings.thresholds import LEAST_COST_NS
from collector.analysis.findings.thresholds import CommunicationLimits as Limit
from collector.analysis.model.arrivals import collectives
from collector.analysis.model.locations import Hotspot
from collector.analysis.model.loop import StepSet
from collector.analysis.model.model import Model
from collector.analysis.reading.columns import pick
from collector.analysis.reading.sums import sums
from collector.formats.collective_kernels import GENERIC
from collector.intervals import Times
from collector.text.units import counted, duration
from collector.vocabulary.activities import Activity
from collector.vocabulary.kinds import NONE

_ADVICE = "Start it earlier and wait for it later, send less, or send less often."
_POINT_TO_POINT = re.compile("send|recv|receive", re.IGNORECASE)
_PIPELINE_ADVICE = (
    "A send or a receive mostly waits for its other end. In a pipeline, use more micro-batches or "
    "an interleaved schedule, and give the stages equal work."
)


class _Exposed(NamedTuple):
    """In the mean step of one device, or of one host that has none."""

    steps: StepSet
    numbers: Times  # of the steps that it is known of
    ns: float
    waited_ns: float  # for later ranks, besides
    step_ns: float


@rule
def exposed_communication(model: Model) -> Results:
    on_device = model.whole.has_device_collectives
    if model.devices and not on_device:
        return
    ranks = [each for each in _measure(model, on_device) if each.ns or each.waited_ns]
    if not ranks:
        return
    # The rank that comes last waits for nobody, even where the others' waits are not known.
    last = min(ranks, key=lambda each: each.ns / each.step_ns)
    on_host = Limit.ON_A_LOADED_HOST_SHARE if model.is_loaded else Limit.ON_HOST_SHARE
    if last.ns < (Limit.ON_DEVICE_SHARE if on_device else on_host) * last.step_ns:
        return
    if on_device or last.ns * last.steps.size >= LEAST_COST_NS:
        yield _finding(model, ranks, last, on_device)


@rule
def waits_for_other_ranks(model: Model) -> Results:
    """What the ranks that were not chosen do is seen only by some rules."""
    share = model.activities.get(Activity.RANK_WAIT, 0) / model.step_ns if model.judged else 0
    if model.chosen.ranks is not None and share >= Limit.FOR_OTHER_RANKS_SHARE:
        yield f"Other ranks' costs: {share:.0%} of the time is a wait for those. Leave out --ranks."


def _measure(model: Model, on_device: bool) -> Iterator[_Exposed]:
    activities = (Activity.COMMUNICATION, Activity.RANK_WAIT)
    for device in model.devices if on_device else ():
        totals = (*map(device.spent_ns, activities), device.total_ns)
        ns, waited_ns, step_ns = (each / len(device.numbers) for each in totals)
        yield _Exposed(device.steps, device.numbers, ns, waited_ns, step_ns)
    for steps in () if on_device else model.judged:
        ns, waited_ns = (steps.loop.activities[each][steps.rows].mean() for each in activities)
        yield _Exposed(steps, steps.numbers, ns, waited_ns, steps.mean_ns)


def _finding(model: Model, ranks: list[_Exposed], last: _Exposed, on_device: bool) -> Finding:
    means = model.on_device if on_device else model.activities
    ns, step_ns = means[Activity.COMMUNICATION], sum(means.values())
    figures, evidence = {"time_ns": ns, "step_ns": step_ns}, []
    headline = f"{ns / step_ns:.0%} of {'each step' if model.has_steps else 'the time'} "
    headline += f"is exposed communication: {duration(ns)} of {duration(step_ns)}."
    if on_device:
        hidden_ns = means.get(Activity.OVERLAPPED, 0)
        figures["overlapped_ns"] = hidden_ns
        evidence.append(f"Computing hides {duration(hidden_ns)} more." * bool(hidden_ns))
    first = max(ranks, key=lambda each: each.waited_ns)
    if model.arrivals is None:
        evidence.append("Some of it may be waiting for other ranks, whose arrivals are not known.")
    elif first.waited_ns > ns / 10:
        figures["waited_ns"] = first.waited_ns
        evidence.append(
            f"Rank {first.steps.loop.rank} waits for later ranks for {duration(first.waited_ns)} "
            "more."
        )
    evidence += [f"The figures are the mean of {len(ranks)} ranks."] * (len(ranks) > 1)
    fields = {"cost_ns": ns * last.steps.size, "share": ns / step_ns, "figures": figures}
    return caused(Activity.COMMUNICATION, headline, _hottest(model, last), *evidence, **fields)


def _hottest(model: Model, exposed: _Exposed) -> Cause:
    loop, spans = exposed.steps.loop, model.whole.once(collectives)
    is_judged = np.isin(spans["step"], exposed.numbers) | (not loop.has_steps)
    is_judged |= (spans["step"] == NONE) & exposed.steps.when.holds(spans["start_ns"])
    spans = pick(spans, (spans["client"] == loop.client) & is_judged)
    labels = loop.dataset.labels
    kinds, names = labels.groups(labels.first_of("op_type", "name"))
    # One line may have several sites, as one in a step whose operators are left out has no module.
    sites, which = np.unique(spans["site"], return_inverse=True)
    locations = list(map(loop.locations.of_site, sites.tolist()))
    spans["location"] = np.array([locations.index(each) for each in locations], int)[which]
    calls = sums([spans | {"kind": kinds[spans["label"]]}], ("kind", "location"), "duration_ns")
    if not calls:
        return Cause(Hotspot(Activity.COMMUNICATION), "", _ADVICE)
    (kind, at), (count, ns) = max(calls.items(), key=lambda each: each[1][1])
    how_many, rate = counted(count, "call"), count / len(exposed.numbers)
    if loop.has_steps:
        how_many = f"{rate:,.0f} a step" if rate >= 100 else f"{rate:.3g} a step"
    name = "a kernel that does not say its kind" if names[kind][0] == GENERIC else names[kind][0]
    text = f"The most expensive is {name}, with {how_many} of {duration(ns / count)} each"
    text = placed(text + "," * bool(locations[at]), locations[at])
    advice = _PIPELINE_ADVICE if _POINT_TO_POINT.search(name) else _ADVICE
    return Cause(Hotspot(Activity.COMMUNICATION, locations[at]), text, advice)
