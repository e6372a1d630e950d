"""Hooks that pile up on parameters, so that each backward pass takes longer than the last."""

import numpy as np

from collector.analysis.findings.cause import Cause, placed
from collector.analysis.findings.thresholds import SlowdownLimits
from collector.analysis.model.locations import Hotspot, Location
from collector.analysis.model.loop import StepSet
from collector.analysis.model.operators import Work, spans_during
from collector.analysis.reading.columns import pick
from collector.text.units import duration
from collector.vocabulary.activities import Activity

# The engine runs a parameter's hooks in this span, outside the node that adds the gradient.
_RUNS_HOOKS = "autograd::engine::evaluate_function: torch::autograd::AccumulateGrad"
_IN_PLACE = r"^c10d::(broadcast|allreduce)_$"


def piled_up_hooks(
    steps: tuple[StepSet, StepSet], works: tuple[Work, Work], least_ns: float
) -> Cause | None:
    """For some slow steps and the usual ones, if the backward pass has gained `least_ns` a step.

    What hooks leave to be done, such as warnings, comes at the end of the pass and has no span.
    """
    (slow, _), (work, _) = steps, works
    if any(Activity.BACKWARD not in each.loop.phases for each in steps):
        return None
    pass_ns, usual_pass_ns = (n.loop.phases[Activity.BACKWARD][n.rows].mean() for n in steps)
    (own_ns, rest_ns), (usual_ns, usual_rest_ns) = map(_in_hooks_and_elsewhere, works)
    ratio = SlowdownLimits.HOOKS_RATIO * max(rest_ns / max(usual_rest_ns, 1), 1)
    gained_ns = pass_ns - usual_pass_ns
    if gained_ns < least_ns or own_ns < max(
        ratio * usual_ns, SlowdownLimits.HOOKS_SHARE * gained_ns
    ):
        return None
    text = f"Hooks pile up on the parameters: the backward pass takes {duration(pass_ns)} against "
    text += f"{duration(usual_pass_ns)}, and AccumulateGrad's hooks {duration(own_ns)} against "
    text += f"{duration(usual_ns)}."
    advice = "Call register_hook once and not in each step, or remove the handle that it returns."
    parameters = sum(calls.count for each, calls in work.items() if each.name == _RUNS_HOOKS)
    if location := _collective_on_parameters(slow, parameters):
        text += f" {placed('torch adds one for each collective on a parameter, as', location)}"
        advice = "Run that under torch.no_grad(). Look for a register_hook in each step too."
    return Cause(Hotspot(Activity.EXTRA_WORK, location), text, advice)


def _in_hooks_and_elsewhere(work: Work) -> tuple[float, float]:
    own_ns = sum(calls.ns for each, calls in work.items() if each.name == _RUNS_HOOKS)
    return own_ns, sum(calls.ns for calls in work.values()) - own_ns


def _collective_on_parameters(steps: StepSet, parameters: float) -> Location:
    """A line outside the backward pass that runs one in place for about each parameter."""
    loop = steps.loop
    last = steps.with_operators.when.select(slice(-1, None))
    spans = spans_during(loop, last)
    is_wanted = loop.dataset.labels.matching(_IN_PLACE)[spans["label"]]
    sites, counts = np.unique(
        pick(spans, is_wanted & last.holds(spans["start_ns"]))["site"], return_counts=True
    )
    for site in sites[counts >= parameters / 2].tolist():
        if not loop.locations.catalog.site(site).is_backward:
            return loop.locations.of_site(site)
    return Location()
