"""The places in torch that tell the tracker what the job is doing.

They are patched once and stay, as undoing them would make compiled code compile again. With no
tracker they only pass calls through.
"""

import functools
import gc
import os
from collections.abc import Callable
from typing import Any

import torch

from collector.client.compiled import use_python
from collector.client.identity import RANK_VARIABLE
from collector.client.span import Span, Step
from collector.pytorch import modules
from collector.pytorch.boot._collector_imports import when_imported
from collector.pytorch.hooks import Leave, outside_graphs, safely, untraced, wrapped
from collector.pytorch.tracker import Tracker

tracker: Tracker | None = None


def _hook(owner: object, name: str, enter: Callable[..., Leave | None], arguments: int = 0) -> None:
    """`enter` gets the tracker and the first few arguments."""

    def enter_tracker(given: tuple[Any, ...], keywords: dict[str, Any]) -> Leave | None:
        return (
            None if tracker is None else enter(tracker, *(*given, *keywords.values())[:arguments])
        )

    setattr(owner, name, wrapped(getattr(owner, name), enter_tracker))


@functools.cache
def install() -> None:
    for patch in (_modules, _optimizers, _waits, _ranks, _profilers, _own_spans):
        safely(patch)


def _modules() -> None:
    modules.patch()
    _hook(torch.autograd, "_engine_run_backward", Tracker.backward, 1)
    when_imported(
        "torch._inductor.output_code",
        lambda module: safely(_hook, module.CompiledFxGraph, "__call__", Tracker.graph, 2),
    )

    def adopt(parent: Any, _: str, child: Any) -> None:
        if child is not None:
            safely(modules.NAMES.adopt, parent, child)

    hook = outside_graphs(adopt, lambda *_: None)
    torch.nn.modules.module.register_module_module_registration_hook(hook)


def _optimizers() -> None:
    def construct(tracker: Tracker, optimizer: object) -> Leave:
        def leave(_: object) -> None:
            tracker.add_optimizer(optimizer)
            watch_optimizer(optimizer)

        return leave

    _hook(torch.optim.Optimizer, "__init__", construct, 1)
    _hook(torch.amp.GradScaler, "_maybe_opt_step", lambda tracker, s, o: tracker.update(o, s), 2)
    _hook(torch.amp.GradScaler, "scale", Tracker.scale, 2)


def watch_optimizer(optimizer: object) -> None:
    """Wraps its class's `step` outside torch's own range, so that a step ends after that."""
    cls: Any = type(optimizer)
    if not hasattr(cls.step, "_is_watched") and hasattr(cls.step, "hooked"):
        _hook(cls, "step", Tracker.update, 1)
        cls.step._is_watched = True


def _waits() -> None:
    _hook(torch.utils.data.DataLoader, "__iter__", Tracker.data)
    _hook(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", Tracker.batch)

    def serve_data(tracker: Tracker) -> None:
        tracker.recorder.become_helper()
        tracker.recorder.add_row("facts", name="role", value="data worker")

    _hook(torch.utils.data._utils.worker, "_worker_loop", serve_data)

    @untraced
    def on_collection(phase: str, _: object) -> None:
        if tracker is not None:
            begin = functools.partial(tracker.begin, is_leaf=True)
            safely(begin if phase == "start" else tracker.end, "garbage collection")

    gc.callbacks.append(on_collection)

    def time_compilation(module: Any) -> None:
        # `torch.compiler.reset` would clear callbacks that were registered.
        handler = module.CompilationCallbackHandler
        for name, method in (("run_start_callbacks", "begin"), ("run_end_callbacks", "end")):
            original = getattr(handler, name)

            def run(*arguments: Any, original: Any = original, method: str = method) -> None:
                if tracker is not None:
                    safely(getattr(tracker, method), "torch.compile")
                original(*arguments)

            setattr(handler, name, untraced(run))

    when_imported("torch._dynamo.callback", lambda module: safely(time_compilation, module))


def _ranks() -> None:
    def join(tracker: Tracker, group: Any) -> Leave:
        if group is not None and group.rank() >= 0:
            learn_rank(tracker, group.rank())
        return lambda _: tracker.observer.update()  # there are collectives to check now

    if torch.distributed.is_available():
        _hook(torch.distributed.distributed_c10d, "_update_default_pg", join, 1)


def learn_rank(tracker: Tracker, rank: int) -> None:
    """`torch.multiprocessing.spawn` sets no variable. The process's workers inherit this one."""
    if rank != tracker.recorder.rank:
        os.environ[RANK_VARIABLE] = str(rank)
        tracker.recorder.set_rank(rank)


def _profilers() -> None:
    """Kineto serves one profiler at a time, and the job's own comes first."""

    def step_aside(tracker: Tracker) -> None:
        if not tracker.windows.is_busy:
            tracker.windows.job_profiles = True
            tracker.windows.close()

    def come_back(tracker: Tracker) -> None:
        tracker.windows.job_profiles = False

    profiler = torch.autograd.profiler
    _hook(profiler, "_prepare_profiler", step_aside)
    _hook(profiler, "_run_on_profiler_start", step_aside)  # also for emit_nvtx and emit_itt
    _hook(profiler, "_disable_profiler", come_back)


def _own_spans() -> None:
    """The job's `collector.span` must not break a compiled graph either."""
    use_python()
    for cls in (Span, Step):
        cls.__enter__ = outside_graphs(cls.__enter__, lambda self: self)  # type: ignore[method-assign]
        cls.__exit__ = outside_graphs(cls.__exit__, lambda *_: None)  # type: ignore[method-assign]
