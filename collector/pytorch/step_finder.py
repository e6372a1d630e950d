"""Finds the steps of a job that does not mark them.

A step ends when each optimizer of the loop has stepped, so gradient accumulation is one step, and
so are a generator's and a discriminator's updates together.
"""

import threading
import weakref
from collections.abc import Iterable
from time import monotonic_ns
from typing import Protocol

from collector.client.recorder import Recorder
from collector.protocol.kinds import DECIDED, NONE
from collector.protocol.memory import FLAG_SHIFT


class Clock(Protocol):
    def new_id(self) -> int: ...

    def outermost_ns(self) -> int:
        """The time that this thread has spent in spans with no parent."""


class Cycle:
    """Which optimizers a step waits for. One that misses its turn is not waited for again."""

    def __init__(self, optimizers: Iterable[object] = ()) -> None:
        self._expected = {id(each): weakref.ref(each) for each in optimizers}
        self._stepped: dict[int, weakref.ref[object]] = {}

    def __bool__(self) -> bool:
        return any(each() is not None for each in self._expected.values())

    def add(self, optimizer: object) -> None:
        self._expected = {key: each for key, each in self._expected.items() if each() is not None}
        self._expected[id(optimizer)] = weakref.ref(optimizer)

    def step(self, optimizer: object) -> int:
        """How many steps this update has completed: two if it shows that one was overlooked."""
        completed = 0
        if id(optimizer) in self._stepped:
            self._expected, self._stepped, completed = self._stepped, {}, 1
        self._stepped[id(optimizer)] = weakref.ref(optimizer)
        for key, each in self._expected.items():
            if key not in self._stepped and each() is not None:
                return completed
        self._stepped = {}
        return completed + 1


class StepFinder:
    """Its steps are no span's parent: they may end in the middle of any of the job's ranges."""

    def __init__(self, recorder: Recorder, clock: Clock, optimizers: Iterable[object]) -> None:
        self.cycle = Cycle(optimizers)
        self._recorder = recorder
        self._clock = clock
        self._number = NONE
        self._lock = threading.RLock()

    @property
    def is_waiting(self) -> bool:
        return self._number == NONE and bool(self.cycle) and not self._recorder.steps.are_marked

    def notice_work(self) -> None:
        """The first step starts with the first sign of training after an optimizer is made."""
        if self.is_waiting:
            with self._lock:
                if self._number == NONE:
                    self._begin(None, monotonic_ns(), self._clock.outermost_ns())

    def notice_update(self, optimizers: list[object]) -> None:
        with self._lock:
            completed = max(map(self.cycle.step, optimizers))
            if completed and self._number != NONE and not self._recorder.steps.are_marked:
                now, busy_ns = monotonic_ns(), self._clock.outermost_ns()
                self._end(now, busy_ns)
                self._begin(self._number + completed, now, busy_ns)

    def _begin(self, number: int | None, now: int, busy_ns: int) -> None:
        self._start_ns, self._busy_ns = now, busy_ns
        self._number = self._recorder.steps.enter(number, marked=False)
        self._was_admitted = self._recorder.gate.admits(self._number)

    def _end(self, now: int, busy_ns: int) -> None:
        recorder, writer = self._recorder, self._recorder.writer
        if self._was_admitted and recorder.gate.admits(self._number):
            who = (
                threading.get_native_id() << 32
                | DECIDED << FLAG_SHIFT
                | writer.label("step", "step")
            )
            child_ns = max(0, busy_ns - self._busy_ns)
            span_id = self._clock.new_id()
            writer.write_span(self._start_ns, now, child_ns, span_id, NONE, self._number, who)
        else:
            writer.count("spans_filtered")
        recorder.steps.leave(self._number, is_followed=True)
