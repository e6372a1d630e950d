"""A block in which the collector's own operators leave no trace on the job."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from collector.client.instrument import (
    Block,
)

_GUARDS = ("DisableTorchFunction", "_DisableTorchDispatch", "_DisableFuncTorch", "_DisableAutocast")


class Unseen(Block):
    """A block whose operators reach neither the observer, nor autograd, nor the job's modes.

    It uses only guards that are written in C: an interruption inside `torch.no_grad` would leave
    the job's gradients off.
    """

    def __init__(self, busy_depth: ctypes.c_int32, afterwards: Callable[[], None]) -> None:
        self._busy_depth = busy_depth
        self._depth_before = busy_depth.value
        self._had_gradients = torch.is_grad_enabled()
        self._afterwards = afterwards
        self._entered: list[Any] = []

    def _begin(self) -> None:
        self._busy_depth.value += 1
        torch._C._set_grad_enabled(False)
        for name in _GUARDS:
            guard = getattr(torch._C, name)()
            self._entered += [guard]
            guard.__enter__()

    def _end(self, error: BaseException | None) -> None:
        while self._entered:
            guard = self._entered[-1]
            del self._entered[-1]
            guard.__exit__(None, None, None)
        torch._C._set_grad_enabled(self._had_gradients)
        self._busy_depth.value = self._depth_before
        self._afterwards()
