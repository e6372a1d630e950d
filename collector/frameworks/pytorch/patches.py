"""The places in torch that tell the tracker what the job is doing.

They are patched once and stay, as undoing them would make compiled code compile again. With no
tracker they only pass calls through. Only libraries' functions are patched: the job's own classes
get pickled by value and compiled from their source, so they stay as they are.
"""

import functools
import gc
import os
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from collector.client.instrument import (
    always_starts,
    callback,
    complete,
    span_classes_in_python,
)
from collector.frameworks.boot._collector_imports import when_imported
from collector.frameworks.pytorch import phase_hooks, setting_lines
from collector.frameworks.pytorch.device.accelerator import backend_modules
from collector.frameworks.pytorch.device.graphs import graph_classes
from collector.frameworks.pytorch.hooks import (
    Exits,
    outside_graphs,
    replace,
    safely,
    untraced,
    wrapped,
)
from collector.frameworks.pytorch.structure import generations, module_spans, optimizer_steps
from collector.frameworks.pytorch.tracker import Tracker
from collector.vocabulary.allocations import BATCHES, GRADIENTS
from collector.vocabulary.frameworks import RUNS_BACKWARD
from collector.vocabulary.names import (
    DATA_WORKER,
    GARBAGE_COLLECTION,
)

tracker: Tracker | None = None


def _hook(owner: object, name: str, hook: Callable[..., object], arguments: int = 0) -> None:
    """`hook` gets the tracker, the call's exits and its first few arguments."""

    def with_tracker(exits: Exits, given: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if tracker is not None:
            hook(tracker, exits, *(*given, *keywords.values())[:arguments])

    replace(owner, name, wrapped(getattr(owner, name), with_tracker))


@functools.cache
def install() -> None:
    patches = (_modules, _engine, _optimizers, _waits, _ranks, _buckets, _profilers, _devices)
    for patch in (*patches, _own_spans):
        safely(patch)
    safely(phase_hooks.install, _hook)
    safely(setting_lines.install, _on_stack)


def _on_stack(exits: Exits) -> None:
    if tracker is not None:
        tracker.take_stack(exits)


def _modules() -> None:
    module_spans.patch()
    _hook(torch.autograd, "_engine_run_backward", Tracker.backward, 1)
    when_imported(
        "torch._inductor.output_code",
        lambda module: safely(_hook, module.CompiledFxGraph, "__call__", Tracker.graph, 2),
    )

    def adopt(parent: Any, _: str, child: Any) -> None:
        if child is not None:
            safely(module_spans.NAMES.adopt, parent, child)
            safely(generations.watch_class, type(parent))

    def register(_: Any, name: str, parameter: Any) -> None:
        if tracker is not None:
            safely(tracker.categories.register, name, parameter)

    torch.nn.modules.module.register_module_module_registration_hook(outside_graphs(adopt))
    torch.nn.modules.module.register_module_parameter_registration_hook(outside_graphs(register))


def _engine() -> None:
    """Megatron calls autograd's engine itself. Its class is in C, so a subclass takes its place."""
    engine: Any = torch.autograd.Variable._execution_engine

    def _run_backward_directly(*args: Any, **kwargs: Any) -> Any:
        return engine.run_backward(*args, **kwargs)

    class _ImperativeEngine(type(engine)):  # type: ignore[misc]
        @property
        @untraced
        def run_backward(self) -> Any:
            is_hooked = sys._getframe(1).f_code.co_name in RUNS_BACKWARD
            return engine.run_backward if is_hooked else direct.run_backward

    direct = SimpleNamespace(run_backward=untraced(_run_backward_directly, with_callees=False))
    _hook(direct, "run_backward", Tracker.backward, 1)
    torch.autograd.Variable._execution_engine = _ImperativeEngine()


@functools.cache
def watch_custom_functions() -> None:
    """Only the search for a NaN needs it, and other jobs should not pay for it."""
    function: Any = torch.autograd.function

    def enter(exits: Exits, name: str, given: tuple[Any, ...]) -> None:
        if tracker is not None and tracker.checker.traces_operators:
            tracker.checker.enter_function(exits, name, given)

    def forward(exits: Exits, given: tuple[Any, ...], _: object) -> None:
        enter(exits, given[0].__name__, given[1:])

    def backward(exits: Exits, given: tuple[Any, ...], _: object) -> None:
        enter(exits, type(given[0]).__name__, given[1:])

    # Below `Function.apply`, which dynamo knows and jobs bind early.
    in_c = vars(torch._C._FunctionBase)["apply"]
    apply = untraced(lambda *args, **kwargs: in_c(*args, **kwargs), with_callees=False)
    function._SingleLevelFunction.apply = classmethod(wrapped(apply, forward))
    function.BackwardCFunction.apply = wrapped(function.BackwardCFunction.apply, backward)


def _optimizers() -> None:
    def construct(tracker: Tracker, exits: Exits, optimizer: object) -> None:
        exits.append(lambda: tracker.add_optimizer(optimizer))
        exits.append(lambda: watch_optimizer(optimizer))

    def decide_on_update(tracker: Tracker, exits: Exits, scaler: object, optimizer: object) -> None:
        tracker.update(exits, optimizer, scaler)

    optimizer_steps.patch(_on_step)
    optimizer_steps.patch_compile(_on_step)
    _hook(torch.optim.Optimizer, "__init__", construct, 1)
    _hook(torch.amp.GradScaler, "_maybe_opt_step", decide_on_update, 2)
    _hook(torch.amp.GradScaler, "scale", Tracker.scale, 2)


def watch_optimizer(optimizer: object) -> None:
    optimizer_steps.watch_under_compile(optimizer, _on_step)


def _on_step(exits: Exits, optimizer: object) -> None:
    if tracker is not None:
        tracker.update(exits, optimizer)


def _waits() -> None:
    def take_batch(tracker: Tracker, exits: Exits, iterator: object) -> None:
        tracker.batch(exits, iterator)
        if tracker.queues.notice_batch():
            phase_hooks.watch_queues(_hook)

    _hook(torch.utils.data.DataLoader, "__iter__", Tracker.data, 1)
    _hook(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", take_batch, 1)

    def serve_data(tracker: Tracker, exits: Exits) -> None:
        tracker.instrument.process.become_helper(DATA_WORKER)
        tracker.blocks.expect(exits, BATCHES)
        tracker.checker.serve_data()

    def load_batch(tracker: Tracker, exits: Exits) -> None:
        tracker.checker.fetch(exits)
        tracker.setting_lines.tell()  # a worker has no steps

    def handle_crashes(tracker: Tracker, exits: Exits) -> None:
        """Torch's handlers would replace the one that writes a crashed worker's stack."""
        exits.append(tracker.instrument.process.lend_fatal_signals())

    fetch = torch.utils.data._utils.fetch
    for fetcher in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher):
        _hook(fetcher, "fetch", load_batch)
    _hook(torch.utils.data._utils.worker, "_worker_loop", serve_data)
    _hook(torch.utils.data._utils.signal_handling, "_set_worker_signal_handlers", handle_crashes)

    def on_collection(phase: str, _: object) -> None:
        if tracker is not None and phase == "start":
            safely(functools.partial(tracker.begin, is_leaf=True), GARBAGE_COLLECTION)
        elif tracker is not None:
            safely(tracker.end, GARBAGE_COLLECTION)

    gc.callbacks.append(untraced(callback(on_collection)))
    when_imported("torch._dynamo.callback", lambda module: safely(_time_compilation, module))
    when_imported("torch._dynamo.eval_frame", lambda module: safely(_expect_compilation, module))
    when_imported("torch._dynamo.convert_frame", lambda module: safely(_watch_limit, module))


def _watch_limit(module: Any) -> None:
    if hasattr(module, "exceeds_recompile_limit"):
        _hook(module, "exceeds_recompile_limit", Tracker.check_recompile_limit)


def _expect_compilation(module: Any) -> None:
    def make_way(tracker: Tracker, _: Exits) -> None:
        tracker.observer.make_way_for_the_compiler()

    _hook(module.OptimizeContext, "__init__", make_way)


def _time_compilation(module: Any) -> None:
    # `torch.compiler.reset` would clear callbacks that were registered.
    handler = module.CompilationCallbackHandler
    on_start, on_end = handler.run_start_callbacks, handler.run_end_callbacks

    def end_span() -> None:
        if tracker is not None:
            safely(tracker.end_compiling)

    def start(*arguments: Any) -> None:
        try:
            if tracker is not None:
                safely(tracker.begin_compiling)
            on_start(*arguments)
        except BaseException:
            complete(end_span)
            raise

    @always_starts
    def end(*arguments: Any) -> None:
        try:
            complete(end_span)
        finally:
            on_end(*arguments)

    handler.run_start_callbacks, handler.run_end_callbacks = untraced(start), untraced(end)


def _ranks() -> None:
    """`torch.multiprocessing.spawn` sets no variable that tells a process its rank."""

    def join(tracker: Tracker, exits: Exits, group: Any) -> None:
        exits.append(tracker.observer.update)  # there are collectives to check then
        if group is not None and group.rank() >= 0:
            tracker.instrument.process.set_rank(group.rank())

    if torch.distributed.is_available():
        _hook(torch.distributed.distributed_c10d, "_update_default_pg", join, 1)


def _buckets() -> None:
    """DDP makes its buckets of gradients anew in a forward pass, as if they were activations."""

    def rebuild(tracker: Tracker, exits: Exits) -> None:
        tracker.blocks.expect(exits, GRADIENTS)

    if torch.distributed.is_available():
        _hook(torch._C._distributed_c10d.Reducer, "_rebuild_buckets", rebuild)


def _profilers() -> None:
    """A device's tracer serves one profiler at a time, and the job's own comes first."""

    def step_aside(tracker: Tracker, _: Exits) -> None:
        tracker.kernels.step_aside()

    def come_back(tracker: Tracker, _: Exits) -> None:
        tracker.kernels.come_back()

    profiler = torch.autograd.profiler
    _hook(profiler, "_prepare_profiler", step_aside)
    _hook(profiler, "_run_on_profiler_start", step_aside)  # also for emit_nvtx and emit_itt
    _hook(profiler, "_disable_profiler", come_back)


def _devices() -> None:
    def watch_graphs(backend: Any) -> None:
        for cls in graph_classes(backend):
            _hook(cls, "capture_begin", Tracker.begin_capture, 1)
            _hook(cls, "capture_end", Tracker.end_capture, 1)

    def register(tracker: Tracker, exits: Exits, name: str, backend: Any) -> None:
        exits.append(tracker.kernels.poll)
        exits.append(lambda: watch_graphs(backend))

    def before_fork() -> None:
        """A child would inherit a running Kineto, which it could neither read nor stop."""
        if tracker is not None:
            safely(functools.partial(tracker.windows.pass_over, must_end=True))

    os.register_at_fork(before=callback(before_fork))
    _hook(torch, "_register_device_module", register, 2)
    for backend in filter(None, (*backend_modules().values(), torch.__dict__.get("accelerator"))):
        watch_graphs(backend)


def _own_spans() -> None:
    """The job's `collector.span` must not break a compiled graph either."""
    for cls in span_classes_in_python():
        enter, leave = (untraced(getattr(cls, name)) for name in ("__enter__", "__exit__"))
        # Dynamo traces this attribute instead of the method, which needs no wrapper then.
        enter._torchdynamo_inline = lambda self: self
        leave._torchdynamo_inline = lambda *_: None
