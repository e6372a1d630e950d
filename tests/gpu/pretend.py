"""A pretend accelerator, registered with torch as any maker's would be. Importing this does that.

Tensors stay on the host. What is pretended is time: `pretend.cpp` has the queues. Its rules are
CUDA's: waiting is forbidden while a graph is captured, and an error sticks.
"""

import ctypes
import threading
import types
import weakref
from pathlib import Path

import torch

from tests.gpu import cupti
from tests.gpu.building import built

NAME = "pretend"
ASSERT = "CUDA error: device-side assert triggered"


def _built():
    source, home = Path(__file__).with_suffix(".cpp"), Path(torch.__file__).parent
    ours = Path(__file__).parents[2] / "collector"
    handler = ours / "frameworks/pytorch/operators/cpp/trace_entries.h"
    flags = ["-DNDEBUG", "-DUSE_KINETO", "-DFMT_HEADER_ONLY"]
    flags += [f"-I{home}/include", f"-I{home}/include/kineto"]
    flags += [f"-I{handler.parent}", f"-I{ours}/native", f"-L{home}/lib", "-lc10", "-ltorch_cpu"]
    return built(source, flags, [handler, source.parent / "cupti/driver.h"], torch.__version__)


queues = ctypes.CDLL(_built())
queues.pretend_launch.argtypes = queues.pretend_copy.argtypes = [ctypes.c_int, ctypes.c_int64]
queues.pretend_free.argtypes = queues.pretend_launch.argtypes
if cupti.headers():
    stand_in = ctypes.CDLL(cupti.stand_in())
    queues.pretend_use_cupti(ctypes.byref(ctypes.c_char.in_dll(stand_in, "stand_in_driver")))
state = types.SimpleNamespace(error=None, is_sticky=True, graph=None, used={0}, retries=0)


class Graph:
    """Launches that are captured once, and replayed with no operator."""

    def __init__(self):
        self.launches = []

    def capture_begin(self):
        state.graph = self

    def capture_end(self):
        state.graph = None
        nodes = [(*each, queues.pretend_instantiate(node)) for *each, node in self.launches]
        self.launches = (ctypes.c_int64 * 3 * len(nodes))(*nodes)

    def replay(self):
        queues.pretend_replay(self.launches, len(self.launches))


class Allocator:
    """A caching allocator with no memory behind it. Each block has a segment, which it keeps."""

    CAPACITY, SEGMENT = 1 << 30, 20 << 20

    def __init__(self, listener):
        self.allocated = self.reserved = 0
        self._listener, self._cached = ctypes.c_void_p(listener), []

    def _report(self, action, *numbers):
        queues.pretend_report(self._listener, action.encode(), *map(ctypes.c_size_t, numbers))

    def allocate(self, size):
        """An object that stands for the block, until it is dropped."""
        if size > self.SEGMENT:
            self._report("oom", self.CAPACITY - self.reserved, size)
            raise torch.OutOfMemoryError("CUDA out of memory.")
        if not self._cached:
            self.reserved += self.SEGMENT
            self._cached.append(self.reserved)
            self._report("segment_alloc", self.reserved, self.SEGMENT)
        block, address = threading.Event(), self._cached.pop()
        self.allocated += size
        self._report("alloc", address, size)
        weakref.finalize(block, self._free, address, size)
        return block

    def _free(self, address, size):
        self._report("free_requested", address, size)
        self._report("free_completed", address, size)
        self.allocated -= size
        self._cached.append(address)


def synchronize(device=0):
    if state.graph is not None:
        state.error = "CUDA error: operation not permitted when stream is capturing"
    if (error := state.error) is not None:
        state.error = error if state.is_sticky else None
        raise RuntimeError(error)
    queues.pretend_wait(device)


def empty_cache():
    queues.pretend_free(0, 20_000_000)


def _spin(device, length_ns):
    state.used.add(device)
    if state.graph is not None:
        state.graph.launches.append((device, length_ns, queues.pretend_capture()))
    else:
        queues.pretend_launch(device, length_ns)


def _empty(size, *_, dtype=None, **__):
    return torch._C._acc.create_empty_tensor(tuple(size), dtype or torch.float32)


backend = types.ModuleType(NAME)
vars(backend).update(
    Graph=Graph,
    synchronize=synchronize,
    empty_cache=empty_cache,
    is_available=lambda: True,
    is_initialized=lambda: True,
    device_count=lambda: 2,
    current_device=lambda: 0,
    memory_reserved=lambda device: 1 << 20 if device in state.used else 0,
    memory_allocated=lambda device: 0,
    memory_stats=lambda device: {"num_alloc_retries": state.retries},
    manual_seed_all=lambda seed: None,
    _is_in_bad_fork=lambda: False,
)
torch.utils.backend_registration._setup_privateuseone_for_python_backend(NAME, backend)

_own = torch.library.Library(NAME, "DEF")
_own.define("spin(int device, int length_ns) -> ()")
_own.impl("spin", _spin, "CompositeExplicitAutograd")
# Tensors with no data are enough to put a backward pass on autograd's thread for the device.
_aten = torch.library.Library("aten", "IMPL")
for _name in ("empty.memory_format", "empty_strided"):
    _aten.impl(_name, _empty, "PrivateUse1")
