"""Signs that a process is at work although it records no span. They keep it from seeming hung."""

import contextlib
import opcode
import sys
import threading
import time
from pathlib import Path

BUSY_SHARE = 0.1  # of a core. A loop that polls takes less, and a crowded machine still gives it


class BusyThreads:
    """Finds the threads that compute in Python: they use the processor, and move in their code.

    One that spins in a single native call, as in a wait for a device, is not among them.
    """

    def __init__(self) -> None:
        self._looked_ns = 0
        self._before: dict[int, tuple[int, tuple[int, int]]] = {}

    def since_last_look(self) -> list[int]:
        """Their ids, as the kernel has them."""
        now_ns, frames = time.monotonic_ns(), sys._current_frames()
        least_ns = BUSY_SHARE * (now_ns - self._looked_ns)
        busy, seen = [], {}
        for thread in threading.enumerate():
            frame, number = frames.get(thread.ident or 0), thread.native_id
            if frame is None or number is None:
                continue
            used_ns, place = _used_ns(number), (id(frame.f_code), frame.f_lasti)
            seen[number] = used_ns, place
            used_before_ns, place_before = self._before.get(number, (0, None))
            instruction = opcode.opname[frame.f_code.co_code[max(frame.f_lasti, 0)]]
            is_in_one_call = place == place_before and "CALL" in instruction
            if used_ns - used_before_ns >= least_ns and not is_in_one_call:
                busy.append(number)
        frames.clear()  # it holds this frame, and the cycle would keep the job's frames alive
        self._looked_ns, self._before = now_ns, seen
        return busy


def is_exiting() -> bool:
    """Whether all of the job's own threads have ended, so that only exit handlers are left."""
    return not any(each.is_alive() and not each.daemon for each in threading.enumerate())


def _used_ns(thread: int) -> int:
    with contextlib.suppress(OSError, ValueError, IndexError):
        return int(Path(f"/proc/self/task/{thread}/schedstat").read_bytes().split()[0])
    return 0
