"""Starts and stops Kineto, torch's tracer of kernels. Both happen on one and the same thread."""

import os
from typing import Any

import torch

from collector.client.instrument import ignoring

# CUPTI serves one tool at a time. These variables show that another is there.
_OTHER_TOOLS = {"CUDA_INJECTION64_PATH": "Nsight", "KINETO_USE_DAEMON": "dynolog"}

# Not the job's own ranges: one that outlasts a window would end in the memory of that, once freed.
_SCOPE_NAMES = ("FUNCTION", "BACKWARD_FUNCTION", "TORCHSCRIPT_FUNCTION")


def other_tool() -> str | None:
    """The name of a tracer that the job runs under, which a window of ours would disturb."""
    return next((name for key, name in _OTHER_TOOLS.items() if os.environ.get(key)), None)


def start(backend: str | None) -> None:
    """Kernels that were launched before this will have no record."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # else it writes to the job's stderr
    profiler = torch.autograd.profiler
    settings = profiler.profile(use_device=backend, use_kineto=True, record_shapes=True)
    scopes = {getattr(torch._C._profiler.RecordScope, name) for name in _SCOPE_NAMES}
    settings._prepare_trace()
    profiler._run_on_profiler_start()
    torch.autograd._enable_profiler(settings.config(), settings.kineto_activities, scopes)


def stop() -> list[Any]:
    """All its events. It does not wait for the device, and leaves out kernels that end later."""
    results = torch.autograd._disable_profiler()
    torch.autograd.profiler._run_on_profiler_stop()
    return list(results.events())


def abandon() -> None:
    """For a start or a stop that was cut short."""
    with ignoring(RuntimeError):
        if torch.autograd._profiler_enabled():
            torch.autograd._disable_profiler()
    torch.autograd.profiler._run_on_profiler_stop()
