"""Whom each thread waits for, where the standard library's frames say so."""

import os
import sys
import threading
from types import FrameType

from collector.client.process import busy_threads
from collector.client.process.interrupts import ignoring

MAX_FRAMES = 6  # between a call that waits, and the frame in which it sleeps

_JOINS = {("threading", "join"), ("threading", "_shutdown")}
_WAITS_FOR_A_CHILD = {
    ("subprocess", "wait"),
    ("subprocess", "communicate"),
    ("multiprocessing.popen_fork", "wait"),
}


def awaited() -> tuple[dict[int, list[int]], dict[int, int]]:
    """By a waiting thread's id: the threads that it joins, and the pid that it waits for."""
    threads, children = dict[int, list[int]](), dict[int, int]()
    frames = sys._current_frames()
    frames.pop(threading.get_ident(), None)  # or this frame would refer to itself
    for thread in threading.enumerate():
        call, own = _waiting_call(frames.get(thread.ident or 0)), busy_threads.native_id(thread)
        if call is None or own is None:
            continue
        with ignoring(KeyError, AttributeError, TypeError):  # the call may have ended meanwhile
            if call.f_globals["__name__"] == "threading":
                threads[own] = [n for each in _joined(call) if (n := busy_threads.native_id(each))]
            elif (pid := int(vars(call.f_locals["self"])["pid"])) != os.getpid():
                children[own] = pid
    return threads, children


def _waiting_call(frame: FrameType | None) -> FrameType | None:
    for _ in range(MAX_FRAMES):
        if frame is None:
            break
        module = str(frame.f_globals.get("__name__"))
        if (module, frame.f_code.co_name) in _JOINS | _WAITS_FOR_A_CHILD:
            return frame
        if module == "__main__" or module.partition(".")[0] not in sys.stdlib_module_names:
            break  # a forked child still has its parent's frames, further out
        frame = frame.f_back
    return None


def _joined(call: FrameType) -> list[threading.Thread]:
    if call.f_code.co_name == "join":
        return [call.f_locals["self"]]
    return [n for n in threading.enumerate() if not n.daemon and n is not threading.main_thread()]
