"""Notes which line of the job has made a setting that can slow it, and times anomaly mode."""

import functools
import json
import os
import re
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from collector.client.instrument import Instrument
from collector.frameworks.boot._collector_imports import when_imported
from collector.frameworks.pytorch.hooks import Exits, replace, safely, wrapped
from collector.vocabulary.names import (
    AFFINITY,
    ANOMALY_MODE,
    CUDNN_BENCHMARK,
    OWN_FOLDERS,
    SET_AT,
    THREADS,
)
from collector.vocabulary.python_files import is_installed, is_machinery

MAX_TOLD = 32
_LIGHTNING = ("lightning.pytorch", "pytorch_lightning")
_OURS = re.compile(OWN_FOLDERS)

Place = tuple[str, int, str]  # a file, a line and a function

# By setting. A forked process has its parent's settings, and so it has these too.
_places: dict[str, Place] = {}


class SettingLines:
    """Tells one instrument of each place that is new."""

    def __init__(self, instrument: Instrument) -> None:
        self._instrument = instrument
        self._told: dict[str, Place] = {}
        self._count = 0

    def tell(self) -> None:
        instrument = self._instrument
        if self._told == _places or self._count >= MAX_TOLD or instrument.options.lines != "on":
            return
        new, self._told = _places.items() - self._told.items(), dict(_places)
        for setting, (file, line, function) in new:
            if setting == AFFINITY or not instrument.process.is_helper:
                self._count += 1
                instrument.keep_source_line(file, line)
                place = {"setting": setting, "file": file, "line": line, "function": function}
                instrument.add_fact(SET_AT, json.dumps(place))


def install(on_stack: Callable[[Exits], None]) -> None:
    """`on_stack` is a hook for each Python stack that anomaly mode takes."""

    def anomaly_mode(*_: object) -> None:
        if torch.is_anomaly_enabled() and (caller := _caller()):
            _watch_stacks(on_stack)
            # Lightning turns it on far from the line that has asked for it.
            if not (ANOMALY_MODE in _places and _is_lightnings(caller)):
                _note(ANOMALY_MODE)

    def trainer(made: object = None, *_: object) -> None:
        if getattr(made, "__dict__", {}).get("_detect_anomaly"):
            _note(ANOMALY_MODE)

    def flag(which: object = None, *_: object) -> None:
        cudnn = torch.backends.cudnn
        if which is vars(type(cudnn)).get("benchmark") and cudnn.benchmark:
            _note(CUDNN_BENCHMARK)

    def threads(*_: object) -> None:
        if torch.get_num_threads() > 1:
            _note(THREADS)

    def affinity(*_: object) -> None:
        if len(os.sched_getaffinity(0)) == 1:
            _note(AFFINITY)

    _after(torch.autograd.set_detect_anomaly, "__init__", anomaly_mode)
    _after(torch.autograd.detect_anomaly, "__enter__", anomaly_mode)
    _after(torch.backends.ContextProp, "__set__", flag)
    _after(torch, "set_num_threads", threads)
    _after(os, "sched_setaffinity", affinity)
    for package in _LIGHTNING:
        when_imported(
            f"{package}.trainer.setup",
            lambda module: safely(_after, module, "_init_debugging_flags", trainer),
        )
    if torch.is_anomaly_enabled():
        _watch_stacks(on_stack)


def _after(owner: object, name: str, listener: Callable[..., None]) -> None:
    """Has `listener` called with the arguments of each call that has worked, once it is over."""

    def hook(exits: Exits, given: tuple[Any, ...], _: object) -> None:
        exits.append(lambda: None if exits.error else listener(*given))

    if hasattr(owner, name):
        replace(owner, name, wrapped(getattr(owner, name), hook))


@functools.cache
def _watch_stacks(on_stack: Callable[[Exits], None]) -> None:
    """Autograd calls this function for each node. Other jobs keep it as it is."""
    import torch.fx.traceback

    def hook(exits: Exits, *_: object) -> None:
        def hide_wrapper() -> None:
            if exits.result and _OURS.search(exits.result[-1].partition("\n")[0]):
                del exits.result[-1]

        exits.append(hide_wrapper)
        on_stack(exits)

    replace(torch.fx.traceback, "format_stack", wrapped(torch.fx.traceback.format_stack, hook))


def _caller() -> FrameType | None:
    """Of the wrapped function. None if that is torch, whose compiler makes such settings too."""
    stack_frame: FrameType | None = sys._getframe()
    while stack_frame is not None and _OURS.search(stack_frame.f_code.co_filename):
        stack_frame = stack_frame.f_back
    return None if stack_frame and is_machinery(stack_frame.f_code.co_filename) else stack_frame


def _is_lightnings(stack_frame: FrameType) -> bool:
    return str(stack_frame.f_globals.get("__name__")).startswith(_LIGHTNING)


def _note(setting: str) -> None:
    """Keeps the user's innermost line, or else that of the package which has made the call."""
    stack_frame = first = _caller()
    while stack_frame is not None and _is_foreign(stack_frame.f_code.co_filename):
        stack_frame = stack_frame.f_back
    if chosen := stack_frame or first:
        _places[setting] = chosen.f_code.co_filename, chosen.f_lineno, chosen.f_code.co_name


def _is_foreign(file: str) -> bool:
    return is_machinery(file) or is_installed(file)
