"""Starts and stops Kineto, torch's tracer of kernels, for a device's activity and launch calls.

Kineto belongs to the thread that starts it, which is one of ours. It sees the launches of all.
"""

import os
from typing import Any

import numpy as np
import torch

from collector.client.instrument import ignoring
from collector.frameworks.pytorch.device.records import CONFIG_MARK, CONFIG_MEMBER, EVENT, Trace
from collector.vocabulary.kinds import NONE

# CUPTI serves one tool at a time. These variables show that another is there.
_OTHER_TOOLS = {"CUDA_INJECTION64_PATH": "Nsight", "KINETO_USE_DAEMON": "dynolog"}


def other_tool() -> str | None:
    """The name of a tracer that the job runs under, which one of ours would disturb."""
    return next((name for key, name in _OTHER_TOOLS.items() if os.environ.get(key)), None)


def prepare(backend: str) -> Any:
    """On a thread of the job's: Kineto complains if it is first used on any but torch's own."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # else it writes to the job's stderr
    settings = torch.autograd.profiler.profile(use_device=backend, use_cpu=False, use_kineto=True)
    with ignoring(TypeError):  # an older torch does not give kernels' grids
        wanted: dict[str, Any] = {"expose_kineto_event_metadata": True}
        settings.experimental_config = torch._C._profiler._ExperimentalConfig(**wanted)
    settings._prepare_trace()
    return settings


def start(settings: Any) -> None:
    """Kernels that were launched before this will have no record."""
    torch.autograd._enable_profiler(settings.config(), settings.kineto_activities)


def stop() -> Trace:
    """With the GIL held throughout. It leaves out kernels that have not ended."""
    return trace_of(torch.autograd._disable_profiler().events())


def trace_of(events: list[Any]) -> Trace:
    names: dict[str, int] = {}
    rows = [
        (
            *(each.start_ns(), each.duration_ns(), each.correlation_id()),
            each.device_resource_id(),
            NONE if each.device_type().name == "CPU" else each.device_index(),
            names.setdefault(_name_of(each), len(names)),
        )
        for each in events
    ]
    return Trace(np.array(rows, EVENT), list(names))


def _name_of(event: Any) -> str:
    members = CONFIG_MEMBER.finditer(getattr(event, "metadata_json", str)())
    return CONFIG_MARK.join([event.name(), *(each[0] for each in members)])


def abandon() -> None:
    """For a start or a stop that failed."""
    with ignoring(RuntimeError):
        if torch.autograd._profiler_enabled():
            torch.autograd._disable_profiler()
