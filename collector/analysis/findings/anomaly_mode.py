"""Finds autograd's anomaly mode: a Python stack for each node, and a check of each gradient."""

from typing import NamedTuple

import numpy as np

from collector.analysis.findings.cause import placed
from collector.analysis.findings.causes.setting import each_step, finding_at, matters, saving_of
from collector.analysis.findings.finding import FUSION, SETTING, SLOW_KERNEL
from collector.analysis.findings.registry import Results, rule
from collector.analysis.findings.thresholds import SettingLimits as Limit
from collector.analysis.model.model import Model
from collector.analysis.model.roofline.replay import Change, Timeline
from collector.analysis.model.roofline.sample import Sample
from collector.analysis.model.savings import timelines
from collector.analysis.model.setting_lines import line_of
from collector.analysis.reading.settings import settings
from collector.intervals import Intervals, Mask
from collector.text.units import duration
from collector.vocabulary.activities import LAUNCH_GAPS, Activity
from collector.vocabulary.frameworks import Call
from collector.vocabulary.kinds import NONE
from collector.vocabulary.names import ANOMALY_MODE, ANOMALY_STACK

# The engine runs these on each output of a node. Nothing else runs the second there.
_IS_NAN, _IS_ANY_TRUE, _READS = "aten::isnan", "aten::_is_any_true", ("aten::item",)
_SIDE_EFFECTS = (
    *(FUSION, SLOW_KERNEL, Activity.TINY_OPERATORS),
    *(Activity.SYNCHRONIZATION, Activity.HOST_OPERATOR, *LAUNCH_GAPS),
)


class _Work(NamedTuple):
    """For each span of the sampled steps, whether it is anomaly mode's."""

    is_a_stack: Mask
    is_a_check: Mask
    checks: int


@rule
def anomaly_mode(model: Model) -> Results:
    labels = model.whole.labels
    is_on = model.whole.once(settings).get(ANOMALY_MODE) == "True"
    if not (is_on or labels.is_in("name", ANOMALY_STACK, _IS_ANY_TRUE).any()):
        return
    if not model.once(timelines):
        yield from ["The cost of anomaly mode, which is on: no step has the detail."] * is_on
        return
    sample = model.once(timelines)[0].calls.sample
    work = _measure(sample)
    stacks_ns, checks_ns = (sample.time_of(each).total for each in work[:2])
    if not (stacks_ns or checks_ns) or not matters(
        model, saving := saving_of(model, _changes), Limit.SAVING
    ):
        return

    count, share = sample.steps.size, (stacks_ns + checks_ns) / sample.time_ns
    each = " a step" * model.has_steps
    evidence = [
        f"It takes {work.is_a_stack.sum() / count:,.0f} Python stacks{each}, in "
        f"{duration(stacks_ns / count)}."
        if stacks_ns
        else "It also takes a Python stack for each operator, and those were not timed."
    ]
    if checks_ns:
        checks = f"It checks {work.checks / count:,.0f} gradients{each} for NaNs"
        checks += f", in {duration(checks_ns / count)}."
        evidence.append(checks + " Each check waits for the device." * sample.is_on_a_device)
    location = line_of(model.whole, ANOMALY_MODE, sample.steps.loop.client)
    text = f"Anomaly mode is on, and takes {min(share, 1):.0%} of {each_step(model)}."
    advice = "Take out torch.autograd.set_detect_anomaly(True) or detect_anomaly()"
    if {"lightning", "pytorch_lightning"} & model.whole.once(settings).keys():
        advice += ", or give the Trainer detect_anomaly=False"
    yield finding_at(
        model,
        location,
        share,
        kind=SETTING,
        cause="anomaly mode",
        text=text + f" {placed('It is turned on', location)}" * bool(location),
        evidence=tuple(evidence),
        advice=f"{advice}. To hunt a NaN, use `collector run --find-nan`.",
        saving=saving,
        figures={"stacks_ns": stacks_ns / count, "checks_ns": checks_ns / count},
        replaces=_SIDE_EFFECTS,
    )


def _measure(sample: Sample) -> _Work:
    labels, label, up = sample.labels, sample.spans["label"], sample.spans["up"]
    is_the_engines = (up != NONE) & labels.means(Call.AUTOGRAD_NODE)[label[up]]
    is_the_engines &= sample.is_of_the_loop
    is_telling = is_the_engines & labels.is_in("name", _IS_ANY_TRUE)[label]
    is_check = labels.is_in("name", _IS_NAN, _IS_ANY_TRUE, *_READS)[label]
    is_check &= np.isin(up, up[is_telling])
    is_a_stack = labels.is_in("name", ANOMALY_STACK)[label] & sample.is_of_the_loop
    return _Work(is_a_stack, is_check, int(is_telling.sum()))


def _changes(timeline: Timeline) -> list[Change]:
    calls, sample = timeline.calls, timeline.calls.sample
    work = _measure(sample)
    checks = sample.time_of(work.is_a_check)
    gone = Intervals.union(sample.time_of(work.is_a_stack), checks)
    # Nothing times how stacks are kept and freed, or the Python that each node waits to enter.
    cuts = [Intervals.of(gone.start, (gone.lengths * (1 + n)).astype(int)) for n in Limit.UNTIMED]
    if not calls.is_on_a_device:
        return [Change(host_cut=each) for each in cuts]
    time_ns = calls["time_ns"] * ~checks.holds(sample.spans["start_ns"][calls["row"]])
    return [Change(host_cut=each, no_waits=checks, time_ns=time_ns) for each in cuts]
