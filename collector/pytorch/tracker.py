"""Follows a job's structure for one client: modules, steps, backward passes and waits."""

import collections
import threading
from collections.abc import Iterable
from time import monotonic_ns
from typing import Any

from collector.client.frame import Frame, new_frame
from collector.client.recorder import Recorder
from collector.protocol.kinds import NONE
from collector.protocol.packets import Note
from collector.pytorch.checking import TensorChecker
from collector.pytorch.device_windows import DeviceWindows
from collector.pytorch.dispatch import DispatchObserver
from collector.pytorch.hooks import Exits, safely
from collector.pytorch.memory import MemorySampler
from collector.pytorch.modules import ModuleSpans
from collector.pytorch.native import NativeObserver
from collector.pytorch.step_finder import StepFinder


class _Thread(threading.local):
    def __init__(self) -> None:
        self.in_update = self.has_stepped = False
        self.optimizers: list[object] = []  # that are stepping, or have inside the one that is
        self.spans: dict[str, Frame] = {}  # that one callback begins and another ends


class Tracker:
    """`patches.py` calls its methods. Those that take `exits` are hooks, as `hooks.py` has them."""

    def __init__(
        self,
        recorder: Recorder,
        observer: NativeObserver | DispatchObserver,
        optimizers: Iterable[object],
    ) -> None:
        self.recorder = recorder
        self.observer = observer
        self.steps = StepFinder(recorder, observer, optimizers)
        self.windows = DeviceWindows(recorder)
        self._marks: collections.deque[tuple[int, int, str]] = collections.deque()
        self._marks_lock = threading.Lock()
        self._memory = MemorySampler(recorder, self._send_marks)
        self._thread = _Thread()
        self._forward_step = NONE
        self.checker = observer.listener = TensorChecker(recorder, observer)
        self._modules = ModuleSpans(recorder, observer, self, self.checker)
        self._is_active = False
        recorder.on_change.append(self._switch_modules)
        recorder.stacks.count_unrecorded = observer.count_unrecorded
        recorder.add_row("facts", name="hook", value=observer.name)

    def close(self) -> None:
        self.windows.close()
        self._memory.close()
        if self.observer.has_shed_shapes:
            self.recorder.send(Note(text="shapes varied too much; later new ones were left out."))
        if self.observer.has_failed_check:
            self.recorder.send(Note(text="some operators' tensors could not be read or copied."))
        self.observer.close()

    def resume(self) -> None:
        self._is_active = True
        self._switch_modules()
        self.observer.resume()

    def suspend(self) -> None:
        self._is_active = False
        self.windows.close()
        self._modules.switch(on=False)
        self.observer.suspend()

    def _switch_modules(self) -> None:
        if self._is_active:
            recorder = self.recorder
            has_work = self.steps.is_waiting or self.windows.is_open
            self._modules.switch(on=has_work or recorder.gate.admits(recorder.step))

    def add_optimizer(self, optimizer: object) -> None:
        self.steps.cycle.add(optimizer)
        self._switch_modules()

    def before_call(self) -> None:
        self.steps.notice_work()
        self.windows.before_call()
        if self._forward_step != self.recorder.step:
            self._forward_step = self.recorder.step
            self._mark("forward_start")

    def after_call(self) -> None:
        self.windows.after_call()
        self._switch_modules()

    def backward(self, exits: Exits, roots: object) -> None:
        self.steps.notice_work()
        if self.checker.is_on:
            safely(self.checker.before_backward, roots)
        exits.append(lambda: self._mark("backward_end"))
        self._range(exits, "backward")

    def batch(self, exits: Exits) -> None:
        if self.checker.is_on:
            exits.append(lambda: self.checker.take_batch(exits.result))

    def graph(self, exits: Exits, _: object, inputs: list[Any]) -> None:
        if self.checker.is_on:
            self.checker.enter_graph(exits, inputs)

    def scale(self, exits: Exits, scaler: Any, loss: object) -> None:
        if self.checker.is_on and scaler.is_enabled():
            self.checker.before_scaling(exits, loss)

    def data(self, exits: Exits) -> None:
        self.steps.notice_work()
        self._range(exits, "DataLoader.__iter__")

    def _range(self, exits: Exits, name: str) -> None:
        recorder = self.recorder
        if recorder.gate.admits(recorder.step):
            frame = new_frame(recorder)
            exits.append(lambda: recorder.end(frame, exits.error))
            recorder.begin(frame, name, "range")

    def begin(self, name: str, *, is_leaf: bool = False) -> None:
        """Opens a span that another callback will `end`."""
        recorder = self.recorder
        self.end(name)
        if recorder.gate.admits(recorder.step):
            frame = self._thread.spans[name] = new_frame(recorder)
            recorder.begin(frame, name, "range", is_leaf=is_leaf)

    def end(self, name: str) -> None:
        if frame := self._thread.spans.get(name):
            self.recorder.end(frame)
            del self._thread.spans[name]

    def update(self, exits: Exits, optimizer: object, scaler: object = None) -> None:
        """An optimizer steps, or a scaler decides whether it does. Only the outermost counts."""
        thread = self._thread

        def after_update() -> None:
            optimizers, was_skipped = thread.optimizers, thread.in_update and not thread.has_stepped
            thread.optimizers, thread.in_update, thread.has_stepped = [], False, False
            try:
                if was_skipped and self.checker.is_on:
                    safely(self.checker.before_update, optimizer, scaler)
            finally:
                if exits.error is None:  # an update that fails ends no step
                    self.steps.notice_update(optimizers)

        if is_outermost := not thread.in_update:
            exits.append(after_update)
            thread.in_update = True
        if not any(each is optimizer for each in thread.optimizers):
            thread.optimizers.append(optimizer)
        if scaler is None and not thread.has_stepped:
            thread.has_stepped = True
            if self.checker.is_on:
                safely(self.checker.before_update, optimizer)
        if is_outermost:
            self.steps.notice_work()

    def _mark(self, name: str) -> None:
        step = self.recorder.step
        if step != NONE and self.recorder.gate.admits(step):
            self._marks.append((monotonic_ns(), step, name))

    def _send_marks(self) -> None:
        """With each memory sample: a packet for each mark would add half a percent to a step."""
        with self._marks_lock:
            marks = [self._marks.popleft() for _ in range(len(self._marks))]
        if marks:
            time_ns, step, name = map(list, zip(*marks, strict=True))
            self.recorder.add_rows("marks", time_ns=time_ns, step=step, name=name)
