"""Explains the steps that the user has asked about: any difference beyond the others' spread."""

import collections

import numpy as np

from collector.analysis.findings.causes import recurrence
from collector.analysis.findings.causes.comparison import compare, leading_gain
from collector.analysis.findings.causes.stalls import Stall
from collector.analysis.findings.finding import SLOW_STEPS, Finding, caused
from collector.analysis.findings.registry import Results, rule
from collector.analysis.findings.thresholds import MS
from collector.analysis.findings.thresholds import SlowStepLimits as Limit
from collector.analysis.model.locations import Subject
from collector.analysis.model.loop import StepSet
from collector.analysis.model.model import Model
from collector.text.units import duration
from collector.vocabulary.activities import Activity


@rule
def chosen_steps(model: Model) -> Results:
    if model.chosen.steps is None or not model.judged or not model.has_steps:
        return
    stalls = [stall for each in model.chosen_steps if (stall := _against_the_rest(model, each))]
    if not stalls:
        yield "These steps against the rest: none is left past the warm-up. Choose fewer."
        return
    worst = max(stalls, key=_own_excess_ns)
    chosen, usual_ns = worst.slow, worst.usual_ns
    spread_ns = np.ptp(np.quantile(worst.usual.time_ns, [0.25, 0.75]))
    least_ns = max(Limit.CHOSEN_SPREADS * spread_ns, Limit.CHOSEN_SHARE * usual_ns, MS)
    if chosen.mean_ns < usual_ns + least_ns:
        return

    for slow in _by_cause(chosen.only(chosen.time_ns >= usual_ns + least_ns), worst):
        yield _finding(model, Stall(slow, worst.usual), chosen)


def _by_cause(slow: StepSet, against: Stall) -> list[StepSet]:
    """In groups by what took most of the extra time, without those that cost little."""
    usual = against.usual.mean_spent()
    members: dict[Subject, list[int]] = collections.defaultdict(list)
    for at, rows in enumerate(slow.rows[:, None]):
        members[leading_gain(slow.loop.spent(rows), usual)[0].subject].append(at)
    excess_ns = slow.time_ns - against.usual_ns
    least_ns = min(Limit.CHOSEN_CAUSE_SHARE, 1 / len(members)) * excess_ns.sum()
    return [slow.only(np.array(n)) for n in members.values() if excess_ns[n].sum() >= least_ns]


def _finding(model: Model, stall: Stall, chosen: StepSet) -> Finding:
    slow, usual_ns = stall.slow, stall.usual_ns
    excess_ns, are_several = slow.mean_ns - usual_ns, slow.size > 1
    headline = f"{recurrence.listed(slow.numbers).capitalize()} took {duration(slow.mean_ns)}"
    headline += f"{' on average' * are_several}, against {duration(usual_ns)} for a usual step"
    headline += f", on rank {slow.loop.rank}." if model.has_ranks else "."
    return caused(
        SLOW_STEPS,
        headline,
        compare(slow, stall.usual, excess_ns),
        f"The slowest took {duration(slow.time_ns.max())}." * are_several,
        cost_ns=excess_ns * slow.size,
        share=excess_ns * slow.size / chosen.time_ns.sum(),
        steps=slow.numbers,
        ranks=[slow.loop.rank] * model.has_ranks,
        figures={"slowest_step_ns": slow.time_ns.max(), "usual_step_ns": usual_ns},
    )


def _against_the_rest(model: Model, chosen: StepSet) -> Stall | None:
    loop = chosen.loop
    is_left_out = model.is_chosen(loop) | loop.steps.is_warm_up | loop.steps.is_partial
    rest = StepSet(loop, np.flatnonzero(~is_left_out))
    if not rest.size:
        return None
    # Other stalls are no part of the usual.
    return Stall(chosen, rest.only(rest.time_ns <= 2 * np.quantile(rest.time_ns, 0.4)))


def _own_excess_ns(stall: Stall) -> float:
    """Without what it waited longer for other ranks."""
    slow_ns, usual_ns = (each.series((Activity.COMMUNICATION,)).mean() for each in stall)
    return float(stall.slow.mean_ns - stall.usual_ns - (slow_ns - usual_ns))
