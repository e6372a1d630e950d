"""Finds a pool of processes in which one worker goes on alone, long after the others are done."""

from typing import NamedTuple

import numpy as np

from collector.analysis.findings.cause import placed
from collector.analysis.findings.causes.host_cost import SAMPLED
from collector.analysis.findings.causes.setting import finding_at, narrowed
from collector.analysis.findings.finding import SETTING
from collector.analysis.findings.registry import Results, rule
from collector.analysis.findings.thresholds import PoolLimits as Limit
from collector.analysis.model.busy_lines import OWN, busy_lines, hottest
from collector.analysis.model.locations import Location
from collector.analysis.model.loop import Loop
from collector.analysis.model.model import Model
from collector.analysis.model.savings import LEAST_REMOVED
from collector.intervals import Intervals
from collector.text.units import counted, duration
from collector.vocabulary.python_files import is_a_pools_worker


class _Tail(NamedTuple):
    """The long stretches in which one worker is busy, and nothing else is."""

    loop: Loop
    when: Intervals
    own_ns: int  # all of its busy time
    others: int  # the workers that were there with it
    others_ns: int  # their busy time


@rule
def pool_straggler(model: Model) -> Results:
    if model.has_steps or not any(map(_is_a_worker, model.loops)):
        return
    tails = _measure(model.loops)
    alone_ns = sum(each.when.total for each in tails)
    wall_ns = Intervals.union(*(each.steps.windows for each in model.loops)).total
    if alone_ns < max(Limit.LEAST_NS, Limit.SHARE * wall_ns):
        return
    tail = max(tails, key=lambda each: each.when.total)
    share, count = alone_ns / wall_ns, tail.others + 1
    told = hottest(busy_lines(tail.loop, tail.when), OWN)
    location = told[0].location if told else Location()
    text = f"One long task holds a pool up: for {duration(alone_ns)} of {duration(wall_ns)}"
    text += ", one worker is busy alone."
    evidence = f"It is busy for {duration(tail.own_ns)}, and the pool's "
    evidence += f"{counted(tail.others, 'other worker')} for {duration(tail.others_ns)} in all."
    # There may be fewer cores than workers, so only two are sure to share it.
    saving = narrowed((LEAST_REMOVED * share / 2, share * (1 - 1 / count)))
    yield finding_at(
        model,
        location,
        share,
        kind=SETTING,
        cause="long task",
        text=text + f" {placed('It is', location)}" * bool(location),
        evidence=(evidence, "Meanwhile the parent only waits for it."),
        advice="Split that task into several, and start the largest first, with chunksize=1. "
        "A larger pool cannot help.",
        saving=saving,
        figures={"alone_ns": alone_ns, "workers": count},
        replaces=SAMPLED,
    )


def _is_a_worker(loop: Loop) -> bool:
    catalog = loop.locations.catalog
    stacks = np.unique(loop.samples["stack"]).tolist()
    return any(is_a_pools_worker(n.file, n.function) for at in stacks for n in catalog.frames(at))


def _busy(loop: Loop) -> Intervals:
    """All its time but waits for other processes. Operators have no samples."""
    samples, catalog = loop.samples, loop.locations.catalog
    stacks = [n for n in np.unique(samples["stack"]).tolist() if catalog.stack(n).waits_for_others]
    is_idle = np.isin(samples["stack"], stacks) & ~samples["running"]
    lengths = samples["duration_ns"][is_idle] + Limit.GAP_NS
    idle = Intervals.of(samples["time_ns"][is_idle] + Limit.GAP_NS - lengths, lengths)
    return loop.steps.windows.without(idle.select(idle.lengths > Limit.PAUSE_NS))


def _measure(loops: list[Loop]) -> list[_Tail]:
    busy = {each: _busy(each) for each in loops}
    workers, tails = list(filter(_is_a_worker, loops)), []
    for loop in sorted(workers, key=lambda each: -busy[each].total)[: Limit.MOST_WORKERS]:
        others = Intervals.union(*(when for each, when in busy.items() if each is not loop))
        alone = Intervals.union(busy[loop].without(others.select(others.lengths > Limit.PAUSE_NS)))
        beside = [
            each
            for each in workers
            if each is not loop and each.steps.windows.within(loop.steps.windows).total
        ]
        if beside:
            long = alone.select(alone.lengths >= Limit.STRETCH_NS)
            others_ns = sum(busy[each].total for each in beside)
            tails.append(_Tail(loop, long, busy[loop].total, len(beside), others_ns))
    return tails
