"""Counts the padding in a few of a job's batches. Only those counts leave the process.

It reads the memory of plain tensors on the host. So it runs no operator and none of the job's
code, and never waits for a device. A device's batch is counted as its DataLoader hands it over.
"""

import collections
import ctypes
import itertools
from time import monotonic_ns
from typing import Any

import numpy as np
import torch

from collector.client.instrument import Instrument, ignoring
from collector.frameworks.pytorch.hooks import Exits
from collector.intervals import Mask
from collector.vocabulary.kinds import NONE

GROWTH = 1.25  # of the calls so far, until the next count: some fifty in a million calls
TRIES = 4  # calls in a row, as a step may call several models
MAX_ELEMENTS, MAX_ITEMS, MAX_MODULES = 1 << 20, 32, 64
IGNORED_LABEL = -100
_TRUE_IS_PADDING = ("src_key_padding_mask", "key_padding_mask", "tgt_key_padding_mask")
_DTYPES = {
    getattr(torch, name): np.dtype(name)
    for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "float32")
}


class Schedule:
    """Which calls are looked at. `left` is counted down at each, and one is due below zero."""

    __slots__ = ("_calls", "left")

    def __init__(self) -> None:
        self.left = self._calls = 0

    def looked(self, has_counted: bool) -> None:
        if has_counted or -self.left >= TRIES:
            self._calls -= self.left
            self.left = int(self._calls * (GROWTH - 1))
            self._calls += self.left


class Padding:
    """Sends rows of the table `padding`."""

    def __init__(self, instrument: Instrument) -> None:
        self.calls, self._fetches = Schedule(), Schedule()
        self._instrument = instrument
        self._padding_id: int | None = None  # of the last model that had one

    def before_call(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Of an outermost module, when `calls` says that one is due."""
        padding_id = _padding_id(model)
        self._padding_id = self._padding_id if padding_id is None else padding_id
        self._look(self.calls, (*args, kwargs), padding_id)

    def fetch(self, exits: Exits) -> None:
        self._fetches.left -= 1
        if self._fetches.left < 0:
            exits.append(lambda: self._look(self._fetches, exits.result, self._padding_id))

    def _look(self, schedule: Schedule, batch: object, padding_id: int | None) -> None:
        instrument, counts = self._instrument, None
        try:
            if instrument.is_recording and not torch._C._get_tracing_state():
                with torch._C.DisableTorchFunction():
                    counts = counts_in(batch, padding_id)
        finally:
            schedule.looked(counts is not None)
        if counts is not None:
            step = None if instrument.steps.current == NONE else instrument.steps.current
            instrument.add_row("padding", time_ns=monotonic_ns(), step=step, **counts)


def counts_in(batch: object, padding_id: int | None) -> dict[str, Any] | None:
    """By the best sign that it has: a mask, then a padding id, then labels that are ignored."""
    named, unnamed = _tensors_in(batch)
    if (mask := _array(named.get("attention_mask"))) is not None:
        # One that is added to the scores has 0 for a token.
        return _counts("attention_mask", mask > 0) if mask.min() >= 0 else None
    for name in _TRUE_IS_PADDING:
        if (mask := _array(named.get(name))) is not None:
            return _counts(name, mask == 0)
    ids = _array(named.get("input_ids", next(iter(unnamed), None)))
    if ids is None or ids.dtype.kind != "i":
        return None
    if padding_id is not None and (ids == padding_id).any():
        return _counts("padding_idx", ids != padding_id)
    labels = _array(named.get("labels"))
    if labels is None or labels.shape != ids.shape:
        return None if padding_id is None else _counts("padding_idx", ids != padding_id)
    # A prompt's labels are ignored too. Padding comes last, and repeats one id.
    is_real = (labels != IGNORED_LABEL) | (ids != ids[:, -1:])
    return _counts("labels", np.logical_or.accumulate(is_real[:, ::-1], axis=1)[:, ::-1])


def _counts(source: str, is_real: Mask) -> dict[str, Any] | None:
    """A sequence runs from its first token to its last, as no fix takes out what lies between."""
    sequences, width = is_real.shape
    lengths = (width - is_real.argmax(1) - is_real[:, ::-1].argmax(1)) * is_real.any(1)
    if not lengths.any():
        return None
    sizes = {"sequences": sequences, "width": width, "longest": int(lengths.max())}
    return {"source": source, "tokens": int(lengths.sum()), **sizes}


def _tensors_in(batch: object) -> tuple[dict[str, Any], list[Any]]:
    """Among its first items: those under a key, and the others."""
    named: dict[str, Any] = {}
    unnamed, items = [], [batch]
    for item in itertools.islice(items, MAX_ITEMS):
        kind = type(item)
        if issubclass(kind, torch.Tensor):
            unnamed.append(item)
        elif kind in (list, tuple):
            items += item[:MAX_ITEMS]  # type: ignore[index]
        elif issubclass(kind, dict):
            pairs = itertools.islice(dict.items(item), MAX_ITEMS)  # type: ignore[arg-type, var-annotated]
            named |= {key: value for key, value in pairs if type(key) is str}
        elif issubclass(kind, collections.UserDict):  # as transformers' tokenizers give
            items.append(object.__getattribute__(item, "__dict__").get("data"))
    return named, unnamed


def _array(tensor: Any) -> np.ndarray | None:
    """A view of a plain matrix on the host. `Tensor.numpy` would forbid the job to resize it."""
    if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.dtype not in _DTYPES:
        return None
    with ignoring(RuntimeError, ValueError):  # it is sparse or nested, or a transform's stand-in
        is_readable = tensor.dim() == 2 and 0 < tensor.numel() <= MAX_ELEMENTS
        if is_readable and tensor.data_ptr():
            dtype = _DTYPES[tensor.dtype]
            size = tensor.untyped_storage().nbytes() - tensor.storage_offset() * dtype.itemsize
            memory = (ctypes.c_char * size).from_address(tensor.data_ptr())
            strides = [each * dtype.itemsize for each in tensor.stride()]
            return np.ndarray(tuple(tensor.shape), dtype, memory, strides=strides)
    return None


def _padding_id(model: Any) -> int | None:
    """That of the first embedding near the top of a model."""
    modules = [model]
    for module in itertools.islice(modules, MAX_MODULES):
        fields = object.__getattribute__(module, "__dict__")
        if issubclass(type(module), torch.nn.Embedding):
            return padding_id if type(padding_id := fields.get("padding_idx")) is int else None
        if type(children := fields.get("_modules")) in (dict, collections.OrderedDict):
            modules += (n for n in itertools.islice(children.values(), MAX_ITEMS) if n is not None)
    return None
