"""What to try for a wait for data. More workers are advised only where they can help."""

from typing import NamedTuple

import numpy as np

from collector.analysis.findings.thresholds import LoaderLimits as Limit
from collector.analysis.model.loop import Loop
from collector.analysis.model.workers import (
    demand_of_loops,
    demand_of_workers,
    ranks_beside,
    reads_an_iterable,
    workers_at,
)
from collector.analysis.reading.settings import settings
from collector.intervals import Intervals
from collector.text.units import counted, duration
from collector.vocabulary.activities import Activity

_KEEP = "do that work once and keep the result"
_SHARD = (
    " An IterableDataset must split its items by torch.utils.data.get_worker_info(), or each "
    "worker loads all of them."
)
FREE_THE_WORKERS = (
    "Give them all cores again: DataLoader(..., worker_init_fn=lambda _: "
    "os.sched_setaffinity(0, range(os.cpu_count())))."
)


class Confinement(NamedTuple):
    """Of workers that share one core, in a job that has more."""

    cores: int  # of the loop
    wanted: float  # how many the workers would fill
    speed_up: float  # of loading, if they had the loop's


def confinement(loop: Loop, when: Intervals) -> Confinement | None:
    workers, own = demand_of_workers(loop, when), demand_of_loops(loop, when)
    if workers is None or workers.cores != 1 or workers.wanted < Limit.FULL:
        return None
    # A loop that only waits has no samples of the machine, but has told its cores.
    cores = own.cores if own else _told_cores(loop)
    # A run that lacks the cores' numbers may have had a core for each worker.
    if cores < 2 or workers.used > 1 + Limit.SPARE:
        return None
    free = (own.usable - own.used) if own else cores
    return Confinement(cores, workers.wanted, max(min(workers.wanted, free), 1))


def _told_cores(loop: Loop) -> int:
    text = loop.dataset.once(settings).get("cores", "")
    return int(text) if text.isdecimal() and len(text) < 9 else 0


def advice_for_workers(loop: Loop, when: Intervals, loading_ns: int) -> tuple[str, tuple[str, ...]]:
    """With its evidence. `loading_ns` is what the workers have spent during these waits."""
    if confinement(loop, when):
        return FREE_THE_WORKERS, ("The workers all run on the same one core.",)
    if longest_ns := _wait_for_one_batch(loop, when, loading_ns):
        return (
            "Make the slow items cheaper, or leave them out. More workers cannot speed one batch "
            "up, but in_order=False or a larger prefetch_factor lets the others go on.",
            (f"A few batches take up to {duration(longest_ns)}, while the other workers idle.",),
        )
    demand = demand_of_workers(loop, when)
    count = workers_at(loop, int(when.middles[len(when.start) // 2])) if when.total else 0
    full = Limit.BUSY if demand and count >= demand.usable else Limit.FULL
    if demand and demand.wanted >= full * demand.usable:
        return _without_a_free_core("The workers", demand.usable)
    return f"Add workers, or {_KEEP}." + _SHARD * reads_an_iterable(loop), ()


def advice_without_workers(loop: Loop, when: Intervals) -> tuple[str, tuple[str, ...]]:
    """With its evidence. A rank's own threads leave their cores to workers while it waits."""
    demand = demand_of_loops(loop, when)
    is_full = demand and demand.wanted >= Limit.FULL * demand.usable
    if demand and is_full and len(ranks_beside(loop, when)) >= demand.usable:
        return _without_a_free_core("The job's own processes", demand.usable)
    return f"Give the DataLoader workers, or {_KEEP}." + _SHARD * reads_an_iterable(loop), ()


def _without_a_free_core(who: str, cores: float) -> tuple[str, tuple[str, ...]]:
    count = counted(int(cores), "core") if cores == int(cores) else f"{cores:g} cores"
    return (
        f"Make loading cheaper, {_KEEP}, or give the job more cores.",
        (f"{who} already fill the job's {count}, so further workers cannot help.",),
    )


def _wait_for_one_batch(loop: Loop, when: Intervals, loading_ns: int) -> int:
    """The longest wait, if most waiting is for rare batches that one worker loads alone. Else 0."""
    if not (loop.has_steps and when.total) or loading_ns > Limit.ALONE * when.total:
        return 0
    longest = int(when.lengths.argmax())
    if (count := workers_at(loop, int(when.middles[longest]))) < 2:
        return 0
    # Workers that are all slow hand their batches over together, once in so many steps.
    waited_ns = loop.series((Activity.DATA,))
    usual_ns = np.median(np.convolve(loop.steps.time_ns, np.ones(count), "valid"))
    is_rare = waited_ns > Limit.RARE_RATIO * usual_ns
    rare_ns = when.within(loop.steps.windows.select(is_rare)).total
    return int(when.lengths[longest]) if rare_ns > when.total / 2 else 0
