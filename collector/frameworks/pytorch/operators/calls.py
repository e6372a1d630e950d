"""One call of an operator, a module or a compiled graph, with its tensors."""

import collections
import dataclasses
from collections.abc import Iterable
from typing import Any, Protocol

import attrs
import torch

# What a listener wants to hear of, as in cpp/checks.h.
DUMPS, NOT_FINITE, COLLECTIVES, VIEWS = 1, 2, 4, 8
ANY_FLOATS = 16  # with NOT_FINITE: finite calls too, to learn that there is something to check
MAX_TENSORS = 2000  # of one side of a call; a dump holds 4,096
MAX_DEPTH = 4  # of nested containers

Tensors = dict[str, Any]


@attrs.define
class Call:
    """One call, with its tensors.

    Keys are an argument's number, and after a dot its place in a list or a dictionary.
    """

    name: str
    inputs: Tensors = attrs.field(factory=dict)  # as they were before the call
    outputs: Tensors = attrs.field(factory=dict)
    scalars: dict[str, float] = attrs.field(factory=dict)
    originals: Tensors = attrs.field(factory=dict)  # of those inputs that are copies
    spreads: bool = False  # a module with weights, in which one NaN becomes many
    tracks_gradients: bool = False

    def named(self) -> Tensors:
        sides = (("input", self.inputs), ("output", self.outputs))
        return {
            f"{side}.{key}": tensor
            for side, tensors in sides
            for key, tensor in list(tensors.items())[:MAX_TENSORS]
        }


class Listener(Protocol):
    """What an observer shows calls to. `wants` has a bit for each reason to."""

    @property
    def wants(self) -> int: ...

    def note_forward(self, name: str, sequence_number: int, thread: int) -> None:
        """An operator is about to make autograd nodes, from this number of its thread's on."""

    def take_call(self, call: Call, reasons: int) -> None: ...


def is_plain(value: object) -> bool:
    """Whether it is a dense tensor with data of its own."""
    if not isinstance(value, torch.Tensor):
        return False
    tensor: Any = value
    is_odd = (
        tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested or tensor.is_quantized
    )
    is_wrapper = torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
    if is_odd or is_wrapper or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return False
    # FSDP frees a parameter's memory and leaves its shape.
    return not tensor._is_zerotensor() and bool(
        tensor.untyped_storage().size() or not tensor.numel()
    )


def tensors_in(value: Any, key: str = "") -> Tensors:
    """The plain ones of `all_tensors_in`."""
    return {place: each for place, each in all_tensors_in(value, key).items() if is_plain(each)}


def all_tensors_in(value: Any, key: str = "", depth: int = 0) -> Tensors:
    """The tensors in nested lists, tuples, dictionaries and dataclasses. A lone one's key is 0."""
    if isinstance(value, torch.Tensor):
        return {key or "0": value}
    found: Tensors = {}
    for place, each in _items(value) if depth <= MAX_DEPTH else ():
        found |= all_tensors_in(each, f"{key}.{place}" if key else str(place), depth + 1)
    return found


def _items(value: Any) -> Iterable[tuple[Any, Any]]:
    """It runs none of the job's code, which a mapping of its own class could have."""
    if isinstance(value, list | tuple):
        return enumerate(value)
    if isinstance(value, collections.UserDict):  # as a tokenizer's batch is
        return value.data.items()
    if isinstance(value, dict):
        return value.items()
    if dataclasses.is_dataclass(type(value)):
        return getattr(value, "__dict__", {}).items()
    return ()


def copies(tensors: Tensors) -> Tensors:
    return {key: tensor.detach().clone() for key, tensor in tensors.items()}
