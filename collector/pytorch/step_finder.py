"""Finds the steps of a job that does not mark them.

A step ends when each optimizer of the loop has stepped, so gradient accumulation is one step, and
so are a generator's and a discriminator's updates together.
"""

import threading
import weakref
from collections.abc import Iterable
from time import monotonic_ns
from typing import Protocol

import attrs

from collector.client.frame import Frame, new_frame
from collector.client.interrupts import complete
from collector.client.recorder import Recorder
from collector.protocol.kinds import DECIDED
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
        self._step: _FoundStep | None = None
        self._lock = threading.RLock()

    @property
    def is_waiting(self) -> bool:
        return self._step is None and bool(self.cycle) and not self._recorder.steps.are_marked

    def notice_work(self) -> None:
        """The first step starts with the first sign of training after an optimizer is made."""
        if self.is_waiting:
            with self._lock:
                if self._step is None:
                    complete(self._begin, self._next_step(0))

    def notice_update(self, optimizers: list[object]) -> None:
        with self._lock:
            completed, ended = max(map(self.cycle.step, optimizers), default=0), self._step
            if completed and ended is not None and not self._recorder.steps.are_marked:
                following = self._next_step(ended.frame.step + completed)
                self._prepare_record(ended, following)
                complete(self._replace, ended, following)

    def _next_step(self, number: int) -> "_FoundStep":
        frame = new_frame(self._recorder)
        frame.start_ns, frame.step = monotonic_ns(), number
        return _FoundStep(frame, self._clock.outermost_ns())

    def _prepare_record(self, ended: "_FoundStep", following: "_FoundStep") -> None:
        recorder, frame = self._recorder, ended.frame
        if ended.was_admitted and recorder.gate.admits(frame.step):
            frame.id, frame.end_ns = self._clock.new_id(), following.frame.start_ns
            frame.child_ns = max(0, following.busy_ns - ended.busy_ns)
            label = recorder.writer.label("step", "step")
            frame.who = threading.get_native_id() << 32 | DECIDED << FLAG_SHIFT | label
        else:
            recorder.writer.count("spans_filtered")

    def _replace(self, ended: "_FoundStep", following: "_FoundStep") -> None:
        self._recorder.writer.write_span(ended.frame)
        self._recorder.steps.leave(ended.frame, is_followed=True)
        self._begin(following)

    def _begin(self, step: "_FoundStep") -> None:
        recorder, frame = self._recorder, step.frame
        recorder.steps.enter(frame, frame.step, marked=False)
        step.was_admitted = recorder.gate.admits(frame.step)
        self._step = step


@attrs.define
class _FoundStep:
    """A step that is under way. `busy_ns` is the clock's `outermost_ns` at its start."""

    frame: Frame
    busy_ns: int
    was_admitted: bool = False
