"""What Linux says of memory, in `/proc` and in a cgroup's files of either version.

A file that is absent or cannot be read is no error: what it would have told is then not known.
"""

import contextlib
import re
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from collector.vocabulary.allocations import ADDRESS_SPACE, CGROUP, MACHINE

PROC = Path("/proc")
_NO_LIMIT = 2**62  # version 1 writes a larger number for none
_FIELD = re.compile(r"^(\w+):?\s+([0-9]+)( kB)?$", re.MULTILINE)


class Use(NamedTuple):
    """A process's memory, in bytes."""

    resident: int
    anonymous: int
    shared: int
    virtual: int


class Room(NamedTuple):
    """One limit on a process's memory, and how much more fits under it."""

    limit: str
    limit_bytes: int
    room_bytes: int


class Cgroup(NamedTuple):
    """A process's cgroup for memory. `folders` are its own, and then those around it."""

    folders: tuple[Path, ...]
    is_version_2: bool

    def rooms(self) -> Iterator[Room]:
        names = ("max", "current") if self.is_version_2 else ("limit_in_bytes", "usage_in_bytes")
        prefix = "" if self.is_version_2 else "total_"
        for folder in self.folders:
            limit, used = (_text(folder / f"memory.{name}").strip() for name in names)
            if limit.isdecimal() and used.isdecimal() and int(limit) < _NO_LIMIT:
                stat = _fields(folder / "memory.stat")
                cache = sum(stat.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
                yield Room(CGROUP, int(limit), max(int(limit) - int(used) + cache, 0))

    def kills(self) -> int | None:
        name = "memory.events" if self.is_version_2 else "memory.oom_control"
        return _fields(self.folders[0] / name).get("oom_kill")

    def hits(self) -> dict[int, int]:
        """For each limit, in bytes, a number that goes up when it is reached."""
        found: dict[int, int] = {}
        for folder in self.folders:
            if self.is_version_2:
                limit = _text(folder / "memory.max").strip()
                count = str(_fields(folder / "memory.events").get("oom", 0))
            else:
                limit = _text(folder / "memory.limit_in_bytes").strip()
                count = _text(folder / "memory.failcnt").strip()
            if limit.isdecimal() and count.isdecimal() and int(limit) < _NO_LIMIT:
                found[int(limit)] = found.get(int(limit), 0) + int(count)
        return found


def own_use() -> Use | None:
    status = _fields(PROC / "self/status")
    names = ("VmRSS", "RssAnon", "RssShmem", "VmSize")
    return Use(*(status.get(name, 0) for name in names)) if "VmRSS" in status else None


def own_share() -> int | None:
    """The process's resident memory, with each page divided among those that share it."""
    return _fields(PROC / "self/smaps_rollup").get("Pss")


def least_room(use: Use, cgroup: Cgroup | None) -> Room | None:
    """The limit that this process would reach first."""
    rooms = list(cgroup.rooms()) if cgroup else []
    if "MemAvailable" in (machine := _fields(PROC / "meminfo")):
        rooms.append(Room(MACHINE, machine["MemTotal"], machine["MemAvailable"]))
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) >= 0:
        rooms.append(Room(ADDRESS_SPACE, limit, max(limit - use.virtual, 0)))
    return min(rooms, key=lambda each: each.room_bytes, default=None)


def cgroup_of(pid: int) -> Cgroup | None:
    """As this process has it mounted."""
    lines = (line.split(":", 2) for line in _text(PROC / f"{pid}/cgroup").splitlines())
    paths = {each: line[2] for line in lines if len(line) == 3 for each in line[1].split(",")}
    is_version_2 = "memory" not in paths
    path = paths.get("" if is_version_2 else "memory")
    for mount in _text(PROC / "self/mountinfo").splitlines() if path else ():
        place, _, system = (part.split() for part in mount.partition(" - "))
        is_memory = system[:1] == ["cgroup"] and "memory" in system[-1].split(",")
        if (system[:1] == ["cgroup2"] if is_version_2 else is_memory) and len(place) > 4:
            with contextlib.suppress(ValueError):  # a container mounts only its own part
                below = Path(str(path)).relative_to(place[3])
                return Cgroup(tuple(place[4] / n for n in (below, *below.parents)), is_version_2)
    return None


def kills_on_host() -> int:
    return _fields(PROC / "vmstat").get("oom_kill", 0)


def _fields(path: Path) -> dict[str, int]:
    """Of a file with a name and a number on each line. Kilobytes become bytes."""
    return {name: int(n) * (1024 if unit else 1) for name, n, unit in _FIELD.findall(_text(path))}


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace")
    return ""
