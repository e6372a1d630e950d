"""Which of a loader's batches a step has worked on.

When a batch is fetched does not tell: accelerate's loader, and so transformers' Trainer, reads one
ahead. So a batch waits until a module is given some of its values.
"""

import functools
import pickle

import attrs

from collector.frameworks.pytorch.operators.calls import Tensors, copies

MAX_TENSORS = 256  # of the batches that wait, and again of a step's
MAX_AGE = 2  # a batch that is read ahead between marked steps is used in the second after it
MAX_WAITING_BYTES = 256 << 20  # a job may fetch thousands that no module gets
SAMPLED_VALUES = 256


@attrs.define(eq=False, slots=False)
class _Batch:
    """Copies of a batch's tensors."""

    tensors: Tensors
    is_in_a_step: bool
    age: int = 0  # how many steps have begun since it was fetched

    @property
    def is_of_this_step(self) -> bool:
        return self.is_in_a_step and not self.age

    @functools.cached_property
    def fingerprints(self) -> set[bytes]:
        return _fingerprints(self.tensors)


class StepBatches:
    """The current step's batches. In a job with no loader, those are its modules' inputs."""

    def __init__(self) -> None:
        self._has_loader = False
        self._waiting: list[_Batch] = []
        self._used: list[_Batch] = []
        self._unmatched: list[_Batch] = []  # a model's inputs that are in no batch

    def begin_step(self) -> None:
        self.forget_used()
        for each in self._waiting:
            each.age += 1
        self._waiting = [each for each in self._waiting if each.age <= MAX_AGE]

    def forget_used(self) -> None:
        self._used, self._unmatched = [], []

    def fetch(self, batch: Tensors, *, is_in_a_step: bool) -> None:
        self._has_loader = True
        if not is_in_a_step:
            self.forget_used()
        # The newest stays, as it may have been read ahead.
        while len(self._waiting) > 1 and self._is_too_full_for(batch):
            del self._waiting[0]
        _add(self._waiting, batch, is_in_a_step)

    def _is_too_full_for(self, batch: Tensors) -> bool:
        size = sum(tensor.nbytes for each in self._waiting for tensor in each.tensors.values())
        return size > MAX_WAITING_BYTES or not _has_room(self._waiting, batch)

    def give(self, inputs: Tensors, *, is_in_a_step: bool, is_model: bool) -> None:
        """An outermost module is called."""
        if not self._has_loader:
            if not is_in_a_step:
                self.forget_used()
            _add(self._used, inputs, is_in_a_step)
        elif inputs and (self._waiting or not self._used):
            found = self._source_of(inputs)
            if found is None and is_model:
                _add(self._unmatched, inputs, is_in_a_step)
            elif found is not None and found in self._waiting:
                self._waiting.remove(found)
                if _has_room(self._used, found.tensors):
                    self._used.append(found)

    def _source_of(self, inputs: Tensors) -> _Batch | None:
        if not self._waiting:
            return None
        first = self._waiting[0]
        if len(self._waiting) == 1 and first.is_of_this_step and not self._used:
            return first  # most loops, which so never wait for a device here
        given = _fingerprints(inputs)
        shared = {each: len(given & each.fingerprints) for each in self._waiting + self._used}
        most = max(shared.values())
        best, *rivals = (each for each, count in shared.items() if count == most)
        # A mask that is alike in many batches tells nothing. Of equal batches, the oldest is next.
        is_clear = all(each.fingerprints == best.fingerprints for each in rivals)
        return best if most and is_clear else None

    def tensors(self) -> Tensors:
        batches = self._used
        if self._unmatched or not batches:
            batches = batches + self._fetched_for_this_step()
        return _numbered("batch", batches) | _numbered("model_input", self._unmatched)

    def _fetched_for_this_step(self) -> list[_Batch]:
        """A job that marks its steps may fetch just before each."""
        inside = [each for each in self._waiting if each.is_of_this_step]
        before = [each for each in self._waiting if not each.is_in_a_step and each.age <= 1]
        return inside if inside or self._used else before[-1:]


def _add(batches: list[_Batch], tensors: Tensors, is_in_a_step: bool) -> None:
    if tensors and _has_room(batches, tensors):
        batches.append(_Batch(copies(tensors), is_in_a_step))


def _has_room(batches: list[_Batch], tensors: Tensors) -> bool:
    return sum(len(each.tensors) for each in batches) + len(tensors) <= MAX_TENSORS


def _fingerprints(tensors: Tensors) -> set[bytes]:
    """Some values of each, which stay as they are when it is reshaped or moved to a device."""
    rows = (each.detach().reshape(-1) for each in tensors.values() if each.numel())
    # As bytes, a NaN equals itself.
    return {pickle.dumps(row[:: len(row) // SAMPLED_VALUES + 1].tolist()) for row in rows}


def _numbered(prefix: str, batches: list[_Batch]) -> Tensors:
    return {
        f"{prefix}.{number}.{key}": tensor
        for number, batch in enumerate(batches)
        for key, tensor in batch.tensors.items()
    }
