"""Module spans, from a wrapper around `nn.Module.__call__`.

Module hooks would break compiled graphs, or turn off fast paths and pickling.
"""

import functools
import sys
import threading
from collections.abc import Callable
from time import monotonic_ns
from typing import Any, Protocol

import torch

from collector.client.recorder import Recorder
from collector.pytorch.checking import TensorChecker
from collector.pytorch.hooks import Leave, safely, untraced, wrapped
from collector.pytorch.module_names import ModuleNames
from collector.pytorch.native import NativeObserver

NAMES = ModuleNames()

# What the wrapper reads. It runs for every module, so it reads no more than it must.
_spans: "ModuleSpans | None" = None  # None while there is nothing to do
_never = untraced(lambda module: False)
_begin: Callable[[object], bool] = _never
_end: Callable[[object], bool] = _begin


class Listener(Protocol):
    def before_call(self) -> None:
        """An outermost module is about to run."""

    def after_call(self) -> None: ...


class _Thread(threading.local):
    in_module = False


class ModuleSpans:
    def __init__(
        self, recorder: Recorder, observer: object, listener: Listener, checker: TensorChecker
    ) -> None:
        self._checker = checker
        self._recorder = recorder
        self._native = observer if isinstance(observer, NativeObserver) else None
        self._listener = listener
        self._thread = _Thread()

    def switch(self, *, on: bool) -> None:
        global _spans, _begin, _end
        _spans = self if on else None
        if self._native is not None:
            _begin = _never if self._checker.follows_modules else self._native.begin_module
            _end = self._native.end_module

    def enter(self, module: Any, arguments: tuple[Any, ...]) -> Leave:
        """For an outermost module, and for one that native code does not know."""
        recorder, is_outermost = self._recorder, not self._thread.in_module
        if is_outermost:
            self._listener.before_call()
            self._set_inside(True)
        frame, finish = None, None
        if recorder.gate.admits(recorder.step):
            path = NAMES.of(module)
            if self._native is not None and not is_outermost:
                self._native.name_module(module, path)
            frame = recorder.begin(path, "module", details=(type(module).__name__,))
            if self._checker.follows_modules or (is_outermost and self._checker.is_on):
                finish = safely(self._checker.enter_module, module, path, arguments, is_outermost)

        def leave(result: object) -> None:
            if result is None:
                _note_raised(sys.exc_info()[1])
            if finish is not None:
                safely(finish, result)
            if frame is not None:
                recorder.end(frame, monotonic_ns())
            if is_outermost:
                self._set_inside(False)
                self._listener.after_call()

        return leave

    def _set_inside(self, is_inside: bool) -> None:
        self._thread.in_module = is_inside
        if self._native is not None:
            self._native.set_in_module(is_inside)


@untraced
def _note_raised(error: BaseException | None) -> None:
    if _spans is not None and error is not None:
        _spans._recorder.note_raised(error)


def patch() -> None:
    original = torch.nn.Module.__call__

    def enter(given: tuple[Any, ...], keywords: dict[str, Any]) -> Leave | None:
        return None if _spans is None else _spans.enter(given[0], (*given[1:], keywords))

    in_python = wrapped(original, enter)
    is_traced = torch.compiler.is_dynamo_compiling

    @functools.wraps(original)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_traced() or _spans is None:
            return original(self, *args, **kwargs)
        if not _begin(self):
            return in_python(self, *args, **kwargs)
        try:
            return original(self, *args, **kwargs)
        except BaseException as error:
            _note_raised(error)
            raise
        finally:
            _end(self)

    torch.nn.Module.__call__ = untraced(call, with_callees=False)
    NAMES.on_change = NativeObserver.forget_module
