"""Finds gradients that are reduced in every micro-batch of a step, where the last would do.

Only the reductions of torch's own wrappers count. Those of tensor parallelism, or of a
synchronized batch norm, also come in each backward pass, and are needed there.
"""

from typing import NamedTuple

import numpy as np

from collector.analysis.findings.cause import placed
from collector.analysis.findings.causes.setting import each_step, finding_at, matters, saving_of
from collector.analysis.findings.finding import OPTIMIZER
from collector.analysis.findings.registry import Results, rule
from collector.analysis.findings.thresholds import GradientSyncLimits as Limit
from collector.analysis.model.locations import Location
from collector.analysis.model.model import Model
from collector.analysis.model.roofline.replay import Change, Timeline
from collector.analysis.model.roofline.sample import Sample
from collector.analysis.model.savings import timelines
from collector.analysis.model.span_sample import nearest_above
from collector.intervals import Intervals, Mask
from collector.text.units import duration
from collector.vocabulary.activities import Activity
from collector.vocabulary.frameworks import Call
from collector.vocabulary.kinds import NONE


class _Wrapper(NamedTuple):
    """With patterns for the names of its forward pass, and of the span inside which it reduces."""

    forward: str
    hook: str
    copies: str  # of the spans in which it packs gradients for that
    advice: str


_NO_SYNC = (
    "Run each micro-batch but the last, forward and backward, under `with model.no_sync():`. "
    "With accelerate, use `with accelerator.accumulate(model):`."
)
_MEMORY = " Each rank then keeps whole gradients, which takes more memory."
_WRAPPERS = (
    _Wrapper(
        r"^DistributedDataParallel\.forward$",
        "^autograd::engine.*AccumulateGrad$",
        "reducer::",
        _NO_SYNC,
    ),
    _Wrapper(
        r"^FullyShardedDataParallel\.forward$",
        r"^FullyShardedDataParallel\._post_backward_hook$",
        "^c10d::.*reduce",
        _NO_SYNC + _MEMORY,
    ),
    _Wrapper(
        "^FSDP::root_pre_forward",
        "^FSDP::post_backward_reduce",
        "^FSDP::post_backward_reduce",
        "Call model.set_requires_gradient_sync(is_last) before each micro-batch." + _MEMORY,
    ),
)
_REDUCES = r"(?i)all[-_]?reduce|reduce[-_]?scatter"


class _Early(NamedTuple):
    """The micro-batches that reduce their gradients, and are followed by another that does."""

    when: Intervals  # from each one's first reduction to the start of the next micro-batch
    is_a_reduction: Mask  # for each span of the host's
    forward: int  # the row of one's forward pass


@rule
def gradient_sync(model: Model) -> Results:
    labels = model.whole.labels
    used = [each for each in _WRAPPERS if labels.matching(each.forward).any()]
    if not (used and model.has_steps and model.once(timelines)):
        return
    wrapper, sample = used[-1], model.once(timelines)[0].calls.sample
    if not (early := _measure(sample, wrapper)):
        return
    saving = saving_of(model, lambda each: _changes(each, wrapper))
    if not matters(model, saving, Limit.SAVING):
        return
    count = sample.steps.size
    exposed_ns = _exposed(sample, early).total / count
    needless = len(early.when.start) / count
    location = _line(sample, early)
    text = f"Gradients are reduced in each of a step's {needless + 1:.3g} micro-batches, and only "
    text += f"the last needs it. The others' exposed communication is {duration(exposed_ns)}, "
    share = exposed_ns * count / sample.time_ns
    text += f"{share:.0%} of {each_step(model)}."
    yield finding_at(
        model,
        location,
        share,
        kind=OPTIMIZER,
        cause="gradient sync",
        text=text + f" {placed('That is', location)}" * bool(location),
        evidence=(f"{early.is_a_reduction.sum() / count:,.3g} collectives a step can go.",),
        advice=wrapper.advice,
        saving=saving,
        figures={"time_ns": exposed_ns, "step_ns": model.step_ns},
        replaces=(Activity.COMMUNICATION,),
    )


def _measure(sample: Sample, wrapper: _Wrapper) -> _Early | None:
    labels, spans = sample.labels, sample.spans
    label, start_ns = spans["label"], spans["start_ns"]
    is_reduction = (labels.matching(_REDUCES) & labels.means(Activity.COMMUNICATION))[label]
    hooks = nearest_above(spans["up"], labels.matching(wrapper.hook)[label])
    is_reduction &= (hooks != NONE) & sample.is_of_the_loop
    is_forward = labels.matching(wrapper.forward)[label] & sample.is_of_the_loop
    # FSDP2 has such a span in each of its modules, and in their recomputation.
    is_forward &= nearest_above(spans["up"], labels.means(Activity.BACKWARD)[label]) == NONE
    is_update = labels.means(Call.UPDATE)[label] & sample.is_of_the_loop
    rows = np.flatnonzero(is_reduction | is_forward | is_update)
    starts: list[int | None] = []
    ends, early_forward = [], NONE
    forward = earlier = NONE  # the first forward pass of this micro-batch, and of the one before
    since_ns = earlier_ns = step = None  # their first reductions
    for row in rows[np.argsort(start_ns[rows], kind="stable")].tolist():
        if is_update[row] or spans["step"][row] != step:
            forward, earlier, since_ns, step = NONE, NONE, None, spans["step"][row]
        if is_forward[row] and (since_ns is not None or forward == NONE):
            earlier, earlier_ns, forward, since_ns = forward, since_ns, row, None
        elif is_reduction[row] and since_ns is None:
            since_ns = start_ns[hooks[row]]
            # Two models that are updated together are called from two lines.
            if earlier != NONE and _caller(sample, earlier) == _caller(sample, forward):
                starts.append(earlier_ns)
                ends.append(start_ns[forward])
                early_forward = earlier
    when = Intervals(np.array(starts, np.int64), np.array(ends, np.int64))
    return _Early(when, is_reduction & when.holds(start_ns), early_forward) if starts else None


def _caller(sample: Sample, row: int) -> object:
    return sample.steps.loop.locations.catalog.site(int(sample.spans["site"][row])).stack.line


def _line(sample: Sample, early: _Early) -> Location:
    """The call of the model, which `no_sync` must be around too."""
    return sample.steps.loop.locations.of_site(int(sample.spans["site"][early.forward]))


def _is_needless(sample: Sample, early: _Early) -> Mask:
    """For each of the device's tasks."""
    is_under = nearest_above(sample.spans["up"], early.is_a_reduction) != NONE
    return np.asarray(is_under[sample.tasks["row"]])


def _exposed(sample: Sample, early: _Early) -> Intervals:
    """When those collectives run, and nothing else does."""
    if sample.is_on_a_device:
        tasks, is_needless = sample.tasks, _is_needless(sample, early)
        needless, others = (
            Intervals.of(tasks["start_ns"][each], tasks["duration_ns"][each])
            for each in (is_needless, ~is_needless)
        )
        return needless.without(others)
    labels = sample.labels
    is_work = labels.means(Call.TORCH_OPERATOR)[sample.spans["label"]] & sample.is_of_the_loop
    return _running(sample, early).without(sample.time_of(is_work))


def _running(sample: Sample, early: _Early) -> Intervals:
    """On the host. FSDP gathers parameters in a backward pass too, and those stay."""
    labels = sample.labels
    is_collective = labels.is_kind("communication") | labels.means(Activity.COMMUNICATION)
    is_reduction = is_collective & (
        labels.matching(_REDUCES) | labels.matching(_REDUCES, "op_type")
    )
    return sample.time_of(is_reduction[sample.spans["label"]]).within(early.when)


def _changes(timeline: Timeline, wrapper: _Wrapper) -> list[Change]:
    sample = timeline.calls.sample
    if not (early := _measure(sample, wrapper)):
        return []
    if sample.is_on_a_device:
        left = (np.where(_is_needless(sample, early), n, 1) for n in (1 - Limit.LEAST_REMOVED, 0))
        return [Change(task_ns=each * sample.tasks["duration_ns"]) for each in left]
    exposed = _exposed(sample, early)
    surely_ns = (Limit.LEAST_REMOVED * exposed.lengths).astype(np.int64)
    # A backend's threads take up to half from the operators beside them, and the copies go too.
    copies = sample.time_of(sample.labels.matching(wrapper.copies)[sample.spans["label"]])
    most = Intervals.union(exposed, copies.within(early.when))
    beside = _running(sample, early).without(most)
    most = Intervals.union(most, Intervals.of(beside.start, beside.lengths // 2))
    half = Intervals.of(copies.start, copies.lengths // 2).within(early.when)
    least = Intervals.union(Intervals.of(exposed.start, surely_ns), half)
    return [Change(host_cut=least), Change(host_cut=most)]
