"""What each framework, runtime and profiler calls things. To support another, add its rows."""

import enum
import functools
import re
from collections.abc import Sequence

from collector.vocabulary import names
from collector.vocabulary.activities import Activity


class Call(enum.StrEnum):
    """Kinds of call that matter besides the activity that they belong to."""

    TORCH_OPERATOR = enum.auto()
    AUTOGRAD_NODE = enum.auto()
    BARE_AUTOGRAD_NODE = enum.auto()  # it stands for an AUTOGRAD_NODE in a run that has none
    UPDATE = enum.auto()  # an optimizer's step
    BATCH_FETCH = enum.auto()
    LOADER_START = enum.auto()
    LOADER_QUEUE = enum.auto()
    LAUNCH = enum.auto()  # of a kernel or a graph
    PROFILER_START = enum.auto()
    PROFILER_STOP = enum.auto()
    INFEED = enum.auto()  # a device waits for its input, or for room for its output
    ASYNC_COPY = enum.auto()  # a device waits for a copy that its compiler has started earlier
    FULL_QUEUE = enum.auto()  # a launch waits for room in the device's queue
    DEVICE_MALLOC = enum.auto()  # an allocator asks the driver for a device's memory
    DEVICE_FREE = enum.auto()  # it gives some back, for which the device must be idle
    RESULT_WAIT = enum.auto()  # it waits for the device, if the job uses one
    PYTHON_WAIT = enum.auto()  # a Python call that only waits, in a trace
    HOST_COLLECTIVE = enum.auto()  # one that runs on the host, whatever device there is


Meaning = Activity | Call


def _start(pattern: str) -> str:
    return rf"^\w+:(?:{pattern})"


def _whole(*texts: str) -> str:
    return _start(f"(?:{'|'.join(map(re.escape, texts))})$")


def _range(name: str) -> str:
    """A range that is named as a phase is that phase."""
    return rf"^range:\W*(?i:{name})\W*$"


_JAX_WAITS = r"Block(Host)?UntilReady|" + _start(
    r"np\.asarray\(jax\.Array\)$|(api|array)\.py\([0-9]+\): (try_to_block|_value)$"
)
_PROFILER = r"[:/]profiler\.py\([0-9]+\): "
_FETCH, _NODE = _start(r"enumerate\(DataLoader\)"), _start("autograd::engine::")

# Each row has a meaning, whose name it is, and a pattern that is searched for in `kind:name`.
SPANS: tuple[tuple[Meaning, str, str], ...] = (
    (Activity.COLLECTOR, "collector", _whole(names.OWN_WAIT, names.OWN_SAMPLING)),
    (Activity.COMPILATION, "torch", r":torch\.compile$|\(dynamo_timed\)$"),
    (Activity.COMPILATION, "JAX", _whole(names.JAX_COMPILE)),
    (Activity.GARBAGE_COLLECTION, "collector", _whole(names.GARBAGE_COLLECTION)),
    (Activity.GARBAGE_COLLECTION, "torch", _whole("Python GC")),
    (Activity.CHECKPOINT, "any", _range(names.CHECKPOINT)),
    (Activity.EVALUATION, "any", _range(names.EVALUATION)),
    (Activity.DATA, "any", _range("data")),
    (Activity.DATA, "collector", _whole(names.LOADER_START, names.LOADER_QUEUE)),
    (Activity.DATA, "torch", _FETCH),
    (Activity.DEVICE_WAIT, "CUDA", _start(r"cu\w*Synchronize|cudaMemcpy(WithStream)?$")),
    (Activity.DEVICE_WAIT, "CUDA", _whole(names.FULL_QUEUE)),
    (Activity.DEVICE_WAIT, "ROCm", _start(r"hip\w*Synchronize|hipMemcpy(WithStream)?$")),
    (Activity.DEVICE_WAIT, "CANN", _start(r"aclrt\w*Synchronize|aclrtMemcpy(WithStream)?$")),
    (Activity.DEVICE_WAIT, "MTIA", _start("synchronize(Stream|Device|Event)$")),
    (Activity.DEVICE_WAIT, "oneAPI", _start(r"(ze\w+Synchronize|ur(Queue|Event)(Finish|Wait))$")),
    (Activity.COMMUNICATION, "torch", _start("_?c10d")),
    (Activity.BACKWARD, "any", _range(names.BACKWARD)),
    (Activity.BACKWARD, "torch", _NODE),
    (Activity.FORWARD, "any", "^module:|" + _range(f"forward|{names.GENERATE}")),
    (Activity.OPTIMIZER, "any", _range("optimizer")),
    (Activity.OPTIMIZER, "torch", _start(r"Optimizer\.\w+#")),
    (Activity.OPERATORS, "any", "^(op|api):"),
    (Call.TORCH_OPERATOR, "torch", _start("aten::")),
    (Call.AUTOGRAD_NODE, "torch", _NODE),
    (Call.BARE_AUTOGRAD_NODE, "old torch", r"^op:([A-Z]\w*Backward[0-9]*|\S+::AccumulateGrad)$"),
    (Call.UPDATE, "torch", _start(r"Optimizer\.step#")),
    (Call.BATCH_FETCH, "torch", _FETCH),
    (Call.LOADER_START, "collector", _whole(names.LOADER_START)),
    (Call.LOADER_QUEUE, "collector", _whole(names.LOADER_QUEUE)),
    (Call.LAUNCH, "CUDA", r"^api:cu(da)?(Launch(Cooperative)?Kernel|GraphLaunch)"),
    (Call.LAUNCH, "ROCm", r"^api:hip(\w*Launch(Cooperative)?Kernel|GraphLaunch)"),
    (Call.PROFILER_START, "torch, JAX", _PROFILER + "(start|_?start_trace)$"),
    (Call.PROFILER_START, "CUDA", _start("cu(da)?ProfilerStart$")),
    (Call.PROFILER_STOP, "torch, JAX", _PROFILER + "(stop|_?stop_trace)$"),
    (Call.PROFILER_STOP, "CUDA", _start("cu(da)?ProfilerStop$")),
    (Call.INFEED, "XLA", r"^memcpy:(%?(in|out)feed|.* (in|out)feed\()"),
    (Call.ASYNC_COPY, "XLA", r"^memcpy:(%?[a-z-]+-done|.* [a-z-]+-done\()"),
    (Call.FULL_QUEUE, "CUDA", _whole(names.FULL_QUEUE)),
    (Call.DEVICE_MALLOC, "CUDA, ROCm", r"^api:(cu|cuda|hip)(Malloc|Mem(Create|Map|SetAccess))$"),
    (Call.DEVICE_FREE, "CUDA, ROCm", r"^api:(cu|cuda|hip)(Free|Mem(Unmap|Release))$"),
    (Call.RESULT_WAIT, "torch", _whole("aten::_local_scalar_dense", "aten::nonzero")),
    (Call.RESULT_WAIT, "JAX", _JAX_WAITS),
    (Call.PYTHON_WAIT, "torch", _start("<built-in (function sleep>|method (acquire|poll) of )")),
    (Call.PYTHON_WAIT, "JAX", _start(r"(time sleep|\S+ (acquire|poll))$") + f"|{_JAX_WAITS}"),
    (Call.PYTHON_WAIT, "Python", r"[:/](threading|selectors)\.py\([0-9]+\): (wait|select)$"),
    (Call.HOST_COLLECTIVE, "torch", _start("(gloo|mpi):")),
)

# Python functions, by what a thread does while it is in one.
WAITS_FOR_THE_DEVICE = ("synchronize",)  # which has no span while no kernels are traced
EMPTIES_THE_CACHE = ("empty_cache",)  # of a device's allocator
# It waits for autograd's thread, or for the pass's collectives. The second is our own stand-in.
RUNS_BACKWARD = ("_engine_run_backward", "_run_backward_directly")
WAITS_FOR_A_CLIENT = ("accept",)
FETCHES_FROM_AN_ITERABLE = "_IterableDatasetFetcher.fetch"
NOTEBOOK_KERNEL = "/ipykernel/kernelapp.py"  # the end of a file's path
_RUNS_A_CELL = "/IPython/core/interactiveshell.py"


def is_between_cells(files: Sequence[str]) -> bool:
    """Whether a stack with these files is of a notebook's kernel that waits for its next cell."""
    is_in_a_cell = any(each.endswith(_RUNS_A_CELL) for each in files)
    return not is_in_a_cell and any(each.endswith(NOTEBOOK_KERNEL) for each in files)


def pattern(*meanings: Meaning) -> str:
    """A regular expression for `kind:name`, which spans with any of these meanings match."""
    return "|".join(each for meaning, _, each in SPANS if meaning in meanings)


def meanings_of(kind: str, name: str) -> frozenset[Meaning]:
    """All that a span of that kind and name means."""
    return frozenset(meaning for meaning, each in _compiled() if each.search(f"{kind}:{name}"))


@functools.cache
def _compiled() -> list[tuple[Meaning, re.Pattern[str]]]:
    meanings = dict.fromkeys(meaning for meaning, _, _ in SPANS)
    return [(meaning, re.compile(pattern(meaning))) for meaning in meanings]
