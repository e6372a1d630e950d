"""Follows a job's structure for one client: modules, steps, backward passes and waits."""

import collections
import ctypes
import threading
from collections.abc import Sequence
from time import monotonic_ns
from typing import Any

import torch

from collector.client.instrument import (
    Instrument,
    Lock,
    OpenSpan,
)
from collector.frameworks.pytorch.checkpoint_files import CheckpointFiles
from collector.frameworks.pytorch.device import graphs
from collector.frameworks.pytorch.device.kernels import Kernels
from collector.frameworks.pytorch.flight_recorder import FlightRecorder
from collector.frameworks.pytorch.hooks import Exits, safely
from collector.frameworks.pytorch.memory.blocks import Blocks
from collector.frameworks.pytorch.memory.categories import Categories
from collector.frameworks.pytorch.memory.sampler import MemorySampler
from collector.frameworks.pytorch.numerics.tensor_checker import TensorChecker
from collector.frameworks.pytorch.operators.observer import Observer
from collector.frameworks.pytorch.overhead.detail import Detail
from collector.frameworks.pytorch.padding import Padding
from collector.frameworks.pytorch.setting_lines import SettingLines
from collector.frameworks.pytorch.settings import Settings
from collector.frameworks.pytorch.structure import generations
from collector.frameworks.pytorch.structure.compiles import Compiles
from collector.frameworks.pytorch.structure.generations import Generations
from collector.frameworks.pytorch.structure.interludes import Interludes
from collector.frameworks.pytorch.structure.loader_queues import LoaderQueues
from collector.frameworks.pytorch.structure.module_spans import NAMES, ModuleSpans
from collector.frameworks.pytorch.structure.step_finder import StepFinder
from collector.vocabulary.kinds import NONE
from collector.vocabulary.labels import Meaning
from collector.vocabulary.names import (
    ANOMALY_STACK,
    BACKWARD,
    COMPILATION,
    HOOK,
    LOADER_QUEUE,
    LOADER_START,
)


class _Thread(threading.local):
    """What one thread is in the middle of."""

    def __init__(self) -> None:
        self.in_update = self.has_stepped = False
        self.optimizers: list[object] = []  # that are stepping, or have inside the one that is
        self.spans: dict[str, OpenSpan] = {}  # that one callback begins and another ends


class Tracker:
    """The recording of torch for one instrument. It owns the other parts.

    `patches.py` calls its methods. Those that take `exits` are hooks, as `hooks.py` has them.
    """

    def __init__(
        self,
        instrument: Instrument,
        observer: Observer,
        optimizers: Sequence[object],
        *,
        is_late: bool,
    ) -> None:
        self.instrument = instrument
        self.observer = observer
        self.steps = StepFinder(instrument, optimizers)
        self.kernels = Kernels(instrument, observer)
        self.windows = self.kernels.windows
        self._marks: collections.deque[tuple[int, int, str]] = collections.deque()
        self._marks_lock = Lock()
        self.interludes = Interludes(
            instrument,
            self.steps.cycle,
            on_put_off=self.windows.pass_over,
            on_resume=self._resume_step,
        )
        self.files = CheckpointFiles(instrument)
        self.queues = LoaderQueues()
        self._generations = Generations(self._range)
        self._compiles = Compiles(instrument)
        self._compiler_depth: ctypes.c_int32 | None = None  # of the thread that compiles
        self._flight_recorder = FlightRecorder(instrument)
        self.blocks = Blocks(instrument, observer.native_code(), is_late=is_late)
        self.categories = Categories(self.blocks)
        self.checker = observer.listener = TensorChecker(instrument, observer, NAMES.of)
        self.checker.models.has_optimizer = bool(optimizers)
        # After the parts that must hear of a step's end before their detail is switched off.
        self._detail = Detail(instrument, observer, self.blocks, self.kernels)
        self._memory = MemorySampler(instrument, self.blocks, self._with_each_sample)
        self._thread = _Thread()
        self._padding = Padding(instrument)
        self._forward_step = NONE
        self._modules = ModuleSpans(instrument, observer, self, self.checker)
        self._is_active = False
        instrument.on_change(self._switch_modules)
        instrument.process.count_work_with(observer.count_unrecorded)
        instrument.add_fact(HOOK, observer.name)
        self._settings = Settings(instrument)
        instrument.steps.on_end(lambda: self._settings.is_told or safely(self._settings.tell))
        self.setting_lines = SettingLines(instrument)
        instrument.steps.on_end(lambda: safely(self.setting_lines.tell))

    def close(self) -> None:
        safely(self._settings.tell)
        safely(self.setting_lines.tell)
        safely(self.checker.close)
        self.interludes.close()
        self._memory.close()
        safely(self._detail.close)
        if self.observer.has_shed_shapes:
            self.instrument.note("shapes varied too much; later new ones were left out.")
        if self.observer.has_failed_check:
            self.instrument.note("some operators' tensors could not be read or copied.")
        self.observer.close()

    def resume(self) -> None:
        self._is_active = True
        self._switch_modules()
        self.observer.resume()
        self.blocks.resume()
        safely(self.kernels.resume)

    def suspend(self) -> None:
        self._is_active = False
        safely(self.kernels.suspend)
        safely(self.categories.walk)
        self.blocks.suspend()
        self._modules.switch(on=False)
        self.observer.suspend()

    def _switch_modules(self) -> None:
        if self._is_active:
            instrument = self.instrument
            has_work = instrument.is_recording or self.steps.is_waiting
            self._modules.switch(on=has_work)

    def add_optimizer(self, optimizer: object) -> None:
        self.steps.add_optimizer(optimizer)
        self._settings.add_optimizer(optimizer)
        self.checker.models.has_optimizer = True
        self._switch_modules()

    def before_call(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Of an outermost module. A small model takes 10 us, so this is to take far less."""
        if self.steps.may_begin:
            self.steps.notice_work()
        if self.blocks.is_on:
            safely(self.categories.before_call, module, args, kwargs)
        schedule = self._padding.calls
        schedule.left -= 1
        if schedule.left < 0:
            safely(self._padding.before_call, module, args, kwargs)
        if generations.METHODS:
            self._generations.poll()
        self.interludes.before_call(module)
        self.kernels.before_call()
        if self.windows.is_open:
            self._detail.record_for_kernels()
        step = self.instrument.steps.current
        if self._forward_step != step:
            self._forward_step = step
            self._mark("forward_start")

    def after_call(self, has_failed: bool) -> None:
        self.interludes.after_call()
        if has_failed:
            self._generations.end_found()
        if self._modules.may_check:
            self._switch_modules()  # a search may have ended

    def backward(self, exits: Exits, roots: object) -> None:
        self.steps.notice_work()
        # A checkpoint runs one pass inside another.
        if is_outermost := torch._C._current_graph_task_id() == -1:
            self.steps.notice_backward()
            self.interludes.notice_training()
        if is_outermost and self.checker.is_on:
            safely(self.checker.backward, exits, roots)
        exits.append(lambda: self._mark("backward_end"))
        self._range(exits, BACKWARD)
        if is_outermost and self.observer.has_detail:
            exits.append(self.observer.leave_backward)
            self.observer.enter_backward()

    def begin_capture(self, exits: Exits, graph: object) -> None:
        """Of a graph of kernels. Until it ends, nothing may wait for the device or read from it."""
        self.windows.pass_over(must_end=True)
        self.kernels.poll()
        if self.kernels.is_client_running:  # every replay's kernels take their operators from now
            self._detail.record_for_kernels()
        if self.checker.is_on:
            self.checker.say_graphs_are_unseen()
        exits.append(lambda: None if exits.error is None else self._end_capture(graph))
        graphs.begin_capture(graph)
        self.observer.update()

    def end_capture(self, exits: Exits, graph: object) -> None:
        exits.append(lambda: self._end_capture(graph))

    def _end_capture(self, graph: object) -> None:
        graphs.end_capture(graph)
        self.observer.update()

    def _resume_step(self) -> None:
        """After an evaluation or a save."""
        self.windows.pass_over()
        safely(self.checker.resume_step)

    def batch(self, exits: Exits, iterator: object) -> None:
        self.interludes.before_fetch(getattr(iterator, "_dataset", None))
        self.categories.fetch(exits, iterator)
        self._padding.fetch(exits)
        if self.checker.is_on:
            exits.append(lambda: self.checker.take_batch(exits.result))

    def graph(self, exits: Exits, _: object, inputs: list[Any]) -> None:
        if self.checker.is_on:
            self.checker.enter_graph(exits, inputs)

    def scale(self, exits: Exits, scaler: Any, loss: object) -> None:
        if self.checker.is_on and scaler.is_enabled():
            self.checker.scale(exits, scaler, loss)

    def data(self, exits: Exits, loader: object) -> None:
        self.steps.notice_work()
        self.interludes.before_fetch(getattr(loader, "dataset", None))
        self._range(exits, LOADER_START)

    def take_from_queue(self, exits: Exits, queue: object) -> None:
        if self.queues.is_fed(queue):
            self.queues.notice_batch()  # it may pass them on
            self._range(exits, LOADER_QUEUE)

    def take_stack(self, exits: Exits) -> None:
        """As anomaly mode does for each node of autograd's graph."""
        is_wanted = self.observer.has_detail and self.instrument.is_recording_launches
        if is_wanted and self._compiler_depth is None:
            self._range(exits, ANOMALY_STACK)

    def generate(self, exits: Exits) -> None:
        self._generations.enter(exits)

    def begin_compiling(self) -> None:
        """The compiler runs operators on fake tensors, and those are not the job's."""
        self.windows.pass_over()
        self.begin(COMPILATION)
        depth = self.observer.busy_depth()
        if self._compiler_depth is None:
            self._compiler_depth, depth.value = depth, depth.value + 1

    def end_compiling(self) -> None:
        if (depth := self._compiler_depth) is not None:
            self._compiler_depth, depth.value = None, depth.value - 1
        self.end(COMPILATION)
        self._compiles.after_compiling()

    def check_recompile_limit(self, exits: Exits) -> None:
        exits.append(lambda: self._compiles.reach_limit() if (exits.result or [0])[0] else None)

    def _range(self, exits: Exits, name: str) -> None:
        instrument = self.instrument
        if instrument.is_recording:
            span = instrument.spans.new()
            exits.append(lambda: instrument.spans.end(span, exits.error))
            instrument.spans.begin(span, Meaning(name, "range"))

    def begin(self, name: str, *, is_leaf: bool = False) -> None:
        """Opens a span that another callback will `end`."""
        instrument = self.instrument
        self.end(name)
        if instrument.is_recording:
            span = self._thread.spans[name] = instrument.spans.new()
            instrument.spans.begin(span, Meaning(name, "range"), is_leaf=is_leaf)

    def end(self, name: str) -> None:
        if span := self._thread.spans.get(name):
            self.instrument.spans.end(span)
            del self._thread.spans[name]

    def update(self, exits: Exits, optimizer: object, scaler: object = None) -> None:
        """An optimizer steps, or a scaler decides whether it does. Only the outermost counts."""
        thread = self._thread

        def after_update() -> None:
            optimizers, was_skipped = thread.optimizers, thread.in_update and not thread.has_stepped
            thread.optimizers, thread.in_update, thread.has_stepped = [], False, False
            try:
                if was_skipped and self.checker.is_on:
                    safely(self.checker.skip_update, optimizer)
            finally:
                # An update that fails ends no step.
                if exits.error is None and self.steps.notice_update(optimizers):
                    self.interludes.notice_step_end()

        if is_outermost := not thread.in_update:
            exits.append(after_update)
            thread.in_update = True
        if id(optimizer) not in map(id, thread.optimizers):
            thread.optimizers.append(optimizer)
        if scaler is None and not thread.has_stepped:
            thread.has_stepped = True
            self.categories.update(exits, optimizer)
            if self.checker.is_on:
                safely(self.checker.update, exits, optimizer)
        if is_outermost:
            self.steps.notice_work()
            self.interludes.notice_update()

    def _mark(self, name: str) -> None:
        step = self.instrument.steps.current
        if step != NONE and self.instrument.is_recording:
            self._marks.append((monotonic_ns(), step, name))

    def _with_each_sample(self) -> None:
        self._send_marks()
        safely(self.checker.send_history)
        safely(self._flight_recorder.poll)
        safely(self._compiles.poll)
        safely(self._detail.poll)

    def _send_marks(self) -> None:
        """Many at once: a packet for each mark would add half a percent to a step."""
        with self._marks_lock:
            marks = [self._marks.popleft() for _ in range(len(self._marks))]
        if marks:
            time_ns, step, name = map(list, zip(*marks, strict=True))
            self.instrument.add_rows("marks", time_ns=time_ns, step=step, name=name)
