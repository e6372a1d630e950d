"""Finds launches that wait for their kernels, so that the host and the device take turns."""

import numpy as np

from collector.analysis.findings.causes.setting import each_step, finding_at, matters, saving_of
from collector.analysis.findings.finding import SETTING
from collector.analysis.findings.registry import Results, rule
from collector.analysis.findings.thresholds import SettingLimits as Limit
from collector.analysis.model.locations import Location
from collector.analysis.model.model import Model
from collector.analysis.model.roofline.replay import Change, Timeline
from collector.analysis.model.roofline.sample import Sample
from collector.analysis.model.savings import timelines
from collector.analysis.reading.settings import settings
from collector.intervals import Intervals, Mask
from collector.text.units import duration
from collector.vocabulary.activities import LAUNCH_GAPS, Activity
from collector.vocabulary.frameworks import Call

_VARIABLE = "CUDA_LAUNCH_BLOCKING"
_RETURN_NS = 10_000  # from a kernel's end until a host that waits for it goes on, at most


@rule
def blocking_launches(model: Model) -> Results:
    if not model.uses_a_device:
        return
    is_set = model.whole.once(settings).get(_VARIABLE) == "1"
    if not model.once(timelines):
        yield from [f"The cost of {_VARIABLE}=1: no step has kernels."] * is_set
        return
    sample = model.once(timelines)[0].calls.sample
    # The variable does nothing if it is set late, and a trace does not have it.
    if not _do_block(sample, is_set) or not matters(
        model, saving := saving_of(model, _changes), Limit.SAVING
    ):
        return
    is_awaited, count = _is_awaited(sample), sample.steps.size
    waited_ns = sample.tasks["duration_ns"][is_awaited].sum() / count
    evidence = f"{is_awaited.sum() / count:,.0f} launches{' a step' * model.has_steps} return only "
    evidence += f"when their kernels are over, and wait {duration(waited_ns)} for that."
    yield finding_at(
        model,
        Location(),
        saving[1],
        kind=SETTING,
        cause="blocking launches",
        text=f"Each launch waits for its kernel{f', as {_VARIABLE}=1 is set' * is_set}. The host "
        f"and the device take turns, which costs up to {saving[1]:.0%} of {each_step(model)}.",
        evidence=(evidence,),
        advice=f"Unset {_VARIABLE}, which is only for debugging."
        if is_set
        else f"Unset {_VARIABLE}, or on ROCm AMD_SERIALIZE_KERNEL and HIP_LAUNCH_BLOCKING.",
        saving=saving,
        figures={"waited_ns": waited_ns},
        replaces=(*LAUNCH_GAPS, Activity.HOST_OPERATOR),
    )


def _is_awaited(sample: Sample) -> Mask:
    """For each task, whether it is a kernel that ends before the call which has launched it."""
    tasks, spans = sample.tasks, sample.spans
    returns_ns = (spans["start_ns"] + spans["duration_ns"])[tasks["up"]]
    is_over = tasks["start_ns"] + tasks["duration_ns"] <= returns_ns + Limit.CLOCK_ERROR_NS
    return np.asarray(is_over & sample.labels.is_kind("kernel")[tasks["label"]])


def _do_block(sample: Sample, is_set: bool) -> bool:
    """Without the variable only a launch call tells, as an operator may wait for other reasons."""
    tasks, labels = sample.tasks, sample.labels
    is_telling = labels.is_kind("kernel")[tasks["label"]]
    if not is_set:
        is_telling &= labels.means(Call.LAUNCH)[sample.spans["label"][tasks["up"]]]
        is_telling &= tasks["duration_ns"] >= Limit.LONG_KERNEL_NS
    if is_telling.sum() < Limit.LEAST_KERNELS:
        return False
    share = np.average(_is_awaited(sample), weights=is_telling * tasks["duration_ns"].clip(1))
    return bool(share >= Limit.AWAITED_SHARE)


def _changes(timeline: Timeline) -> list[Change]:
    sample = timeline.calls.sample
    tasks, is_awaited = sample.tasks, _is_awaited(sample)
    start_ns, length_ns = (tasks[each][is_awaited] for each in ("start_ns", "duration_ns"))
    returns_ns = (sample.spans["start_ns"] + sample.spans["duration_ns"])[tasks["up"][is_awaited]]
    after_ns = (returns_ns - start_ns - length_ns).clip(0, _RETURN_NS)
    return [Change(host_cut=Intervals.of(start_ns, length_ns + each)) for each in (0, after_ns)]
