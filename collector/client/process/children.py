"""Signs that a process only waits for its children. A Python stack does not show `os.waitpid`."""

import os
import time

from collector.client.process.busy_threads import BUSY_SHARE
from collector.client.process.interrupts import ignoring

MAX_DESCENDANTS = 64


def waits_for_a_child(thread: int) -> bool:
    """By the function of Linux in which the thread sleeps. False where that is hidden."""
    return _read(f"/proc/self/task/{thread}/wchan").startswith(b"do_wait")


class Children:
    """Finds out whether its descendants compute. They need be neither Python nor clients."""

    def __init__(self) -> None:
        self._looked_ns = 0
        self._used_s: dict[int, float] = {}

    def compute_since_last_poll(self, pids: list[int] | None = None) -> bool:
        """Of these children and their descendants, or of all."""
        now_ns, used_s = time.monotonic_ns(), dict[int, float]()
        pending = list(pids or _children_of(os.getpid()))
        while pending and len(used_s) < MAX_DESCENDANTS:
            pid = pending.pop()
            # Its time in user and kernel mode, and that of the children which it has waited for.
            ticks = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()[11:15]
            used_s[pid] = sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
            pending += _children_of(pid)
        more_s = sum(now - self._used_s.get(pid, now) for pid, now in used_s.items())
        least_s = BUSY_SHARE * (now_ns - self._looked_ns) / 1e9
        self._looked_ns, self._used_s = now_ns, used_s
        return more_s >= least_s


def _children_of(pid: int) -> list[int]:
    with ignoring(OSError):
        threads = os.listdir(f"/proc/{pid}/task")
        return [int(n) for t in threads for n in _read(f"/proc/{pid}/task/{t}/children").split()]
    return []


def _read(path: str) -> bytes:
    with ignoring(OSError), open(path, "rb") as file:
        return file.read()
    return b""
