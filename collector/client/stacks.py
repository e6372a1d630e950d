"""Each thread's Python stack, in a file that the service reads when the job hangs or has died."""

import contextlib
import faulthandler
import json
import os
import threading
import weakref
from pathlib import Path

from collector.client.threads import FATAL, signals_blocked, start_thread


class Stacks:
    _reports_crashes = False  # of the process: a forked child takes it over

    def __init__(self) -> None:
        self.fd: int | None = None
        self._stop = threading.Event()
        self._timeout_s: float | None = None
        with contextlib.suppress(OSError, AttributeError):
            self.fd = os.memfd_create("collector-stacks")
            weakref.finalize(self, os.close, self.fd).atexit = False

    def report_crashes(self) -> None:
        """Unless the job, or a runtime in it, handles those signals itself."""
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            caught = int(
                Path("/proc/self/status").read_text().partition("SigCgt:")[2].split()[0], 16
            )
            is_free = Stacks._reports_crashes or not any(caught >> n - 1 & 1 for n in FATAL)
            if self.fd is not None and is_free:
                faulthandler.enable(os.dup(self.fd))  # which outlives this object
                Stacks._reports_crashes = True

    def watch(self, timeout_s: float | None) -> None:
        """Keeps the file fresh enough for a hang of this length, or with None stops."""
        if timeout_s != self._timeout_s and self.fd is not None:
            self._stop.set()
            self._stop, self._timeout_s = threading.Event(), timeout_s
            if timeout_s is not None:
                interval_s = min(timeout_s / 4, 5)
                with signals_blocked():  # it starts faulthandler's thread
                    _refresh(self.fd, interval_s)  # now, as the job may take the GIL for good
                start_thread("stacks", self._run, self.fd, interval_s, self._stop)

    def _run(self, fd: int, interval_s: float, stop: threading.Event) -> None:
        while not stop.wait(interval_s):
            _refresh(fd, interval_s)
        if self._timeout_s is None:
            faulthandler.cancel_dump_traceback_later()


def _refresh(fd: int, interval_s: float) -> None:
    with _ARMING:
        _write(fd)
        # If another thread keeps the GIL, faulthandler's own thread writes the next.
        faulthandler.dump_traceback_later(2 * interval_s, file=fd)


def _write(fd: int) -> None:
    threads = {each.ident: [each.native_id, each.name] for each in threading.enumerate()}
    os.ftruncate(fd, 0)
    os.lseek(fd, 0, os.SEEK_SET)
    os.write(fd, f"Threads {json.dumps(threads)}\n".encode())
    faulthandler.dump_traceback(fd)
    os.write(fd, b"End\n")


_ARMING = threading.Lock()


def _before_fork() -> None:
    """A child would wait for ever on faulthandler's thread, which it does not have."""
    _ARMING.acquire()
    if any(each.name == "collector-stacks" for each in threading.enumerate()):
        faulthandler.cancel_dump_traceback_later()


os.register_at_fork(
    before=_before_fork, after_in_parent=_ARMING.release, after_in_child=_ARMING.release
)
