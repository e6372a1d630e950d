"""Gives each of Inductor's Triton kernels an operator, with its arguments' shapes, in a window.

Inductor does so itself only on the thread that has started torch's profiler, and ours is started
on a thread of its own. So its launcher is wrapped. Nothing that it compiles or launches changes.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from collector.client.instrument import ignoring

_LAUNCHERS = "torch._inductor.runtime.triton_heuristics"
_PREFIX = "triton_"  # `operators/cpp/labels.h` takes a range of such a name for an operator

_wrapped = contextlib.ExitStack()


def name_compiled_kernels(*, is_on: bool) -> None:
    """It imports nothing: a job that has not compiled has no such kernels."""
    _wrapped.close()
    launcher: Any = getattr(sys.modules.get(_LAUNCHERS), "CachingAutotuner", None)
    if is_on and hasattr(launcher, "run"):
        _wrapped.callback(setattr, launcher, "run", launcher.run)
        launcher.run = _named(launcher.run)


def _named(run: Callable[..., Any]) -> Callable[..., Any]:
    ranges: Any = torch._C._autograd

    @functools.wraps(run)
    def named(launcher: Any, *arguments: Any, **options: Any) -> Any:
        handle = None
        with ignoring(Exception):  # another release may keep the name elsewhere
            if (name := launcher.inductor_meta["kernel_name"]).startswith(_PREFIX):
                tensors = (each for each in arguments if isinstance(each, torch.Tensor))
                handle = ranges._record_function_with_args_enter(name, *tensors)
        try:
            return run(launcher, *arguments, **options)
        finally:
            if handle is not None:
                ranges._record_function_with_args_exit(handle)

    return named
