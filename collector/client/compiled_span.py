"""Swaps `Span`'s two methods for their C versions, which an install with a compiler has.

A job with torch keeps the Python ones: torch.compile fails on a span that was made outside the
compiled function, if its methods are in C.
"""

import contextlib
import importlib
import sys

from collector.client.span import Span

_NAMES = ("__enter__", "__exit__")
_PYTHON = tuple(getattr(Span, name) for name in _NAMES)


def use_compiled(recorder: type, writer: type) -> None:
    """Does nothing if the methods were swapped or wrapped before."""
    if Span.__enter__ is _PYTHON[0] and "torch" not in sys.modules:
        with contextlib.suppress(ImportError):
            module = importlib.import_module("collector.client._compiled_span")
            _use(module.methods(Span, recorder, writer, *_PYTHON))


def use_python() -> None:
    _use(_PYTHON)


def _use(methods: tuple[object, ...]) -> None:
    for name, method in zip(_NAMES, methods, strict=True):
        setattr(Span, name, method)
