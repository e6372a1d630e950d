"""Finds the steps that took far longer than the usual one, and why. Those of one cause are one."""

import collections

import numpy as np

from collector.analysis.findings.cause import Cause
from collector.analysis.findings.causes import recurrence
from collector.analysis.findings.causes.comparison import compare
from collector.analysis.findings.causes.describe import starts_a_loader
from collector.analysis.findings.causes.host_cost import BETWEEN_STEPS, SAMPLED
from collector.analysis.findings.causes.stalls import Stall, by_cause, slow_among, training_ns
from collector.analysis.findings.finding import SLOW_STEPS, Finding, caused
from collector.analysis.findings.registry import Results, rule
from collector.analysis.findings.thresholds import MOST
from collector.analysis.findings.thresholds import SlowStepLimits as Limit
from collector.analysis.model.locations import Subject
from collector.analysis.model.loop import Loop, StepSet
from collector.analysis.model.model import Model
from collector.intervals import Mask, Times
from collector.text.units import counted, duration
from collector.vocabulary.activities import Activity
from collector.vocabulary.frameworks import Call

MAX_RANKS_READ, MAX_FINDINGS = 4, 4
_IN_COLLECTIVES = (Activity.COMMUNICATION,)


@rule
def slow_steps(model: Model) -> Results:
    if model.chosen.steps is not None:
        return
    stalls = _measure(model)
    waits = stalls.pop(_IN_COLLECTIVES, [])
    stalls[_IN_COLLECTIVES] = _unexplained(
        model, waits, [n for own in stalls.values() for n in own]
    )
    notable = [own for subject, own in stalls.items() if own and _is_notable(model, subject, own)]
    for own in sorted(notable, key=_cost_ns, reverse=True)[:MAX_FINDINGS]:
        worst = _worst(own)
        cause = compare(worst.slow, worst.usual, float(worst.excess_ns.mean()), *BETWEEN_STEPS)
        if _stands(model, worst, cause):
            yield _finding(model, own, cause, waits)


def _measure(model: Model) -> dict[Subject, list[Stall]]:
    """Each loop's slow steps, by their cause. Those that a flight recorder has kept count too."""
    long_enough = (each for each in model.past_warm_up if each.size >= Limit.LEAST_STEPS)
    by_loop = sorted(filter(None, map(slow_among, long_enough)), key=lambda n: -n.excess_ns.sum())
    stalls: dict[Subject, list[Stall]] = collections.defaultdict(list)
    for number, stall in enumerate(by_loop):
        for subject, part in by_cause(stall, reads_operators=number < MAX_RANKS_READ).items():
            stalls[subject].append(part)
    return stalls


def _near(numbers: Times) -> Times:
    """A stall in one rank's step may show in another's step before or after."""
    return np.add.outer(numbers, [-1, 0, 1])


def _unexplained(model: Model, waits: list[Stall], others: list[Stall]) -> list[Stall]:
    """A rank that waits for another's stall, evaluation, checkpoint or tracer has no stall."""
    near = _near(np.array([step for each in others for step in each.slow.numbers.tolist()], int))
    held = list(map(_held_up_ns, model.loops)) if waits else []
    left = (n.only(~np.isin(n.slow.numbers, near) & ~_waits_for(held, n)) for n in waits)
    return [each for each in left if each.slow.size]


def _held_up_ns(loop: Loop) -> dict[int, int]:
    """By step, the time of its evaluation, checkpoints and tracer."""
    table = loop.steps
    held_ns = table.time_ns - training_ns(StepSet(loop, np.arange(len(table))))
    held_ns += (table.stalled_ns + table.slowed_ns) * (not table.is_undisturbed.all())
    return dict(zip(table.numbers[held_ns > 0].tolist(), held_ns[held_ns > 0], strict=True))


def _waits_for(held: list[dict[int, int]], stall: Stall) -> Mask:
    is_explained, excess_ns = np.zeros(stall.slow.size, bool), stall.excess_ns
    for by_step in filter(None, held):
        for at, near in enumerate(_near(stall.slow.numbers).tolist()):
            is_explained[at] |= sum(by_step.get(each, 0) for each in near) >= MOST * excess_ns[at]
    return is_explained


def _worst(stalls: list[Stall]) -> Stall:
    return max(stalls, key=lambda each: each.excess_ns.sum())


def _cost_ns(stalls: list[Stall]) -> float:
    """Ranks that stall in the same step stall together."""
    worst: collections.Counter[int] = collections.Counter()
    for each in stalls:
        by_step = zip(each.slow.numbers.tolist(), each.excess_ns.tolist(), strict=True)
        worst |= collections.Counter(dict(by_step))
    return worst.total()


def _searched_ns(stall: Stall) -> int:
    """A flight recorder keeps the slow steps of a whole run, and only the latest of the others."""
    table = stall.slow.loop.steps
    if table.is_usual.all():
        return int(stall.slow.time_ns.sum() + stall.usual.time_ns.sum())
    return int(np.ptp(table.windows.extent))


def _is_notable(model: Model, subject: Subject, stalls: list[Stall]) -> bool:
    (slow, usual), activity = _worst(stalls), subject[0]
    longest_ns = Stall(slow, usual).excess_ns.max()
    if activity == Activity.COMPILATION or (
        activity == Activity.DATA and slow.size > usual.size / 3
    ):
        return False  # other rules judge those, by what they cost in all
    if longest_ns >= Limit.LONG_NS:
        return True
    is_cheap = _cost_ns(stalls) < Limit.SHARE * _searched_ns(Stall(slow, usual))
    if is_cheap or activity in (Activity.GARBAGE_COLLECTION, Activity.COMMUNICATION):
        return False
    if activity in (Activity.SHAPES, Activity.EXTRA_WORK):
        return bool(longest_ns >= 3 * Limit.EXCESS_NS)
    if activity == Activity.DATA and starts_a_loader(slow.loop, slow.when).total:
        return False  # every epoch begins so
    is_regular = recurrence.period(slow.numbers, slow.when.start) is not None
    is_no_noise = is_regular or (activity != Activity.DATA and not model.is_loaded)
    has_a_cause = activity not in (Activity.UNKNOWN, Activity.MACHINE)
    recurs = slow.size >= Limit.LEAST_RECURRENCES and is_no_noise and has_a_cause
    return bool(longest_ns >= Limit.ALONE_NS or recurs)


def _stands(model: Model, stall: Stall, cause: Cause) -> bool:
    """Once the cause is known. Some are part of any healthy job, and some may be noise."""
    activity, longest_ns = cause.spot.activity, stall.excess_ns.max()
    ratio = 1 + longest_ns / stall.usual.mean_ns
    if activity == Activity.SHAPES:  # if many are larger, that is what the data is like
        return bool(ratio >= Limit.SHAPES_RATIO and stall.slow.size <= stall.usual.size / 3)
    if activity == Activity.EXTRA_WORK:
        return bool(ratio >= Limit.EXTRA_WORK_RATIO) and not _has_more_updates(stall)
    if activity == Activity.UNKNOWN:  # on a device, a launch may only have waited for its turn
        is_large = ratio >= Limit.UNKNOWN_RATIO and longest_ns >= Limit.UNKNOWN_NS
        return bool(is_large and not model.is_loaded and not model.uses_a_device)
    if activity == Activity.MACHINE:
        return bool(ratio >= Limit.MACHINE_RATIO and longest_ns >= Limit.MACHINE_NS)
    return activity != Activity.DEVICE_WAIT


def _has_more_updates(stall: Stall) -> bool:
    """An optimizer that steps now and then is part of the training."""
    loop = stall.slow.loop
    updates = loop.dataset.all_spans(["step"], loop.dataset.labels.means(Call.UPDATE))
    numbers = updates["step"][updates["client"] == loop.client]
    slow, usual = (np.isin(numbers, each.numbers).sum() / each.size for each in stall)
    return bool(slow > usual + 0.5)


def _finding(model: Model, stalls: list[Stall], cause: Cause, waits: list[Stall]) -> Finding:
    worst, cost_ns = _worst(stalls), _cost_ns(stalls)
    slow, ranks = worst.slow, sorted({each.slow.loop.rank for each in stalls})
    is_some = model.has_ranks and len(ranks) < len(model.loops)
    waiting = {
        n.slow.loop.rank for n in waits if np.isin(n.slow.numbers, _near(slow.numbers)).any()
    }
    start = f"Rank {slow.loop.rank} stalls" if is_some else "The job stalls"
    if delayed := waiting - {*ranks}:
        start = f"Rank {slow.loop.rank} delays {counted(len(delayed), 'other rank')}"
    comes_first = _comes_first(worst, cause.spot.activity)
    when = recurrence.told_of(slow, comes_first=comes_first)
    headline = f"{start} for {duration(worst.excess_ns.mean())}"
    headline += (
        f"{' on average' * bool(worst.excess_ns.max() > 2 * worst.excess_ns.min())} {when}; "
    )
    headline += f"a usual step takes {duration(worst.usual_ns)}."
    slowest_ns = slow.time_ns.max()
    evidence = (
        f"The slowest, step {slow.numbers[slow.time_ns.argmax()]}, took {duration(slowest_ns)}"
    )
    evidence += f", and all cost {duration(cost_ns)}." if slow.size > 1 else "."
    evidence += " What follows an update counts for the next step." * comes_first
    return caused(
        SLOW_STEPS,
        headline,
        cause,
        evidence,
        cost_ns=cost_ns,
        share=None if slow.loop.steps.is_usual.all() else cost_ns / _searched_ns(worst),
        steps=slow.numbers,
        ranks=ranks * is_some,
        figures={"slowest_step_ns": slowest_ns, "usual_step_ns": worst.usual_ns},
    )


def _comes_first(stall: Stall, activity: Activity) -> bool:
    """Whether it lies between two steps' work, where people think of it as after the first."""
    loop = stall.slow.loop
    if activity not in SAMPLED or not len(loop.samples["stack"]):
        return False
    marks = loop.dataset.table("marks").to_pydict()
    rows = zip(marks["process"], marks["name"], marks["step"], marks["time_ns"], strict=True)
    forward = {step: at for *key, step, at in rows if key == [loop.client, "forward_start"]}
    starts = zip(stall.slow.numbers.tolist(), stall.slow.when.start.tolist(), strict=True)
    before_ns = np.array([forward.get(step, start) - start for step, start in starts])
    before_ns -= stall.slow.time_ns - training_ns(stall.slow)
    return bool(np.median(before_ns / stall.excess_ns) > 0.8)
