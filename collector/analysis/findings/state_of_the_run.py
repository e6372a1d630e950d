"""Finds lost data, and says what cannot be told of a run for lack of it."""

import numpy as np

from collector.analysis.caveats import lost_data
from collector.analysis.findings.finding import LOSS, Finding, sentence
from collector.analysis.findings.registry import Results, rule
from collector.analysis.findings.thresholds import EdgeLimits, SlowStepLimits
from collector.analysis.model import machine
from collector.analysis.model.arrivals import collectives
from collector.analysis.model.coverage import folding, sampled_clients
from collector.analysis.model.model import Model
from collector.analysis.model.trace_facts import removed_operators
from collector.text.units import counted, duration
from collector.vocabulary.warnings import Loss


@rule
def missing_data(model: Model) -> Results:
    for text in model.dataset.once(lost_data.warnings):
        if isinstance(text, Loss):
            advice = "Mind that every figure lacks it."
            yield Finding(kind=LOSS, text=f"Data was lost. {sentence(text)}", advice=advice)


@rule
def thinned_trace(model: Model) -> Results:
    if count := sum(removed_operators(model.whole, each.client) for each in model.loops):
        yield Finding(
            kind=LOSS,
            text=f"Data was lost. By their ids, at least {count:,} operators were taken out of the "
            "trace, and kernels may be missing too.",
            advice="Mind that every figure lacks them.",
        )


@rule
def what_is_missing(model: Model) -> Results:
    whole = model.whole
    if any("live" in folder.part_states for folder in whole.folders):
        yield "What comes next: the run is still being recorded."
    if folded := whole.once(folding):
        yield f"The steps that {lost_data.folded_by(folded)} has folded."
    if not model.judged:
        yield f"Time: {_why_empty(model)}"
        return
    loops = [each.loop for each in model.judged]
    is_a_trace = all(client.imported for client in whole.clients)
    count = max(
        int(np.sum(~(each.steps.is_warm_up | each.steps.is_partial))) for each in model.loops
    )
    if not (model.has_steps and loops[0].steps.is_on_the_host):
        in_a_trace = "Call the profiler's step(), or put each in a range named like `step 3`."
        how = in_a_trace if is_a_trace else "Mark them with collector.step()."
        whose = "host" if model.has_steps else "run"
        yield f"Slow steps and stragglers: the {whose} has no steps. {how}"
    elif count < SlowStepLimits.LEAST_STEPS:
        has = f"the run is too short, with {counted(count, 'step')} after its warm-up"
        yield f"Slow steps and a slowdown: {has}. Record {SlowStepLimits.LEAST_STEPS} or more."
    if sampled_clients(whole):
        yield "Operators, in what --overhead has left out. For all of them, record without it."
    is_old = not all(folder.has_checksums for folder in whole.folders)
    if not any(len(each.samples["stack"]) or each.locations.catalog.has_lines for each in loops):
        why = "the first release did not record them" if is_old else "this run has none"
        how = (
            "torch.profiler needs with_stack=True."
            if is_a_trace
            else "Record with `collector run`."
        )
        yield f"Lines of Python: {why}. {how}"
    if not any(map(machine.is_sampled, loops)):
        yield "The machine: only a service on the job's own host samples it."
    if model.uses_a_device and not model.devices:
        how = "Trace the device too." if is_a_trace else "Record them with --steps."
        yield f"The device: no kernels of these steps were collected. {how}"
    elif is_a_trace and not model.devices:
        how = "If the job uses one, trace that too: Nsight Systems needs --trace=cuda,nvtx."
        yield f"The device: this trace has no kernels. {how}"
    if not model.has_ranks and len(whole.once(collectives)["id"]):
        yield "Stragglers: this is one rank with collectives. Give any others' traces or runs too."


@rule
def after_the_last_step(model: Model) -> Results:
    for steps in model.judged[:1] if model.has_steps and model.chosen.steps is None else ():
        windows, rest_ns = steps.loop.steps.windows, steps.loop.after_steps_ns
        if rest_ns >= max(EdgeLimits.LEAST_NS, EdgeLimits.SHARE * windows.total):
            yield f"The {duration(rest_ns)} after the last step. `summary --table lines` has them."


def _why_empty(model: Model) -> str:
    if model.is_outside_the_run:
        return "no finished step lies within what was chosen. Widen --steps, --ranks or the times."
    if lost_data.counts(model.whole.clients, "spans").filtered:
        return "the run is empty, as nothing passed the capture options. Widen them."
    return "the run is empty. Record a Python job with `collector run`, or use collector.span."
