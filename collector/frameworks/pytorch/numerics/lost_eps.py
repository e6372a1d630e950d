"""Notices an `eps` that is too small for float16, and so leaves zeros where it was added."""

import re
from typing import Any

import torch

from collector.frameworks.pytorch.operators.calls import Call

LEAST_HALF = 2.0**-25  # anything smaller is rounded to zero. As in cpp/checks.h
_GUARDS = re.compile(r"aten::(_foreach_)?(add|clamp|clamp_min|clip|maximum)_?$")


def in_words(eps: float) -> str:
    return f"`eps` is {eps:g}, and that is 0 in float16."


class LostEps:
    """Remembers the zeros that the last such `eps` left."""

    def __init__(self) -> None:
        self._eps = 0.0
        self._zeros: list[Any] = []

    def notice(self, call: Call) -> None:
        halves = [each for each in call.outputs.values() if each.dtype == torch.float16]
        if not halves or not _GUARDS.match(call.name):
            return
        wrapped = (each.item() for each in call.inputs.values() if _is_python_number(each))
        for number in (*call.scalars.values(), *wrapped):
            if 0 < number <= LEAST_HALF:
                self._eps, self._zeros = number, [each == 0 for each in halves]

    def explain(self, call: Call) -> str:
        """If the call was given a tensor with just those zeros."""
        given = [each == 0 for each in call.inputs.values() if each.dtype == torch.float16]
        is_lost = any(_are_same(zeros, each) for zeros in self._zeros for each in given)
        return in_words(self._eps) if is_lost else ""


def _is_python_number(tensor: Any) -> bool:
    return bool(not tensor.dim() and tensor.dtype == torch.float64 and tensor.is_cpu)


def _are_same(zeros: Any, given: Any) -> bool:
    sizes = zip(reversed(zeros.shape), reversed(given.shape), strict=False)
    fits = zeros.dim() <= given.dim() and all(own in (1, its) for own, its in sizes)
    is_comparable = fits and zeros.device == given.device
    return bool(is_comparable and zeros.any() and torch.equal(zeros.expand_as(given), given))
