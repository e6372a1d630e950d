"""Finds evaluation and saving in a job that marks neither, and keeps them out of its steps.

Saving, and a trainer's own evaluation, are calls that `phase_hooks.py` knows by name. In a plain
loop, evaluation shows as calls of a model without gradients. A frozen teacher is called so too, but
from the start and time and again, and that is part of the forward pass. So are such calls in a job
whose updates follow from them alone, as with zeroth-order methods.
"""

import threading
import weakref
from collections.abc import Callable
from time import monotonic_ns
from typing import Any

import torch

from collector.client.instrument import Instrument
from collector.frameworks.pytorch.hooks import Exits
from collector.frameworks.pytorch.structure.step_finder import Cycle
from collector.vocabulary.labels import Meaning
from collector.vocabulary.names import EVALUATION

HABIT_STEPS = 8
PIECE_NS = 1_000_000_000  # a long evaluation is sent in pieces, so that a kill loses only the last


class Interludes:
    """Follows the thread that trains, and tells as a step is put off and as it is resumed."""

    def __init__(
        self,
        instrument: Instrument,
        cycle: Cycle,
        *,
        on_put_off: Callable[[], None],
        on_resume: Callable[[], None],
    ) -> None:
        self._instrument = instrument
        self._cycle = cycle
        self._on_put_off = on_put_off
        self._on_resume = on_resume
        self._thread = threading.main_thread().ident
        self._has_worked = False  # in this step
        self._is_put_off = False
        self._blocks: list[str] = []  # the names of the known calls that are under way
        self._model: Callable[[], Any] = lambda: None  # the last that was called in training mode
        self._fetched: int | None = None  # the id of a dataset
        self._training_data: set[int | None] = set()
        # The ids of the modules that were called without gradients, in this step and the last.
        self._quiet: set[int] = set()
        self._quiet_before: set[int] = set()
        self._habits: dict[int, int] = {}  # when each was last called so as a part of training
        self._updates = 0
        self._has_a_batch = False  # for training, in this step
        self._is_trained: dict[int, bool] = {}  # for those of this step
        self._since_ns: int | None = None  # of an evaluation that is under way
        self._last_sign_ns = 0
        self._native_thread = 0
        self._trains_without_gradients = False

    def block(self, exits: Exits, name: str) -> None:
        """A call that is evaluation or saving from its start to its end."""
        if not self._is_followed() or name in self._blocks:  # a trainer saves by calling torch
            return
        began_ns = monotonic_ns()

        def leave() -> None:
            if name in self._blocks:
                self._blocks.remove(name)
                if exits.error is None or name == EVALUATION:  # a save that fails leaves nothing
                    self._send(name, began_ns, monotonic_ns())
                if not self._blocks and self._since_ns is None:
                    self._resume(None)

        exits.append(leave)
        self._blocks.append(name)
        self._put_off()

    def before_call(self, module: Any) -> None:
        """Of an outermost module."""
        if not self._is_followed() or self._blocks:
            return
        is_training = _is_training(module)
        if not torch.is_grad_enabled():
            if self._trains_without_gradients and self._fetched in self._training_data:
                self._notice_work()
            elif self._is_evaluated(module, is_training):
                self._evaluate()
            elif not self._is_in_eval_mode():
                self._end_evaluation()
                self._habits[id(module)] = self._updates
            self._quiet.add(id(module))
        elif is_training or self._since_ns is None:
            self.notice_training()
            self._training_data.add(self._fetched)
            if is_training and self._model() is not module:
                self._model = weakref.ref(module)

    def after_call(self) -> None:
        if self._since_ns is not None and self._is_followed():
            self._evaluate()

    def before_fetch(self, dataset: object) -> None:
        if not self._is_followed() or self._blocks:
            return
        is_evaluating = self._is_in_eval_mode() and not torch.is_grad_enabled()
        is_evaluating &= not self._trains_without_gradients
        if id(dataset) in self._training_data and not is_evaluating:
            self._has_a_batch = self._since_ns is None
            self._end_evaluation()
        elif self._is_in_eval_mode():
            self._evaluate()
        self._fetched = id(dataset) if self._since_ns is None else None

    def before_training_mode(self) -> None:
        """The job calls `train()`."""
        if self._since_ns is not None and self._is_followed() and not self._blocks:
            self._end_evaluation()

    def notice_training(self) -> None:
        """A forward pass with gradients, or a backward pass."""
        self._trains_without_gradients = False
        self._notice_work()

    def notice_update(self) -> None:
        if self._quiet and not (self._has_worked or self._blocks):
            self._trains_without_gradients = True
            self._training_data.add(self._fetched)
        self._notice_work()

    def _notice_work(self) -> None:
        if not self._blocks:
            self._thread = threading.get_ident()
            if self._since_ns is not None or self._is_put_off:
                self._end_evaluation()
            self._has_worked = True

    def notice_step_end(self) -> None:
        self._updates += 1
        self._has_worked = self._has_a_batch = False
        if self._habits:
            oldest = self._updates - HABIT_STEPS
            self._habits = {key: at for key, at in self._habits.items() if at >= oldest}
        self._quiet_before, self._quiet, self._is_trained = self._quiet, set(), {}

    def close(self) -> None:
        if self._since_ns is not None:
            self._send(EVALUATION, self._since_ns, self._last_sign_ns)
            self._since_ns = None

    def _is_followed(self) -> bool:
        instrument = self._instrument
        if threading.get_ident() != self._thread or instrument.process.is_helper:
            return False
        return instrument.is_recording or self._is_put_off

    def _is_evaluated(self, module: Any, is_training: bool) -> bool:
        if id(module) not in self._is_trained and not is_training:
            self._is_trained[id(module)] = bool(self._cycle) and self._cycle.trains(module)
        if not is_training and self._is_trained[id(module)]:
            return True
        is_usual = id(module) in self._quiet_before or id(module) in self._habits
        is_in_a_step = self._has_worked or self._has_a_batch
        return bool(self._updates) and not (is_usual or is_in_a_step)

    def _is_in_eval_mode(self) -> bool:
        return (model := self._model()) is not None and not _is_training(model)

    def _evaluate(self) -> None:
        self._last_sign_ns = now_ns = monotonic_ns()
        if self._since_ns is None:
            self._since_ns = now_ns
            self._put_off()
        elif now_ns - self._since_ns > PIECE_NS:
            since_ns, self._since_ns = self._since_ns, now_ns
            self._send(EVALUATION, since_ns, now_ns)

    def _end_evaluation(self) -> None:
        """It lasts while the model is in eval mode, as metrics follow the last call."""
        if (since_ns := self._since_ns) is not None:
            end_ns = monotonic_ns() if self._is_in_eval_mode() else self._last_sign_ns
            self._since_ns = None
            self._send(EVALUATION, since_ns, end_ns)
            self._resume(end_ns)
        self._resume(None)

    def _put_off(self) -> None:
        self._native_thread = threading.get_native_id()
        if not (self._has_worked or self._is_put_off or self._instrument.steps.are_marked):
            self._on_put_off()
            self._is_put_off = True
            self._instrument.steps.found.put_off()

    def _resume(self, began_ns: int | None) -> None:
        if self._is_put_off:
            self._instrument.steps.found.resume(began_ns)
            self._is_put_off = False
            self._on_resume()

    def _send(self, name: str, start_ns: int, end_ns: int) -> None:
        """Afterwards, as its end is known only later. So it is no span's parent."""
        if self._instrument.is_recording:
            columns = {"start_ns": start_ns, "duration_ns": end_ns - start_ns, "self_ns": 0}
            columns |= {"thread": self._native_thread, "step": self._instrument.steps.current}
            rows = {column: [value] for column, value in columns.items()}
            self._instrument.spans.add([Meaning(name, "range")], rows | {"label": [0]})


def _is_training(module: Any) -> bool:
    """A module that TorchScript has frozen has no mode, and is for inference."""
    return bool(getattr(module, "training", False))
