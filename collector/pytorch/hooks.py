"""Wraps torch's functions so that neither `torch.compile` nor the job can tell."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from collector.client.warn import warn_once

F = TypeVar("F", bound=Callable[..., Any])
Leave = Callable[[Any], object]  # takes the result, or None if the call raised
Enter = Callable[[tuple[Any, ...], dict[str, Any]], Leave | None]

_is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", lambda: False)


def untraced(function: F, *, with_callees: bool = True) -> F:
    """Keeps dynamo from compiling a function that it meets between graphs. It imports no dynamo."""
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        strategy = frames._FrameExecStrategy(skip, skip if with_callees else default)
        frames.set_code_exec_strategy(function.__code__, strategy)
    else:
        frames.skip_code(function.__code__)
    return function


@untraced
def safely(function: Callable[..., Any], *arguments: object) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        warn_once("hook", f"part of the job is not recorded: a hook failed with {error!r:.300}")
        return None


def wrapped(original: Callable[..., Any], enter: Enter) -> Callable[..., Any]:
    """Calls `enter` with the arguments before each call, and what it returns after it."""

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if _is_compiling():  # all that dynamo sees of this function
            return original(*args, **kwargs)
        leave, result = safely(enter, args, kwargs), None
        if leave is None:
            return original(*args, **kwargs)
        try:
            return (result := original(*args, **kwargs))
        finally:
            safely(leave, result)

    return untraced(wrapper, with_callees=False)


def outside_graphs(function: Callable[..., Any], result: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which inside a compiled region does nothing and gives `result` instead."""
    untraced(function)

    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        return result(*args) if _is_compiling() else function(*args, **kwargs)

    return untraced(guarded)
