"""Starts and stops the recording of torch in this process."""

import atexit
import functools
import gc
import os
import sys

import torch

from collector.client import client
from collector.client.callbacks import callback
from collector.client.recorder import Recorder
from collector.client.warn import warn_once
from collector.protocol.packets import Note
from collector.pytorch import patches
from collector.pytorch.build import BuildError
from collector.pytorch.dispatch import DispatchObserver
from collector.pytorch.hooks import safely
from collector.pytorch.native import NativeObserver
from collector.pytorch.tracker import Tracker

_FALLBACK_VARIABLE = "COLLECTOR_FALLBACK"  # why the parent has no observer, which it has said
# Processes of torch's own that start jobs or compile for them.
_NOT_JOBS = ("torchrun", "torch.distributed.run", "torch.distributed.launch")


def attach_to_job() -> None:
    """Under `collector run`, as soon as torch is imported."""
    words = sys.orig_argv[1:3]
    is_tool = any(os.path.basename(w) in _NOT_JOBS or "/compile_worker/" in w for w in words)
    if not is_tool and patches.tracker is None and (recorder := client.ambient._active()):
        attach(recorder, [])


def attach(recorder: Recorder, optimizers: list[object]) -> Tracker:
    """Takes over from the tracker before, if there is one."""
    suspend()
    _install()
    observer: NativeObserver | DispatchObserver
    try:
        observer = NativeObserver(recorder)
    except BuildError as error:
        text = f"operators are recorded by a Python hook, which is slower and sees fewer: {error}."
        recorder.send(Note(text=text))
        if os.environ.get(_FALLBACK_VARIABLE) != text and os.environ.get("LOCAL_RANK", "0") == "0":
            warn_once("fallback", text)
        os.environ[_FALLBACK_VARIABLE] = text
        observer = DispatchObserver(recorder)
    for optimizer in optimizers:
        patches.watch_optimizer(optimizer)
    tracker = Tracker(recorder, observer, optimizers)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        patches.learn_rank(tracker, torch.distributed.get_rank())
    resume(tracker)
    return tracker


def suspend() -> Tracker | None:
    tracker, patches.tracker = patches.tracker, None
    if tracker is not None:
        tracker.suspend()
    return tracker


def resume(tracker: Tracker) -> None:
    patches.tracker = tracker
    tracker.resume()


def detach() -> None:
    if (tracker := suspend()) is not None:
        safely(tracker.close)


def live_optimizers() -> list[object]:
    return [each for each in gc.get_objects() if issubclass(type(each), torch.optim.Optimizer)]


@functools.cache
def _install() -> None:
    patches.install()
    atexit.register(detach)
    os.register_at_fork(after_in_child=callback(lambda: safely(_after_fork), repeats=False))


def _after_fork() -> None:
    parent, patches.tracker = patches.tracker, None
    if parent is not None and (recorder := client.ambient._active()):
        _inherited.append(parent)  # spans that were open at the fork still point into its memory
        attach(recorder, [])


_inherited: list[Tracker] = []
