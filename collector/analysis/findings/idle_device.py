"""Finds why devices are idle for much of their time."""

import attrs
import numpy as np

from collector.analysis.findings.causes.idle import PARTS, idle_cause, idle_caveat
from collector.analysis.findings.finding import IDLE, Finding, caused
from collector.analysis.findings.idle_savings import (
    explained_parts,
    idle_saving,
    synchronizing_lines,
)
from collector.analysis.findings.registry import Results, rule
from collector.analysis.findings.thresholds import DeviceLimits as Limit
from collector.analysis.model.idle import Idle
from collector.analysis.model.model import Model
from collector.analysis.model.savings import partly
from collector.analysis.model.trace_facts import is_thinned
from collector.analysis.model.unseen_device import unknown_ns
from collector.text.units import counted, duration
from collector.vocabulary.activities import Activity

_JUDGED_ELSEWHERE = (
    *(Activity.COMPILATION, Activity.EVALUATION, Activity.CHECKPOINT),
    Activity.COLLECTOR,
)
_TIME_IT = "First time a step with no kernels traced, to see whether the gaps are the job's."


@rule
def idle_device(model: Model) -> Results:
    if model.other_work:
        yield _other_steps(model)
    unknown = max(map(unknown_ns, model.devices), default=0)
    if unknown >= Limit.UNKNOWN_SHARE * model.wall_ns:
        yield (
            f"The device, for {duration(unknown)} in which it may have had work that the trace "
            "lacks: from before its start, or of launches without kernels. That time is unknown, "
            "not idle."
        )
    for activity in notable_idle_parts(model):
        if activity not in model.once(explained_parts):
            yield _finding(model, activity)


def notable_idle_parts(model: Model) -> list[Activity]:
    """The causes of the mean device's idle time that make a finding."""
    parts = {n: ns for n, ns in model.idle_parts.items() if n not in _JUDGED_ELSEWHERE}
    notable = [n for n, ns in parts.items() if ns >= Limit.IDLE_PART_SHARE * model.device_step_ns]
    is_idle_in_all = sum(parts.values()) >= Limit.IDLE_SHARE * model.device_step_ns
    return notable or list(parts)[:is_idle_in_all]


def _finding(model: Model, activity: Activity) -> Finding:
    ns, step_ns = model.idle_parts[activity], model.device_step_ns
    idle = max(model.idle, key=lambda each: each.spent_ns(activity) / each.device.total_ns)
    other, seen = model.other_work.get(idle.loop), len(idle.device.numbers)
    count = max(idle.device.steps.size - (other.steps if other else 0), seen)
    headline, cause = _headline(model, idle, activity), idle_cause(idle, activity)
    if caveat := idle_caveat(idle, activity):
        headline += f" {caveat}"
        if not is_thinned(idle.loop.dataset, idle.loop.client):
            cause = attrs.evolve(cause, advice=f"{_TIME_IT} {cause.advice}")

    evidence = f"It is idle {model.on_device[Activity.IDLE] / step_ns:.0%} in all"
    if len(model.devices) > 1:
        evidence += (
            f", as the mean of {len(model.devices)} devices. Device {idle.device.time.device}"
        )
        evidence += f" of rank {idle.loop.rank} has the most of this part"
    evidence += "."
    source = f" That is from {counted(seen, 'step')}; the cost is for"
    if other:
        evidence += f"{source} {count:,}, as the other {other.steps:,} differ from those."
    elif seen < count:
        evidence += f"{source} all {count:,}."
    if idle.share_read < 1:
        of = "its steps" if idle.device.has_steps else "the time"
        evidence += f" To be quick, the causes were read from {idle.share_read:.1%} of {of}."
    figures = {"time_ns": ns, "step_ns": step_ns}
    share = ns / step_ns if other is None else None
    most = ns * count / model.wall_ns if share is None else share
    # Without the tracer there may be no gaps, and a replay could say no more of them.
    saving = (0, most) if caveat else idle_saving(model, activity, most) or partly(most)
    if activity == Activity.SYNCHRONIZATION and (lines := tuple(synchronizing_lines(model))):
        cause = attrs.evolve(cause, evidence=(*lines, *cause.evidence))
    cost = {"cost_ns": ns * count, "share": share, "saving": saving, "figures": figures}
    return caused(IDLE, headline, cause, evidence, **cost)


def _headline(model: Model, idle: Idle, activity: Activity) -> str:
    """A mean is told as each step's only if a usual step is idle for half as long or more."""
    ns, step_ns, device = model.idle_parts[activity], model.device_step_ns, idle.device
    by_window = device.time.parts[Activity.IDLE][device.rows]
    usual_ns, own_ns = float(np.median(by_window)), idle.spent_ns(activity)
    is_even = usual_ns >= own_ns / len(by_window) / 2
    traced = "traced " * (idle.loop in model.other_work)
    of = f"each {traced}step" if device.has_steps and is_even else f"the {traced}time"
    at_most = "up to " if idle_caveat(idle, activity) else ""
    text = f"The device is idle for {at_most}{ns / step_ns:.0%} of {of} {PARTS[activity][1]}: "
    text += f"{duration(ns)} of {duration(step_ns)}"
    if is_even or not device.has_steps:
        return f"{text}."
    text += " in the mean step."
    if own_ns >= idle.parts.total() / 2:  # else the worst step may be another part's
        worst = by_window.argmax()
        text += f" Step {device.time.steps[device.rows][worst]:,} is idle for"
        text += f" {duration(by_window[worst])}, and a usual one for {duration(usual_ns)}."
    return text


def _other_steps(model: Model) -> str:
    """What was not checked, where the work differs from that of the traced steps."""
    loop, other = max(model.other_work.items(), key=lambda each: each[1].steps)
    whose = f" of rank {loop.rank}" * model.has_ranks
    return (
        f"The device in {counted(other.steps, 'step')}{whose} without kernels, which take "
        f"{duration(other.step_ns)} where the traced ones take {duration(other.traced_ns)}. The "
        "idle share is only of the traced steps."
    ) + " Record others with --steps." * (not model.whole.is_imported)
