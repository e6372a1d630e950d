"""What Linux says of memory, in `/proc` and in a cgroup's files of either version."""

import resource
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from collector.formats.linux_files import cgroup_folders, fields_of, proc, text_of
from collector.vocabulary.allocations import ADDRESS_SPACE, CGROUP, MACHINE

_NO_LIMIT = 2**62  # version 1 writes a larger number for none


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
            limit, used = (text_of(folder / f"memory.{name}").strip() for name in names)
            if limit.isdecimal() and used.isdecimal() and int(limit) < _NO_LIMIT:
                stat = fields_of(folder / "memory.stat")
                cache = sum(stat.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
                yield Room(CGROUP, int(limit), max(int(limit) - int(used) + cache, 0))

    def kills(self) -> int | None:
        name = "memory.events" if self.is_version_2 else "memory.oom_control"
        return fields_of(self.folders[0] / name).get("oom_kill")

    def hits(self) -> dict[int, int]:
        """For each limit, in bytes, a number that goes up when it is reached."""
        found: dict[int, int] = {}
        for folder in self.folders:
            if self.is_version_2:
                limit = text_of(folder / "memory.max").strip()
                count = str(fields_of(folder / "memory.events").get("oom", 0))
            else:
                limit = text_of(folder / "memory.limit_in_bytes").strip()
                count = text_of(folder / "memory.failcnt").strip()
            if limit.isdecimal() and count.isdecimal() and int(limit) < _NO_LIMIT:
                found[int(limit)] = found.get(int(limit), 0) + int(count)
        return found


def own_use() -> Use | None:
    status = fields_of(proc("self/status"))
    names = ("VmRSS", "RssAnon", "RssShmem", "VmSize")
    return Use(*(status.get(name, 0) for name in names)) if "VmRSS" in status else None


def own_share() -> int | None:
    """The process's resident memory, with each page divided among those that share it."""
    return fields_of(proc("self/smaps_rollup")).get("Pss")


def least_room(use: Use, cgroup: Cgroup | None) -> Room | None:
    """The limit that this process would reach first."""
    rooms = list(cgroup.rooms()) if cgroup else []
    if "MemAvailable" in (machine := fields_of(proc("meminfo"))):
        rooms.append(Room(MACHINE, machine["MemTotal"], machine["MemAvailable"]))
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) >= 0:
        rooms.append(Room(ADDRESS_SPACE, limit, max(limit - use.virtual, 0)))
    return min(rooms, key=lambda each: each.room_bytes, default=None)


def cgroup_of(pid: int) -> Cgroup | None:
    folders, is_version_2 = cgroup_folders(pid, "memory")
    return Cgroup(folders, is_version_2) if folders else None


def kills_on_host() -> int:
    return fields_of(proc("vmstat")).get("oom_kill", 0)
