"""The collector's threads inside a job. They leave every signal to the job's own.

Python runs handlers only on the main thread. If one of ours took a Ctrl-C, a main thread that is
waiting for input would sleep on.
"""

import signal
import threading
from collections.abc import Callable

from collector.client.process.interrupts import Block

# These come from a thread's own instructions: blocking one would only skip its handler.
FATAL = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)
_BLOCKED = signal.valid_signals() - {*FATAL, signal.SIGSYS, signal.SIGTRAP}


def block_signals() -> None:
    """For the rest of the calling thread's life."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED)


class signals_blocked(Block):
    """A block in which signals are blocked, and so in any thread that it starts."""

    def __init__(self) -> None:
        self._before = signal.pthread_sigmask(signal.SIG_BLOCK, ())

    def _begin(self) -> None:
        block_signals()

    def _end(self, error: BaseException | None) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._before)


def start_thread(name: str, target: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, name=f"collector-{name}", daemon=True)
    with signals_blocked():
        thread.start()
    return thread
