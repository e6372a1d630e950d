"""What the events of PyTorch's profiler mean, from 2021's categories to today's."""

import json
import math
import re
from typing import Any

import msgspec
from msgspec import Raw

from collector.formats.collective_kernels import collective_in
from collector.vocabulary.labels import Meaning
from collector.vocabulary.names import FULL_QUEUE
from collector.vocabulary.torch_operators import FACTORS_AT, WITH_TELLING_VALUES

_KINDS = {
    "cpu_op": "op",
    "operator": "op",
    "cuda_runtime": "api",
    "cuda_driver": "api",
    "runtime": "api",
    "enqueue": "api",
    "dequeue": "api",
    "xpu_runtime": "api",
    "xpu_driver": "api",
    "mtia_runtime": "api",
    "privateuse1_runtime": "api",
    "privateuse1_driver": "api",
    "kernel": "kernel",
    "gpu_memcpy": "memcpy",
    "memcpy": "memcpy",
    "gpu_memset": "memset",
    "memset": "memset",
}
_PROFILERS_OWN = ("trace", "overhead")
# Copies of host ranges on the device's track, waits, and the profiler's own spans.
_NOT_WORK = (
    "gpu_user_annotation",
    "cuda_sync",
    "cuda_event",
    "cuda_profiler_range",
    *_PROFILERS_OWN,
)
_OTHERS_NOT_WORK = re.compile(r"\w+_(user_annotation|sync|overhead)")  # as other devices name them
_HOST_CATEGORIES = ("cpu_op", "operator", "python_function", "user_annotation")

MEMORY_EVENT = "[memory]"
LAUNCH_KEYS = ("grid", "block", "registers per thread")  # for the fields of a `LaunchConfig`
STEP = re.compile(r"ProfilerStep#([0-9]{1,18})")
_TORCH_RANGE = re.compile(r"Optimizer\.\w+#|enumerate\(DataLoader|DistributedDataParallel\.forward")
_MODULE = re.compile(r"nn\.Module: (.+)", re.DOTALL)
_HOST_COLLECTIVE = re.compile(r"(?:nccl|rccl|gloo|hccl|xccl|mpi|ucc):_?(\w+)")


class Arguments(msgspec.Struct, gc=False):
    """The `args` that are read. Their types vary between versions and vendors."""

    device: Any = None
    stream: Any = None
    correlation: Any = None
    grid: Any = None
    block: Any = None
    registers: Any = msgspec.field(default=None, name=LAUNCH_KEYS[2])
    collective: Any = msgspec.field(default=None, name="Collective name")
    external: Any = msgspec.field(default=None, name="External id")
    old_external: Any = msgspec.field(default=None, name="external id")
    dims: Raw = msgspec.field(default=Raw(), name="Input Dims")
    old_dims: Raw = msgspec.field(default=Raw(), name="Input dims")
    types: Raw = msgspec.field(default=Raw(), name="Input type")
    values: Raw = msgspec.field(default=Raw(), name="Concrete Inputs")
    strides: Raw = msgspec.field(default=Raw(), name="Input Strides")


class Memory(msgspec.Struct, gc=False):
    """The `args` of a `[memory]` event. Device type 0 is the host."""

    device_type: Any = msgspec.field(default=None, name="Device Type")
    device: Any = msgspec.field(default=None, name="Device Id")
    address: Any = msgspec.field(default=None, name="Addr")
    change: Any = msgspec.field(default=None, name="Bytes")  # below zero for a free
    allocated: Any = msgspec.field(default=None, name="Total Allocated")
    reserved: Any = msgspec.field(default=None, name="Total Reserved")


def is_own_category(category: str | None) -> bool:
    word = (category or "").strip().lower()
    return word in _KINDS or word in (*_NOT_WORK, "python_function", "user_annotation")


def is_profilers_own(category: str) -> bool:
    return category.strip().lower() in _PROFILERS_OWN


def is_on_the_host(category: str | None) -> bool:
    word = (category or "").strip().lower()
    return word in _HOST_CATEGORIES or word.endswith(("_runtime", "_driver"))


def task_meaning(kind: str, name: str, collective: str = "") -> Meaning:
    """For work on a device. `collective` is what the trace itself says that a kernel does."""
    by_name = collective_in(name) if kind == "kernel" else None
    is_the_same = by_name and by_name.lower() == collective.replace("_", "").lower()
    # Where they agree, it is spelled as in a live job, which has only the name.
    if kind == "kernel" and (found := by_name if is_the_same else collective or by_name):
        return Meaning(name, "communication", op_type=found, engine="COMMUNICATION")
    return Meaning(name, kind, engine=kind.upper())


def unknown_task_meaning(category: str, name: str) -> Meaning | None:
    """For an event on a device, of a category that we have never met. None if it is not work."""
    category = category.strip().lower()
    if _OTHERS_NOT_WORK.fullmatch(category):
        return None
    kind = next((each for each in ("memcpy", "memset") if each in category), "kernel")
    return task_meaning(kind, name, name if "collective" in category else "")


def meaning(category: str, name: str, collective: str = "") -> Meaning | None:
    """None for an event that is not work."""
    category = category.strip().lower()
    if name == FULL_QUEUE:
        return Meaning(name, "api")
    if category in _NOT_WORK:
        return None
    kind = _KINDS.get(category, "api" if category.endswith(("_runtime", "_driver")) else "range")
    if kind in ("kernel", "memcpy", "memset"):
        return task_meaning(kind, name, collective)
    if STEP.fullmatch(name):
        return Meaning("step", "step")
    if on_the_host := _HOST_COLLECTIVE.fullmatch(name):
        return Meaning(name, "communication", op_type=on_the_host[1])
    if category == "python_function":
        module = _MODULE.fullmatch(name)
        return Meaning(module[1], "module") if module else Meaning(name, "range", level="python")
    # Older traces, and torch_npu's, file `record_function` ranges under operators.
    return Meaning(name, "range" if _TORCH_RANGE.match(name) else kind)


def class_in(module: str) -> str:
    """A trace names a module by its class and a number: `Linear_3`."""
    return re.sub(r"_[0-9]+$", "", module)


def python_frame(name: str) -> tuple[str, int, str] | None:
    """The file, the line and the function in `model.py(12): forward`. None for a built-in."""
    found = re.fullmatch(r"(.+)\(([0-9]{1,9})\): (.*)", name)
    return found and (found[1], int(found[2]), found[3])


def shapes(raw: bytes) -> str:
    return shapes_text(_listed(raw))


def dtypes(raw: bytes) -> str:
    return dtypes_text(_listed(raw))


def has_details(name: str) -> bool:
    return name in FACTORS_AT or bool(WITH_TELLING_VALUES.match(name))


def raw_details(name: object, arguments: Arguments) -> bytes:
    """The part of an event that `details` reads, for an operator that `has_details`."""
    return bytes(arguments.strides if name in FACTORS_AT else arguments.values)


def details(name: str, dims: bytes, raw: bytes) -> str:
    """A sparse tensor has a shape and no strides. A trace does not say how much it stores."""
    if name not in FACTORS_AT:
        return details_text(values=_listed(raw))
    inputs = zip(_listed(dims), _listed(raw), strict=False)
    return details_text(nonzeros=["?" * bool(n and strides == []) for n, strides in inputs])


def details_text(**details: list[Any]) -> str:
    """A label's `details`. Each has a text for every input."""
    told = {key: list(map(str, texts)) for key, texts in details.items()}
    joined = {key: ";".join(texts) for key, texts in told.items() if any(texts)}
    return json.dumps(joined) if joined else ""


def shapes_text(inputs: list[Any]) -> str:
    """`[[32, 1024], [], [1024]]` as `32,1024;;1024`. A list of tensors keeps its brackets."""
    # A tool that has saved the trace again may have made `32.0` or `"32"` of a size.
    texts = (re.sub(r"[\s']|\.0\b", "", str(each))[1:-1] for each in inputs)
    return ";".join(texts) if any(inputs) else ""


def dtypes_text(inputs: list[Any]) -> str:
    return ";".join(map(str, inputs)) if any(inputs) else ""


def _listed(raw: bytes) -> list[Any]:
    try:
        value = msgspec.json.decode(raw)
    except (msgspec.MsgspecError, RecursionError):
        return []
    if isinstance(value, str):
        return inputs_in(value)
    return value if isinstance(value, list) else []


def inputs_in(text: str) -> list[str]:
    """From torch_npu's list of shapes or of types, such as `1024,1024;\\r\\n;\\r\\n`."""
    texts = [each.strip().removesuffix("None") for each in text.split(";")]
    return [f"[{each}]" if each[:1].isdecimal() else each for each in texts]


def blocks(grid: Any) -> int | None:
    return math.prod(grid[:3]) if type(grid) is list and set(map(type, grid)) == {int} else None
