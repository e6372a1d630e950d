"""What the machine did to a process in some of its time, from the table `machine`."""

import attrs
import numpy as np
import pyarrow as pa

from collector.analysis.model.loop import Loop
from collector.analysis.reading.columns import Columns, numbers, pick
from collector.analysis.reading.dataset import Dataset
from collector.intervals import Intervals
from collector.store.arrow_schemas import SCHEMAS

# The ways in which time is taken from a process. What is throttled also waits for a core.
TAKEN = THROTTLED, STOPPED, QUEUED, STOLEN = "throttled_ns", "stopped_ns", "queued_ns", "stolen_ns"


def _rows(dataset: Dataset) -> Columns:
    """A column that an earlier release did not record is all 0."""
    table = pa.concat_tables(
        [dataset.table("machine"), SCHEMAS["machine"].empty_table()], promote_options="permissive"
    )
    return {name: numbers(table[name], 0) for name in table.column_names}


def rows_during(dataset: Dataset, clients: list[int], when: Intervals) -> Columns:
    rows = dataset.once(_rows)
    touches = when.touches(rows["time_ns"], rows["time_ns"] + rows["duration_ns"])
    return pick(rows, touches & np.isin(rows["process"], clients))


def is_sampled(loop: Loop) -> bool:
    return loop.client in loop.dataset.once(_rows)["process"]


def shares_taken(loop: Loop, when: Intervals) -> dict[str, float]:
    """For each of TAKEN. A process that sleeps has no rows, and loses nothing."""
    rows = rows_during(loop.dataset, [loop.client], when)
    whole = max(int(rows["duration_ns"].sum()), when.total, 1)
    return {name: int(rows[name].sum()) / whole for name in TAKEN}


def on_its_host(loop: Loop) -> list[int]:
    """The job's processes there, its own included."""
    clients = loop.dataset.clients
    return [at for at, each in enumerate(clients) if each.host == clients[loop.client].host]


def usable_cores(rows: Columns) -> float:
    """The cores of these rows' processes, or their cgroup's quota if that is less."""
    cores, quota = (int(rows[each].max(initial=0)) for each in ("cores", "quota_millicores"))
    return min(cores, quota / 1000 or cores)


def cores_used(loop: Loop, when: Intervals) -> tuple[float, float, int]:
    """How many cores the job used on this host, how many others did, and how many it has."""
    own = rows_during(loop.dataset, [loop.client], when)
    whole = max(int(own["duration_ns"].sum()), 1)
    same_time = Intervals.of(own["time_ns"], own["duration_ns"])
    jobs_ns = int(rows_during(loop.dataset, on_its_host(loop), same_time)["used_ns"].sum())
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
        """Which of TAKEN it was: the first that took about as much as any."""
        return next(each for each in TAKEN if self.extra[each] >= 0.8 * self.taken_ns)


def pressure(loop: Loop, when: Intervals, usual_loop: Loop, usual: Intervals) -> Pressure:
    own = rows_during(loop.dataset, [loop.client], when)
    base = rows_during(usual_loop.dataset, [usual_loop.client], usual)
    extra = {}
    for name in (*TAKEN, "disk_ns", "major_faults", "minor_faults", "read_bytes", "written_bytes"):
        rates = base[name] / np.maximum(base["duration_ns"], 1)
        expected = (np.median(rates) if len(rates) else 0) * own["duration_ns"].sum()
        extra[name] = max(float(own[name].sum() - expected), 0)
    return Pressure(extra)
