"""Swaps `Span`'s two methods for their C versions, which an install with a compiler has.

Only a job that records gets them: torch.compile can trace the Python ones, and not these.
"""

import contextlib
import importlib

from collector.client.span import Span

_NAMES = ("__enter__", "__exit__")
_PYTHON = tuple(getattr(Span, name) for name in _NAMES)


def use_compiled(recorder: type, writer: type) -> None:
    """Does nothing if the methods were swapped or wrapped before."""
    if Span.__enter__ is _PYTHON[0]:
        with contextlib.suppress(ImportError):
            module = importlib.import_module("collector.client._compiled_span")
            _use(module.methods(Span, recorder, writer, *_PYTHON))


def use_python() -> None:
    _use(_PYTHON)


def _use(methods: tuple[object, ...]) -> None:
    for name, method in zip(_NAMES, methods, strict=True):
        setattr(Span, name, method)
