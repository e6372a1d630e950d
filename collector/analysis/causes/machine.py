"""What the machine did to a process in some of its time, from the table `machine`."""

import attrs
import numpy as np

from collector.analysis.causes import cause
from collector.analysis.causes.cause import Cause, Doing
from collector.analysis.causes.loop import Loop
from collector.analysis.causes.stretches import Stretches
from collector.analysis.data.columns import Columns, numbers, pick
from collector.analysis.data.dataset import Dataset
from collector.text.units import duration, size

# The ways in which time is taken from a process, each with what to say and what to try.
TAKEN = {
    "throttled_ns": ("its cgroup throttled it", "Raise its CPU limit, or use fewer threads."),
    "stopped_ns": ("a signal or a debugger stopped it", "Find what stops it."),
    "queued_ns": ("it waited for a core", "Give the job cores of its own."),
    "stolen_ns": ("the hypervisor took its cores", "Use a machine with dedicated cores."),
}
_FAULT_NS = 500  # about what a minor page fault costs


def _rows(dataset: Dataset) -> Columns:
    table = dataset.table("machine")
    return {name: numbers(table[name], 0) for name in table.column_names}


def rows_during(dataset: Dataset, clients: list[int], when: Stretches) -> Columns:
    rows = dataset.once(_rows)
    touches = when.touches(rows["time_ns"], rows["time_ns"] + rows["duration_ns"])
    return pick(rows, touches & np.isin(rows["process"], clients))


def is_sampled(loop: Loop) -> bool:
    return loop.client in loop.dataset.once(_rows)["process"]


def shares_taken(loop: Loop, when: Stretches) -> dict[str, float]:
    """For each of TAKEN. A process that sleeps has no rows, and loses nothing."""
    rows = rows_during(loop.dataset, [loop.client], when)
    whole = max(int(rows["duration_ns"].sum()), when.total, 1)
    return {name: int(rows[name].sum()) / whole for name in TAKEN}


def cores_used(loop: Loop, when: Stretches) -> tuple[float, float, int]:
    """How many cores the job used on this host, how many others did, and how many it has."""
    clients = loop.dataset.clients
    beside = [at for at, each in enumerate(clients) if each.host == clients[loop.client].host]
    own = rows_during(loop.dataset, [loop.client], when)
    whole = max(int(own["duration_ns"].sum()), 1)
    same_time = Stretches.of(own["time_ns"], own["duration_ns"])
    jobs_ns = int(rows_during(loop.dataset, beside, same_time)["used_ns"].sum())
    all_ns = int(own["used_ns"].sum() + own["others_ns"].sum())
    return jobs_ns / whole, max(all_ns - jobs_ns, 0) / whole, int(own["cores"].max(initial=0))


@attrs.frozen
class Pressure:
    """How much more of each column some time has than it would at the usual rate."""

    extra: dict[str, float]

    @property
    def taken_ns(self) -> float:
        return max(self.extra[name] for name in TAKEN)

    @property
    def way(self) -> str:
        """Which of TAKEN it was. What is throttled also waits for a core, so the first counts."""
        return next(each for each in TAKEN if self.extra[each] >= 0.8 * self.taken_ns)

    def as_cause(self, laps: int) -> Cause:
        what, advice = TAKEN[self.way]
        text = f"That was the machine: {what} for {duration(self.extra[self.way] / laps)} of it."
        return Cause(Doing(cause.MACHINE), text, advice)

    def signs(self, excess_ns: float) -> tuple[str, ...]:
        """Of paging and of I/O, where they could account for much of that time."""
        extra, found = self.extra, []
        if extra["disk_ns"] >= excess_ns / 4:
            moved = f"read {size(extra['read_bytes'])} and wrote {size(extra['written_bytes'])}"
            faults = f"{extra['major_faults']:,.0f} major page faults"
            found.append(f"It waited for the disk: it {moved} more than usual, with {faults}.")
        if extra["minor_faults"] * _FAULT_NS >= excess_ns / 4:
            found.append(f"It had {extra['minor_faults']:,.0f} more page faults than usual.")
        return tuple(found)


def pressure(loop: Loop, when: Stretches, usual_loop: Loop, usual: Stretches) -> Pressure:
    own = rows_during(loop.dataset, [loop.client], when)
    base = rows_during(usual_loop.dataset, [usual_loop.client], usual)
    extra = {}
    for name in (*TAKEN, "disk_ns", "major_faults", "minor_faults", "read_bytes", "written_bytes"):
        rates = base[name] / np.maximum(base["duration_ns"], 1)
        expected = (np.median(rates) if len(rates) else 0) * own["duration_ns"].sum()
        extra[name] = max(float(own[name].sum() - expected), 0)
    return Pressure(extra)
