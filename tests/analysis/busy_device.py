"""Made-up traces of a device that is kept busy. Times are in µs."""

import uuid
from typing import NamedTuple

from tests.importers.test_every_event import event, write
from tests.support import imported

TYPES = {"bfloat16": "c10::BFloat16", "float32": "float", "float64": "double", "int64": "long int"}
H200 = "NVIDIA H200"


class Call(NamedTuple):
    """An operator with the time of its kernel, or a range or an operator with the calls in it."""

    name: str
    inside: float | list
    shapes: tuple = ()
    dtype: str = "bfloat16"
    kernel: str = "kernel"
    category: str = "cpu_op"


def op(name, inside, *shapes, **more):
    return Call(f"aten::{name}", inside, shapes, **more)


def ranged(name, *calls):
    return Call(name, list(calls), category="user_annotation")


def product(rows, inner, columns, tflops=700, **more):
    us = 2 * rows * inner * columns / tflops / 1e6
    return op("mm", us, [rows, inner], [inner, columns], **more)


HEALTHY = [product(16384, 4096, 4096)] * 8  # 6.3 ms


def traced(calls, device=H200, call_us=10, steps=3):
    """Each step makes the calls, and then waits for the device."""
    events, now = [], {"host": 1e6, "device": 1e6}

    def add(call):
        began = now["host"]
        if isinstance(call.inside, list):
            now["host"] += 1
            for each in call.inside:
                add(each)
        else:
            link = {"correlation": len(events) + 1}
            start = max(now["device"], began + 3)
            events.append(event("cuda_runtime", "cudaLaunchKernel", began + 1, 1, **link))
            place = {"pid": 0, "tid": 7, "device": 0, "stream": 7}
            events.append(event("kernel", call.kernel, start, call.inside, **link, **place))
            now.update(device=start + call.inside, host=began + call_us - 2)
        types = [TYPES[call.dtype]] * len(call.shapes)
        inputs = {"Input Dims": list(call.shapes), "Input type": types} if call.shapes else {}
        events.append(event(call.category, call.name, began, now["host"] + 1 - began, **inputs))
        now["host"] += 2

    for number in range(1, steps + 1):
        began = now["host"]
        for each in calls:
            add(each)
        end = max(now.values()) + 2
        events.append(
            event("cuda_runtime", "cudaDeviceSynchronize", now["host"], end - now["host"])
        )
        events.append(event("user_annotation", f"ProfilerStep#{number}", began, end - began))
        now["host"] = end
    name = f"{uuid.uuid4().hex}.json"
    return imported(write(events, name, deviceProperties=[{"id": 0, "name": device}]))
