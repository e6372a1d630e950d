"""What a module is given, or can reach: it looks into objects, and runs none of the job's code."""

import collections
import contextlib
import enum
import math
import sys
import types
from collections.abc import Iterable
from typing import Any

import attrs
import numpy as np
import torch

from collector.frameworks.pytorch.operators.calls import MAX_DEPTH, Tensors

# How much is read inside objects. A batch may refer to its whole dataset.
MAX_VALUES = 20_000
MAX_ELEMENTS = 1 << 26

_NO_FLOATS = (type(None), int, str, bytes, range, slice, enum.Enum, torch.dtype, torch.device)
_LIBRARIES = {"torch", "numpy", "collector", *sys.stdlib_module_names} - {"__main__"}

_Items = Iterable[tuple[Any, Any]]


@attrs.define
class Contents:
    """Keys are as in `Call`."""

    tensors: Tensors = attrs.field(factory=dict)
    arrays: list[Any] = attrs.field(factory=list)  # numpy's, of floats
    has_bad_number: bool = False
    has_opaque: bool = False  # something could not be looked into
    is_cut_short: bool = False

    def arrays_are_finite(self) -> bool:
        return all(each.size <= MAX_ELEMENTS and np.isfinite(each).all() for each in self.arrays)


def contents_of(value: Any, *, through_code: bool = False) -> Contents:
    """`through_code`: also in modules, and in the globals and closures that functions name."""
    contents, seen, values, elements = Contents(), set[int](), 0, 0
    pending = collections.deque([("", value, 0, False)])
    while pending:
        key, each, depth, is_in_an_object = pending.popleft()
        kind = type(each)  # `isinstance` would ask the object for its `__class__`
        if issubclass(kind, torch.Tensor):
            elements += torch.Tensor.numel(each) * (is_in_an_object and not through_code)
            if is_in_an_object and elements > MAX_ELEMENTS:
                contents.is_cut_short = True
            else:
                contents.tensors[key or "0"] = each
        elif issubclass(kind, float):
            contents.has_bad_number |= math.isnan(each) or float.__eq__(each, math.inf)
        elif issubclass(kind, np.ndarray | np.generic):
            array = np.asarray(each)
            contents.arrays += [array] * (array.dtype.kind in "fc")
            contents.has_opaque |= array.dtype.kind in "OV"
        elif not (issubclass(kind, _NO_FLOATS) or id(each) in seen):
            if (items := _in_container(each)) is None:
                seen.add(id(each))
                items, is_in_an_object = _in_object(each, through_code), True
            if items is None or depth > MAX_DEPTH * (1 + through_code):
                contents.has_opaque = True
                continue
            for place, item in items:
                if is_in_an_object and (values := values + 1) > MAX_VALUES:
                    contents.is_cut_short = True
                    break
                inner = f"{key}.{place}" if key else str(place)
                pending.append((inner, item, depth + 1, is_in_an_object))
    return contents


def _in_container(value: Any) -> _Items | None:
    for base in (list, tuple, collections.deque):
        if issubclass(type(value), base):
            return enumerate(base.__iter__(value))
    if issubclass(type(value), collections.UserDict):
        value = (_attributes(value) or {}).get("data")
    return dict.items(value) if issubclass(type(value), dict) else None


def _in_object(value: Any, through_code: bool) -> _Items | None:
    kind = type(value)
    if kind is types.FunctionType:
        return _named_by(value) if through_code else None
    if issubclass(kind, torch.nn.Module):
        if not through_code:
            return None
        methods = [vars(each).get("forward") for each in kind.__mro__]
        own = (_attributes(value) or {}).items()
        return [*((n, each) for n, each in own if "_hook" not in n), *enumerate(methods)]
    # A class that is written in C, or has slots, holds more than its `__dict__` shows.
    is_plain = not any(
        "__new__" in vars(each) or vars(each).get("__slots__") for each in kind.__mro__[:-1]
    )
    attributes = _attributes(value) if is_plain or kind is types.SimpleNamespace else None
    return None if attributes is None else list(attributes.items())


def _attributes(value: Any) -> dict[str, Any] | None:
    slot = next((vars(n)["__dict__"] for n in type(value).__mro__ if "__dict__" in vars(n)), None)
    is_pythons = type(slot) in (types.GetSetDescriptorType, types.MemberDescriptorType)
    return slot.__get__(value) if slot is not None and is_pythons else None


def _named_by(function: types.FunctionType) -> _Items:
    if _is_a_library(function.__globals__):
        return
    names = function.__code__.co_names
    for name in names:
        value = function.__globals__.get(name)
        if type(value) is not types.ModuleType:
            yield name, value
        elif not _is_a_library(vars(value)):
            yield from ((f"{name}.{each}", vars(value).get(each)) for each in names)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it is empty
            yield name, cell.cell_contents


def _is_a_library(names: dict[str, Any]) -> bool:
    return str(names.get("__name__")).partition(".")[0] in _LIBRARIES
