"""Each thread's Python stack, in a file that the service reads when the job hangs or has died."""

import _signal  # type: ignore[import-not-found]
import contextlib
import faulthandler
import json
import os
import signal
import threading
from collections.abc import Callable
from pathlib import Path

from collector.client.process import busy_threads, children, forks, unpatched, waits
from collector.client.process.descriptors import Descriptor, number_of
from collector.client.process.interrupts import ignoring
from collector.client.process.threads import FATAL, Flag, own_threads, signals_blocked, start_thread
from collector.protocol import linux


class Stacks:
    """One client's file of stacks. `docs/protocol.md` has its format."""

    # faulthandler is one for the process, and a forked child takes it over. These outlive a client.
    _crash_file: Descriptor | None = None
    _termination_file: Descriptor | None = None

    def __init__(self) -> None:
        self.count_unrecorded: Callable[[], int] = lambda: 0  # operators, by a framework
        self._file: Descriptor | None = None
        self._stop = Flag()
        self._timeout_s: float | None = None
        self._busy = busy_threads.BusyThreads()
        self._children = children.Children()
        with contextlib.suppress(OSError):
            self._file = Descriptor(linux.memfd_create("collector-stacks"))

    @property
    def fd(self) -> int | None:
        return number_of(self._file)

    def report_crashes(self) -> None:
        """Unless the job, or a runtime in it, handles those signals itself."""
        with ignoring(OSError, ValueError, RuntimeError):
            if Stacks._crash_file is not None or not _is_caught(*FATAL):
                self._enable()

    def _enable(self) -> None:
        if self._file is not None:
            _write_crashes_to(self._file)

    def step_aside(self) -> Callable[[], None]:
        """For a library that installs handlers of fatal signals. The result puts ours on top."""
        if Stacks._crash_file is None:
            return lambda: None
        faulthandler.disable()
        return self._enable

    def report_termination(self) -> None:
        """Leaves a stack at SIGTERM. Before Linux 6.15, nothing else tells that from SIGKILL."""
        with ignoring(OSError, ValueError, RuntimeError):
            is_default = _signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
            is_free = Stacks._termination_file is not None or not _is_caught(signal.SIGTERM)
            if self._file is not None and is_default and is_free:
                _write_termination_to(self._file)

    def check_file(self) -> None:
        """Keeps faulthandler from writing to a number that the job has closed, and may reuse."""
        with contextlib.suppress(OSError):
            if Stacks._crash_file is not None and not Stacks._crash_file.is_ours:
                _write_crashes_to(Descriptor(os.open(os.devnull, os.O_WRONLY)))
            if Stacks._termination_file is not None and not Stacks._termination_file.is_ours:
                _write_termination_to(Descriptor(os.open(os.devnull, os.O_WRONLY)))

    def watch(self, timeout_s: float | None) -> None:
        """Keeps the file fresh enough for a hang of this length, or with None stops."""
        if timeout_s != self._timeout_s and self._file is not None:
            self._stop.set()
            self._stop, self._timeout_s = Flag(), timeout_s
            if timeout_s is not None:
                self.refresh()  # now, as the job may take the GIL for good
                start_thread("stacks", self._run, self._stop)

    def refresh(self) -> None:
        """Writes the file anew, if it is watched."""
        if self._timeout_s is None or self._file is None:
            return
        with forks.ARMING, signals_blocked(), ignoring(OSError):  # it starts faulthandler's thread
            forks.is_armed = True
            faulthandler.cancel_dump_traceback_later()
            self._write(fd := self._file.fileno())
            # If another thread keeps the GIL, faulthandler's own thread writes the next.
            faulthandler.dump_traceback_later(2 * self._interval_s, file=fd)

    @property
    def _interval_s(self) -> float:
        return min((self._timeout_s or 1) / 4, 5)

    def _run(self, stop: Flag) -> None:
        while not stop.wait(self._interval_s):
            self.refresh()
        if self._timeout_s is None:
            with forks.ARMING:
                forks.disarm()

    def _write(self, fd: int) -> None:
        threads = {
            each.ident: (busy_threads.native_id(each), each.name) for each in threading.enumerate()
        }
        waiting = [n for n, _ in threads.values() if n and children.waits_for_a_child(n)]
        joined, awaited = waits.awaited()
        pids = list(awaited.values()) if awaited.keys() >= set(waiting) else None
        threads.update(own_threads.copy().items())
        signs = {
            "busy_threads": self._busy.since_last_poll(),
            "unrecorded": self.count_unrecorded(),
            "is_exiting": busy_threads.is_exiting(),
            "waiting_for_children": waiting,
            "has_busy_children": pids != [] and self._children.compute_since_last_poll(pids),
            "joined_threads": joined,
            "awaited_children": awaited,
        }
        os.ftruncate(fd, 0)
        os.lseek(fd, 0, os.SEEK_SET)
        unpatched.write(fd, f"Threads {json.dumps(threads)}\nWork {json.dumps(signs)}\n".encode())
        faulthandler.dump_traceback(fd)
        unpatched.write(fd, b"End\n")


def _write_crashes_to(file: Descriptor) -> None:
    Stacks._crash_file = file
    faulthandler.enable(file.fileno())


def _write_termination_to(file: Descriptor) -> None:
    Stacks._termination_file = file
    faulthandler.register(signal.SIGTERM, file.fileno(), all_threads=False, chain=True)


def _is_caught(*numbers: int) -> bool:
    """Whether any code, native code too, has a handler for one of these signals."""
    mask = int(Path("/proc/self/status").read_text().partition("SigCgt:")[2].split()[0], 16)
    return any(mask >> (number - 1) & 1 for number in numbers)
