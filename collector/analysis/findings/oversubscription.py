"""Finds more of torch's threads than there are cores for them, on one rank or on several."""

import contextlib
from typing import NamedTuple

import numpy as np

from collector.analysis.findings.cause import placed
from collector.analysis.findings.causes.setting import finding_at, matters, saving_of
from collector.analysis.findings.finding import SETTING, SLOW_KERNEL, Finding
from collector.analysis.findings.registry import Results, rule
from collector.analysis.findings.thresholds import MachineLimits
from collector.analysis.findings.thresholds import ThreadLimits as Limit
from collector.analysis.model import machine
from collector.analysis.model.loop import StepSet
from collector.analysis.model.model import Model
from collector.analysis.model.roofline.replay import Change, Timeline
from collector.analysis.model.savings import Saving, partly, timelines
from collector.analysis.model.setting_lines import line_of
from collector.analysis.model.workers import Demand, demand_of_loops, ranks_beside
from collector.analysis.reading.settings import settings
from collector.text.units import counted
from collector.vocabulary.activities import Activity
from collector.vocabulary.names import THREADS


class _Crowd(NamedTuple):
    """The ranks that share one rank's cores."""

    steps: StepSet
    ranks: int
    threads: int  # of each
    demand: Demand
    taken: float  # of its time, in which a thread waits for a core or is throttled
    others: float  # how many of those cores other jobs use, if that matters

    @property
    def fitting(self) -> int:
        """How many threads each should have."""
        free = min(self.demand.usable, round(self.demand.cores - self.others))
        return max(int(free / self.ranks), 1)


@rule
def oversubscription(model: Model) -> Results:
    crowds = filter(None, (_measure(model, each) for each in model.judged))
    crowd = max(crowds, key=lambda each: each.taken, default=None)
    if crowd is None or crowd.taken < MachineLimits.SHARE:
        return
    is_many = crowd.ranks * crowd.threads >= Limit.RATIO * crowd.demand.usable
    if (
        is_many
        and crowd.threads > crowd.fitting
        and matters(model, saving := _saving(model, crowd))
    ):
        yield _finding(model, crowd, saving)


def _measure(model: Model, steps: StepSet) -> _Crowd | None:
    threads, loop = 0, steps.loop
    with contextlib.suppress(KeyError, ValueError):
        threads = int(model.whole.once(settings)[THREADS])
    if threads < 2 or (demand := demand_of_loops(loop, steps.when)) is None:
        return None
    if demand.used > Limit.RATIO * demand.cores:  # a run that lacks their numbers, on other cores
        return None
    shares = machine.shares_taken(loop, steps.when)
    taken = min(max(shares[machine.QUEUED], shares[machine.THROTTLED]), 1)
    others = machine.cores_used(loop, steps.when)[1]
    others *= others >= MachineLimits.OTHERS_CORES and demand.cores - others < demand.usable
    return _Crowd(steps, len(ranks_beside(loop, steps.when)), threads, demand, taken, others)


def _saving(model: Model, crowd: _Crowd) -> Saving:
    """No more than the time in which threads waited."""
    every = model.once(timelines)
    if every and not model.uses_a_device and every[0].calls.limits:
        low, high = saving_of(model, lambda each: _changes(each, crowd))
        return min(low, partly(crowd.taken)[0]), min(high, crowd.taken)
    # With no operators' times, the pools must be what fills the cores, and not one thread of each.
    if crowd.demand.used < max(Limit.FULL * crowd.demand.usable, Limit.RATIO * crowd.ranks):
        return 0, 0
    idle = model.on_device.get(Activity.IDLE, 0) / model.device_step_ns if model.devices else 1
    return 0, min(crowd.taken, idle)


def _changes(timeline: Timeline, crowd: _Crowd) -> list[Change]:
    """Each call that torch splits among threads gets to a usual share of its bound."""
    calls = timeline.calls
    is_split = calls.each(lambda each: each.largest.elements >= Limit.GRAIN or each.flops > 1e6)
    is_split &= calls.bound_ns > 0
    bound_ns = calls.bound_ns * min(crowd.threads, crowd.demand.cores) / crowd.fitting
    old_ns, changes = calls["time_ns"], []
    for share in Limit.OF_BOUND:
        new_ns = np.where(is_split, np.minimum(old_ns, bound_ns / share), old_ns)
        changes.append(Change(time_ns=new_ns))
    return changes


def _finding(model: Model, crowd: _Crowd, saving: Saving) -> Finding:
    loop, demand, fitting = crowd.steps.loop, crowd.demand, crowd.fitting
    who = f"{crowd.ranks} ranks on one host have" if crowd.ranks > 1 else "torch has"
    text = f"More threads than cores: {who} {crowd.threads:,} intra-op threads"
    text += " each" * (crowd.ranks > 1)
    if demand.usable < demand.cores:
        text += f", and the cgroup's CPU limit is {demand.usable:g}."
    else:
        text += f", on {counted(demand.cores, 'core')}."
    evidence = [f"A thread waited for a core, or was throttled, for {crowd.taken:.0%} of the time."]
    if others := crowd.others:
        evidence.append(f"Other processes used {others:.1f} of those cores, which adds to it.")
    advice = f"Set OMP_NUM_THREADS={fitting}, or call torch.set_num_threads({fitting})."
    if location := line_of(model.whole, THREADS, loop.client):
        text += f" {placed('That is set', location)}"
        advice = f"Make it torch.set_num_threads({fitting})."
    return finding_at(
        model,
        location,
        saving[1],
        kind=SETTING,
        cause="threads",
        text=text,
        evidence=tuple(evidence),
        advice=advice,
        saving=saving,
        figures={"threads": crowd.ranks * crowd.threads, "cores": demand.usable},
        replaces=(SLOW_KERNEL,) if others else (SLOW_KERNEL, Activity.MACHINE),
    )
