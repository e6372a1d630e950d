"""Finds a pool of processes in which one worker goes on alone, long after the others are done."""

from typing import NamedTuple

import numpy as np

from collector.analysis.findings.cause import placed
from collector.analysis.findings.causes.host_cost import SAMPLED
from collector.analysis.findings.causes.setting import finding_at
from collector.analysis.findings.finding import SETTING
from collector.analysis.findings.registry import Results, rule
from collector.analysis.findings.thresholds import PoolLimits as Limit
from collector.analysis.model import machine
from collector.analysis.model.busy_lines import OWN, THREAD, busy_lines, hottest
from collector.analysis.model.locations import Location
from collector.analysis.model.loop import Loop
from collector.analysis.model.model import Model
from collector.analysis.model.samples import as_samples, sample_rows
from collector.analysis.model.savings import LEAST_REMOVED
from collector.analysis.reading.columns import Columns, pick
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
    workers = {} if model.has_steps else {each: _workers_samples(each) for each in model.loops}
    workers = {loop: samples for loop, samples in workers.items() if len(samples["stack"])}
    tails = _measure(model.loops, workers) if len(workers) > 1 else []
    alone_ns = sum(each.when.total for each in tails)
    wall_ns = Intervals.union(*(each.steps.windows for each in model.loops)).total
    if alone_ns < max(Limit.LEAST_NS, Limit.SHARE * wall_ns):
        return
    tail = max(tails, key=lambda each: each.when.total)
    share, count = alone_ns / wall_ns, tail.others + 1
    told = hottest(busy_lines(tail.loop, tail.when), OWN, THREAD)
    location = told[0].location if told else Location()
    text = f"One long task holds a pool up: for {duration(alone_ns)} of {duration(wall_ns)}"
    text += ", one worker is busy alone."
    evidence = f"It is busy for {duration(tail.own_ns)}, and the pool's "
    evidence += f"{counted(tail.others, 'other worker')} for {duration(tail.others_ns)} in all."
    rows = machine.rows_during(model.whole, [tail.loop.client], tail.when)
    cores = machine.usable_cores(rows)
    if 0 < cores < 2:  # then workers only take turns
        return
    most = share * (1 - 1 / min(count, cores or count))
    saving = LEAST_REMOVED * (most if cores else share / 2), most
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


def _workers_samples(loop: Loop) -> Columns:
    """Of the thread that takes a pool's tasks, if its process has one."""
    catalog, rows = loop.locations.catalog, loop.dataset.once(sample_rows)
    rows = pick(rows, rows["client"] == loop.client)
    stacks = [
        stack
        for stack in np.unique(rows["stack"]).tolist()
        if any(is_a_pools_worker(each.file, each.function) for each in catalog.frames(stack))
    ]
    threads = rows["thread"][np.isin(rows["stack"], stacks)]
    return as_samples(pick(rows, np.isin(rows["thread"], threads)))


def _main_threads_samples(loop: Loop) -> Columns:
    """In a parent that only waits, the busiest thread may be any of the pool's own."""
    rows, pid = loop.dataset.once(sample_rows), loop.dataset.clients[loop.client].pid
    own = pick(rows, (rows["client"] == loop.client) & (rows["thread"] == pid))
    return as_samples(own) if len(own["stack"]) else loop.samples


def _busy(loop: Loop, samples: Columns) -> Intervals:
    """All its time but waits for other processes. Operators have no samples."""
    catalog = loop.locations.catalog
    stacks = [n for n in np.unique(samples["stack"]).tolist() if catalog.stack(n).waits_for_others]
    is_idle = np.isin(samples["stack"], stacks) & ~samples["running"]
    lengths = samples["duration_ns"][is_idle] + Limit.GAP_NS
    idle = Intervals.of(samples["time_ns"][is_idle] + Limit.GAP_NS - lengths, lengths)
    return loop.steps.windows.without(idle.select(idle.lengths > Limit.PAUSE_NS))


def _measure(loops: list[Loop], workers: dict[Loop, Columns]) -> list[_Tail]:
    busy, tails = {n: _busy(n, workers.get(n) or _main_threads_samples(n)) for n in loops}, []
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
