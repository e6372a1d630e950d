"""Module spans, from a wrapper around `nn.Module.__call__`.

Module hooks would break compiled graphs, or turn off fast paths and pickling.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, Protocol

import torch

from collector.client.frame import new_frame
from collector.client.recorder import Recorder
from collector.pytorch.checking import TensorChecker
from collector.pytorch.hooks import Exits, safely, untraced, wrapped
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

    def enter(self, exits: Exits, module: Any, arguments: tuple[Any, ...]) -> None:
        """For an outermost module, and for one that native code does not know."""
        recorder, is_outermost = self._recorder, not self._thread.in_module
        if is_outermost:
            self._listener.before_call()
            exits.append(self._leave_outermost)
            self._set_inside(True)
        if not recorder.gate.admits(recorder.step):
            return
        path = NAMES.of(module)
        if self._native is not None and not is_outermost:
            self._native.name_module(module, path)
        frame = new_frame(recorder)
        exits.append(lambda: recorder.end(frame, exits.error))
        recorder.begin(frame, path, "module", details=(type(module).__name__,))
        if self._checker.follows_modules or (is_outermost and self._checker.is_on):
            safely(self._checker.enter_module, exits, module, path, arguments, is_outermost)

    def _leave_outermost(self) -> None:
        self._set_inside(False)
        self._listener.after_call()

    def _set_inside(self, is_inside: bool) -> None:
        self._thread.in_module = is_inside
        if self._native is not None:
            self._native.set_in_module(is_inside)


@untraced
def _note_raised(error: BaseException) -> None:
    if _spans is not None:
        safely(_spans._recorder.note_raised, error)


def patch() -> None:
    original = torch.nn.Module.__call__

    def enter(exits: Exits, given: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if _spans is not None:
            _spans.enter(exits, given[0], (*given[1:], keywords))

    in_python = wrapped(original, enter)
    is_traced = torch.compiler.is_dynamo_compiling

    @functools.wraps(original)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_traced():
            return original(self, *args, **kwargs)
        may_be_open = _spans is not None  # until `_begin` has answered, which a handler may prevent
        try:
            may_be_open = may_be_open and _begin(self)
            if may_be_open or _spans is None:
                return original(self, *args, **kwargs)
            return in_python(self, *args, **kwargs)
        except BaseException as error:
            error.__traceback__ = error.__traceback__.tb_next  # type: ignore[union-attr]
            if may_be_open:
                _note_raised(error)
            raise  # which does not add this frame again
        finally:
            if may_be_open:
                _end(self)

    torch.nn.Module.__call__ = untraced(call, with_callees=False)
    NAMES.on_change = NativeObserver.forget_module
