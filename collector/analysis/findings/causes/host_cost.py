"""Something that takes a large share of the host's time, as several rules find it."""

from typing import NamedTuple

from collector.analysis.findings.cause import Cause
from collector.analysis.findings.finding import Finding, caused
from collector.analysis.findings.thresholds import HostCostLimits
from collector.analysis.model.locations import Hotspot
from collector.analysis.model.loop import Spent, StepSet
from collector.analysis.model.model import Model
from collector.analysis.model.samples import SAMPLE_NS
from collector.analysis.model.savings import Saving, partly, saving_across_ranks
from collector.text.units import duration
from collector.vocabulary.activities import Activity

SAMPLED = (Activity.PYTHON, Activity.NATIVE, Activity.UNSPLIT, Activity.WAITING)
BETWEEN_STEPS = (Activity.EVALUATION, Activity.CHECKPOINT)
# How "So much of each step" goes on.
PREDICATES = {
    Activity.DATA: "is a wait for data",
    Activity.PYTHON: "goes to Python code",
    Activity.NATIVE: "goes to a call outside torch",
    Activity.UNSPLIT: "goes to one line",
    Activity.WAITING: "is a wait",
    Activity.EVALUATION: "goes to evaluation",
    Activity.CHECKPOINT: "goes to checkpoints",
    Activity.GARBAGE_COLLECTION: "goes to garbage collection",
    Activity.GIL: "is a wait for the GIL",
    Activity.TINY_OPERATORS: "goes to many tiny operators",
}
_ROUGH_SHARE = 0.1  # of a figure, from which its error is stated
_MAY_BE_HIDDEN = "The device may work meanwhile, which would hide it. Its kernels were not seen."


class HostCost(NamedTuple):
    """Its time in the mean step of all ranks. `steps` are those of the rank that has the most."""

    spot: Hotspot
    ns: float
    steps: StepSet
    is_of_one_rank: bool = False  # then `ns` is that rank's, as the job goes at its pace

    @property
    def total_ns(self) -> float:
        return self.ns * self.steps.size

    @property
    def calls_operators(self) -> bool:
        return self.spot.location.line in self.steps.loop.locations.operator_lines


def mean_spent(model: Model) -> Spent:
    """In the mean step of all ranks. Ask through `model.once`."""
    totals = Spent()
    for each in model.judged:
        totals.update(each.loop.spent(each.rows))
    return Spent({spot: ns // model.step_count for spot, ns in totals.items()})


def may_be_hidden(model: Model) -> bool:
    """Whether a device may work through what the host does, so that this costs no time."""
    if model.devices:
        return True
    # Where operators are left out, so are their waits for the device.
    recorded = model.judged[0].preferring(model.judged[0].loop.steps.has_operators)
    shares = [model.activities.get(Activity.DEVICE_WAIT, 0) / model.step_ns]
    shares.append(recorded.series((Activity.DEVICE_WAIT,)).mean() / recorded.mean_ns)
    return max(shares) > HostCostLimits.DEVICE_WAIT_SHARE


def worded(model: Model, cost: HostCost, cause: Cause, *evidence: str, when: str = "") -> Finding:
    """`when` is a sentence on its steps, if it is not in each."""
    activity, count, share = cause.spot.activity, cost.steps.size, min(cost.ns / model.step_ns, 1)
    is_each = model.has_steps and not when
    amount = f"{duration(cost.ns)} of {duration(model.step_ns)}"
    amount += " in the mean step" if when else ""
    has_samples = len(cost.steps.loop.samples["stack"]) > 0
    is_unseen = (
        activity == Activity.PYTHON
        and cost.steps.loop.dataset.clients[cost.steps.loop.client].imported
    )
    predicate = "goes to Python code or waits" if is_unseen else PREDICATES[activity]
    headline = f"{share:.0%} of {'each step' if is_each else 'the time'} {predicate}"
    headline = f"{headline}: {amount}. {when}".strip()
    if model.lacks_kernels and activity not in BETWEEN_STEPS:
        headline, evidence = f"Up to {headline}", (*evidence, _MAY_BE_HIDDEN)
    if cost.is_of_one_rank:
        waits = ", and the others wait for it" * bool(model.arrivals)
        headline += f" That is on rank {cost.steps.loop.rank}{waits}."
    elif model.has_ranks and len(model.judged) > 1:
        most = f"Of the {len(model.judged)} ranks, rank {cost.steps.loop.rank} has the most."
        evidence += (most,)
    # Each step's figure is off by about half the distance between two samples.
    error_ns = SAMPLE_NS / count**0.5
    if is_each and has_samples and activity in SAMPLED and error_ns >= _ROUGH_SHARE * cost.ns:
        evidence += (f"That is from samples, so it may be off by {error_ns / 1e6:.1f} ms or so.",)
    figures = {"time_ns": cost.ns, "step_ns": model.step_ns}
    fields = {"cost_ns": cost.total_ns, "share": share, "figures": figures}
    fields["ranks"] = [cost.steps.loop.rank] * cost.is_of_one_rank
    return caused(
        activity, headline, cause, *evidence, saving=_saving(model, cost, share), **fields
    )


def _saving(model: Model, cost: HostCost, share: float) -> Saving:
    """Nothing is saved in a step in which another rank is as late without that cost."""
    by_step = {each.loop: each.series(cost.spot.subject) for each in model.judged}
    mean_ns = sum(int(each.sum()) for each in by_step.values()) / model.step_count
    if model.arrivals and mean_ns and not cost.is_of_one_rank:
        share = cost.ns / mean_ns * saving_across_ranks(model, by_step)
    low, high = partly(share)
    return low * (not model.lacks_kernels or cost.spot.activity in BETWEEN_STEPS), high
