"""What Linux says of how a process gets on: its turns on the cores, its page faults and its I/O."""

import contextlib
import functools
import os
import time
from pathlib import Path

from collector.formats.linux_files import cgroup_folders, fields_of, proc, text_of

MAX_THREADS = 64  # the oldest, which include a pool of operators' threads
_TICK_NS = 10**9 // os.sysconf("SC_CLK_TCK")
_SHARED_NS = 50_000_000  # the cores' counts are read once for all that ask within this


class Meter:
    """Measures one process of this host, from each call of `read` to the next."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._folders = cgroup_folders(pid, "cpu")[0]
        self._quota_millicores = min(filter(None, map(quota_millicores, self._folders)), default=0)
        self._time_ns = 0
        self._counts: dict[str, int] = {}
        self._queued: dict[str, int] = {}  # by thread
        self._state = ""
        self.read()

    def read(self) -> dict[str, int] | None:
        """A row of the table `machine`. None if the process is gone, or /proc does not tell."""
        fields = text_of(proc(f"{self._pid}/stat")).rpartition(")")[2].split()
        try:
            cores, queued = os.sched_getaffinity(self._pid), self._queued_by_thread()
            counts = self._process_counts(fields) | _cores_counts(cores)
        except (OSError, AttributeError, IndexError, ValueError):
            return None
        now_ns, state = time.monotonic_ns(), fields[0]
        duration_ns = now_ns - self._time_ns
        row = {name: max(n - self._counts.get(name, n), 0) for name, n in counts.items()}
        row |= {"time_ns": self._time_ns, "duration_ns": duration_ns, "cores": len(cores)}
        row |= {"first_core": min(cores), "quota_millicores": self._quota_millicores}
        row["queued_ns"] = max((n - self._queued.get(t, 0) for t, n in queued.items()), default=0)
        row["throttled_ns"] = throttled_wall_ns(row)
        row["others_ns"] = max(row.pop("busy_ns") - row.pop("service_ns") - row["used_ns"], 0)
        # Each of the two readings stands for half of the time between them.
        row["stopped_ns"] = duration_ns * [self._state, state].count("T") // 2
        row["disk_ns"] = duration_ns * [self._state, state].count("D") // 2
        self._time_ns, self._counts, self._queued, self._state = now_ns, counts, queued, state
        return row if queued and state != "Z" else None

    def _process_counts(self, fields: list[str]) -> dict[str, int]:
        io = fields_of(proc(f"{self._pid}/io"))
        limits = [fields_of(folder / "cpu.stat") for folder in self._folders]
        throttled = (n.get("throttled_time", 1000 * n.get("throttled_usec", 0)) for n in limits)
        return {
            "minor_faults": int(fields[7]),
            "major_faults": int(fields[9]),
            "used_ns": (int(fields[11]) + int(fields[12])) * _TICK_NS,
            "read_bytes": io.get("read_bytes", 0),
            "written_bytes": io.get("write_bytes", 0),
            "throttled_ns": max(throttled, default=0),
            "service_ns": time.process_time_ns(),
        }

    def _queued_by_thread(self) -> dict[str, int]:
        """How long each has been ready to run, and waited for a core."""
        found, tasks = {}, proc(f"{self._pid}/task")
        for thread in os.listdir(tasks)[:MAX_THREADS]:
            with (
                contextlib.suppress(OSError, IndexError),
                open(f"{tasks}/{thread}/schedstat", "rb", 0) as file,
            ):
                found[thread] = int(file.read(100).split()[1])
        return found


def quota_millicores(cgroup: Path) -> int:
    """The CPU limit of a cgroup of either version, or 0 if it has none."""
    names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    with contextlib.suppress(ValueError, ZeroDivisionError):  # `max` stands for no limit
        quota, period = map(int, " ".join(text_of(cgroup / each) for each in names).split())
        return max(1000 * quota // period, 0)
    return 0


def throttled_wall_ns(row: dict[str, int]) -> int:
    """The kernel adds up a cgroup's throttled time over CPUs, which are throttled together.

    So the wall time lies between the mean core's and that sum. A thread's own wait tells where.
    """
    total_ns = row["throttled_ns"]
    return min(max(total_ns // row["cores"], row["queued_ns"]), total_ns, row["duration_ns"])


def _cores_counts(cores: set[int]) -> dict[str, int]:
    ticks = _ticks(time.monotonic_ns() // _SHARED_NS)
    own = [ticks[name] for core in cores if (name := f"cpu{core}") in ticks]
    busy = sum(sum(each[:3]) + sum(each[5:7]) for each in own)
    stolen = sum(each[7] for each in own) / max(len(own), 1)
    return {"busy_ns": busy * _TICK_NS, "stolen_ns": int(stolen * _TICK_NS)}


@functools.lru_cache(1)
def _ticks(_period: int) -> dict[str, list[int]]:
    """For each core: user, nice, system, idle, iowait, irq, softirq and steal."""
    lines = (line.split() for line in text_of(proc("stat")).splitlines() if line.startswith("cpu"))
    return {line[0]: list(map(int, line[1:9])) for line in lines}
