"""Tells whether another thread kept the GIL from a loop."""

from collector.analysis.causes import cause
from collector.analysis.causes.busy_lines import THREAD, busy_lines, dearest
from collector.analysis.causes.cause import Cause, Doing
from collector.analysis.causes.describe import placed
from collector.analysis.causes.loop import Loop
from collector.analysis.causes.stretches import Stretches

HELD_SHARE = 0.7  # of the time that is to be explained


def held_ns(loop: Loop, when: Stretches) -> int:
    """For how long the process's other threads ran Python."""
    lines = busy_lines(loop, when, holding_gil=True)
    return sum(ns for busy, ns in lines.items() if busy.who == THREAD)


def holder(loop: Loop, when: Stretches, at_least_ns: float) -> Cause | None:
    """The line of the thread that held it, if that was for so long."""
    found = dearest(busy_lines(loop, when, holding_gil=True), THREAD)
    if found is None or held_ns(loop, when) < at_least_ns:
        return None
    place = found[0].place
    return Cause(
        Doing(cause.GIL, place),
        placed("Another thread holds the GIL", place),
        "Move that thread's work to another process.",
    )
