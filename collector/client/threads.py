"""The collector's threads inside a job. They leave every signal to the job's own.

Python runs handlers only on the main thread. If one of ours took a Ctrl-C, a main thread that is
waiting for input would sleep on.
"""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

# These come from a thread's own instructions: blocking one would only skip its handler.
FATAL = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)
_BLOCKED = signal.valid_signals() - {*FATAL, signal.SIGSYS, signal.SIGTRAP}


@contextlib.contextmanager
def signals_blocked() -> Iterator[None]:
    """A thread that starts in here has them blocked from its first instruction."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED)  # may run a handler, which may raise
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def start_thread(name: str, target: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, name=f"collector-{name}", daemon=True)
    with signals_blocked():
        thread.start()
    return thread
