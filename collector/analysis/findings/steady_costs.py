"""Finds what takes a large share of the host's time: a wait for data, a line, saving and so on.

Where a device's kernels were seen, the host's time costs only as far as the device waits for it.
That is `idle_device.py`'s matter. Where they were not, the device may have worked meanwhile, so
the host's time is the most that it can cost.
"""

from collections.abc import Iterator

import attrs
import numpy as np

from collector.analysis.findings.cause import placed
from collector.analysis.findings.causes import host_cost, recurrence
from collector.analysis.findings.causes.describe import describe
from collector.analysis.findings.causes.host_cost import (
    BETWEEN_STEPS,
    SAMPLED,
    HostCost,
    mean_spent,
)
from collector.analysis.findings.finding import Finding
from collector.analysis.findings.gil import gil_wait
from collector.analysis.findings.idle_device import notable_idle_parts
from collector.analysis.findings.registry import Results, rule
from collector.analysis.findings.small_work import first_loops_work, notable_small_work
from collector.analysis.findings.thresholds import LEAST_COST_NS
from collector.analysis.findings.thresholds import HostCostLimits as Limit
from collector.analysis.model.busy_lines import time_at_lines, waiting_stacks
from collector.analysis.model.locations import Hotspot
from collector.analysis.model.loop import by_subject
from collector.analysis.model.model import Model
from collector.analysis.model.samples import SAMPLE_NS
from collector.analysis.model.stacks import Line
from collector.analysis.model.unseen_device import hidden_ns
from collector.text.units import duration
from collector.vocabulary.activities import OVERHEADS, Activity
from collector.vocabulary.frameworks import WAITS_FOR_A_CLIENT

MAX_MEASURED = 10


@rule
def steady_costs(model: Model) -> Results:
    notable = [each for each in _measure(model) if _matters(model, each)]
    named: set[Line | None] = set()
    for cost in notable:
        lines = _lines_of(model, cost)
        if not lines or not lines <= named:  # a line that both runs and waits is one finding
            named |= lines
            yield _finding(model, cost, lines)
    for activity in (Activity.PYTHON, Activity.WAITING):
        is_told = any(each.spot.activity == activity for each in notable)
        if not is_told and (costs := _spread_out(model, activity)):
            yield _spread_finding(model, costs)


def _measure(model: Model) -> Iterator[HostCost]:
    for spot, ns in by_subject(model.once(mean_spent)).most_common(MAX_MEASURED):
        if spot.activity in host_cost.PREDICATES:
            means = [each.series(spot.subject).mean() for each in model.judged]
            steps = model.judged[int(np.argmax(means))]
            # Often one rank evaluates or saves for all, and the others wait for it. So they do for
            # a pipeline's stage, of which no collective makes a straggler.
            may_be_for_all = spot.activity in BETWEEN_STEPS or model.is_a_pipeline
            is_for_all = may_be_for_all and max(means) >= Limit.UNEVEN_RATIO * ns
            yield HostCost(spot, max(means) if is_for_all else ns, steps, bool(is_for_all))


def _matters(model: Model, cost: HostCost) -> bool:
    activity = cost.spot.activity
    if not _is_large(model, cost):
        return False
    if wait := model.once(gil_wait):
        return not (cost.calls_operators or (activity == Activity.DATA and wait.slows_loading))
    if activity in BETWEEN_STEPS or not host_cost.may_be_hidden(model):
        return True
    may_wait_for_the_device = activity in SAMPLED and cost.calls_operators
    if not model.lacks_kernels or may_wait_for_the_device or activity in notable_idle_parts(model):
        return False
    return _is_large(model, cost._replace(ns=cost.ns - hidden_ns(cost.steps, cost.spot.subject)))


def _is_large(model: Model, cost: HostCost) -> bool:
    steps, activity, share = cost.steps, cost.spot.activity, _least_share(model, cost.spot.activity)
    if cost.ns < max(share * model.step_ns, Limit.LEAST_A_STEP_NS) or cost.total_ns < LEAST_COST_NS:
        return False
    if activity == Activity.GARBAGE_COLLECTION:  # any job has a long pause or two
        pauses = steps.when.within(steps.loop.overheads[activity])
        long_pauses = np.count_nonzero(pauses.lengths > Limit.LONG_PAUSE_NS)
        return bool(cost.total_ns >= Limit.LONG_NS or long_pauses >= Limit.LONG_PAUSES)
    if activity == Activity.WAITING:
        # Where operators are left out, the wait may be inside one, for its other threads.
        recorded = steps.with_operators
        if cost.calls_operators and recorded.size < steps.size:
            waited_ns = recorded.series(cost.spot.subject).sum()
            if waited_ns <= share / 2 * recorded.time_ns.sum():
                return False
        return not _has_nothing_to_do(cost)
    if activity in (Activity.PYTHON, Activity.NATIVE) and cost.calls_operators:
        work, subject = model.once(first_loops_work), cost.spot.subject
        calls = sum(n for at, n in work.calls.items() if Hotspot(activity, at).subject == subject)
        return cost.ns - Limit.CALL_NS * calls / work.seen_share >= share * model.step_ns
    return True


def _least_share(model: Model, activity: Activity) -> float:
    if not model.has_steps:
        return Limit.SHARE_WITHOUT_STEPS
    # A line that gives up its core has all of the wait to get one back.
    if model.is_loaded and activity in (Activity.PYTHON, Activity.NATIVE):
        return max(Limit.SHARE_ON_A_LOADED_MACHINE, model.load)
    return Limit.GARBAGE_SHARE if activity == Activity.GARBAGE_COLLECTION else Limit.SHARE


def _has_nothing_to_do(cost: HostCost) -> bool:
    """A server that waits for a request, or a process without steps that waits for its workers."""
    stacks = waiting_stacks(cost.steps.loop, cost.steps.when, cost.spot.location)
    if not cost.steps.loop.has_steps:
        return any(each.waits_for_others for each in stacks)
    return any(each.innermost and each.innermost.function in WAITS_FOR_A_CLIENT for each in stacks)


def _spread_out(model: Model, activity: Activity) -> list[HostCost]:
    """Many locations that run no operator, if they matter together."""
    if not model.judged or not model.has_steps or host_cost.may_be_hidden(model):
        return []
    spent = by_subject(model.once(mean_spent)).most_common()
    costs = [HostCost(spot, ns, model.judged[0]) for spot, ns in spent if spot.activity == activity]
    costs = [each for each in costs if not each.calls_operators]
    is_large = sum(each.ns for each in costs) >= Limit.SPREAD_SHARE * model.step_ns
    if not is_large or len(costs) < 2 or sum(each.total_ns for each in costs) < Limit.LONG_NS:
        return []
    is_idle = activity == Activity.WAITING and _has_nothing_to_do(costs[0])
    return [] if is_idle or model.once(gil_wait) or any(notable_small_work(model)) else costs


def _lines_of(model: Model, cost: HostCost) -> set[Line | None]:
    """The lines whose whole time it is. There are none where they also call operators."""
    if cost.spot.activity not in SAMPLED:
        return set()
    least_ns, subject = Limit.LINE_SHARE * cost.ns, cost.spot.subject
    spent = model.once(mean_spent).items()
    lines = {n.location.line for n, ns in spent if n.subject == subject and ns >= least_ns}
    return set() if lines & cost.steps.loop.locations.operator_lines else lines


def _finding(model: Model, cost: HostCost, lines: set[Line | None]) -> Finding:
    evidence = []
    whose = [cost.steps] if cost.is_of_one_rank else model.judged
    totals = [time_at_lines(each, lines) for each in whose] if lines else [(0, 0)]
    own_ns, elsewhere_ns = np.sum(totals, axis=0) / sum(each.size for each in whose)
    cost = cost._replace(ns=own_ns or cost.ns)
    if elsewhere_ns >= Limit.LINE_SHARE * cost.ns:
        more = duration(elsewhere_ns)
        evidence.append(f"It takes {more} more in evaluation, loading or saving.")
    if len(lines) > 1:
        numbers = ", ".join(map(str, sorted(each.number for each in lines if each)))
        evidence.append(f"That is the time of its lines {numbers} together.")
    if worst_ns := _of_the_slowest_rank(model, cost):
        evidence.append(f"Ranks take turns, and a step pays for the slowest: {duration(worst_ns)}.")
    cause = describe(cost.steps.loop, cost.spot, cost.steps.when)
    finding = host_cost.worded(model, cost, cause, *evidence, when=_when(cost))
    return attrs.evolve(finding, cost_ns=max(finding.cost_ns, worst_ns * cost.steps.size))


def _spread_finding(model: Model, costs: list[HostCost]) -> Finding:
    first, *others = costs
    cause = attrs.evolve(
        describe(first.steps.loop, first.spot, first.steps.when),
        text=placed(
            f"That is spread over {len(costs)} places. The hottest is", first.spot.location
        ),
        evidence=tuple(placed(f"Then {duration(n.ns)}", n.spot.location) for n in others[:3]),
    )
    return host_cost.worded(model, first._replace(ns=sum(each.ns for each in costs)), cause)


def _of_the_slowest_rank(model: Model, cost: HostCost) -> float:
    """Its time in the mean step, if ranks meet in each step and are slow by turns. Else 0."""
    if not all(np.array_equal(each.numbers, cost.steps.numbers) for each in model.judged):
        return 0
    worst_ns = np.max([each.series(cost.spot.subject) for each in model.judged], axis=0).mean()
    is_beyond_noise = worst_ns >= max(1.5 * cost.ns, cost.ns + 2 * SAMPLE_NS)
    return float(worst_ns) if is_beyond_noise and model.arrivals else 0


def _when(cost: HostCost) -> str:
    """A sentence on the steps that have it, or nothing if all do."""
    steps, activity, series = cost.steps, cost.spot.activity, cost.steps.series(cost.spot.subject)
    is_even = np.median(series) >= series.mean() / 2 or activity not in OVERHEADS
    is_in_most = np.count_nonzero(series) >= len(series) / 2
    if not steps.loop.has_steps or (is_even and (is_in_most or _may_be_in_each(cost))):
        return ""
    usual_ns = np.median(series[series > 0]) if activity in BETWEEN_STEPS else series.max()
    has_it = series > usual_ns / 4
    when = recurrence.told_of(steps.only(has_it), comes_first=activity in BETWEEN_STEPS)
    return f"It takes {duration(series[has_it].mean())}, {when}."


def _may_be_in_each(cost: HostCost) -> bool:
    """Whether every step may have a cost that few show: those then have one sample of it."""
    series, lengths = cost.steps.series(cost.spot.subject), cost.steps.loop.samples["duration_ns"]
    sample_ns = np.quantile(lengths, 0.9) if len(lengths) else SAMPLE_NS
    return bool(series.mean() < SAMPLE_NS and np.median(series[series > 0]) <= 1.5 * sample_ns)
