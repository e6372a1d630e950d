"""The importer for the JSON of AMD's rocprofv3."""

import collections
import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct, field

from collector.formats import annotations, kineto
from collector.formats.launch_config import MAX_CONFIGS, LaunchConfig
from collector.importers.events import Events, Role, annotation, unread
from collector.importers.registry import Importer, Sample, Source, importer
from collector.importers.text.json_events import SKIPPED
from collector.importers.text.json_lists import Keys, ListReader
from collector.importers.text.text_file import BAD_UTF8, DAMAGED, Progress, TextFile
from collector.importers.trace import Trace
from collector.vocabulary.kinds import NONE
from collector.vocabulary.labels import Meaning

T = TypeVar("T")

_ROOT = "rocprofiler-sdk-tool"
_KERNELS, _COPIES, _MARKERS = "kernel_dispatch", "memory_copy", "marker_api"
_GPU = 2  # an agent's type


class _Handle(Struct, frozen=True, gc=False):
    """The id of an agent, a queue or a stream."""

    handle: int = NONE


class _Correlation(Struct, frozen=True, gc=False):
    """The id that a task shares with its launch."""

    internal: int = NONE


class _Size(Struct, frozen=True, gc=False):
    """Of a grid or of a workgroup, in threads."""

    x: int = 1
    y: int = 1
    z: int = 1


class _Dispatch(Struct, gc=False):
    """Which kernel ran, and where."""

    agent_id: _Handle = _Handle()
    queue_id: _Handle = _Handle()
    kernel_id: int = NONE
    workgroup_size: _Size = _Size()
    grid_size: _Size = _Size()


@functools.lru_cache(MAX_CONFIGS)
def _grid_and_block(threads: _Size, workgroup: _Size) -> tuple[tuple[int, ...], ...]:
    """As CUDA has them, whose grid counts blocks and not threads."""
    sizes, block = map(msgspec.structs.astuple, (threads, workgroup))
    return tuple(-(-size // max(n, 1)) for size, n in zip(sizes, block, strict=True)), block


class _Record(Struct, gc=False):
    """A kernel, a copy, a call or a marker. `kind` and `operation` index the file's names."""

    kind: int = NONE
    operation: int = NONE
    thread_id: int = NONE
    start_timestamp: int = NONE
    end_timestamp: int = NONE
    correlation_id: _Correlation = _Correlation()
    stream_id: _Handle = _Handle()
    dispatch_info: _Dispatch = field(default_factory=_Dispatch)
    src_agent_id: _Handle = _Handle()
    dst_agent_id: _Handle = _Handle()


class _Agent(Struct):
    """A processor or a GPU."""

    id: _Handle = _Handle()
    type: int = _GPU
    gpu_index: int = NONE
    logical_node_type_id: int = NONE
    product_name: str = ""


class _Symbol(Struct):
    """A kernel's name, and the vector registers that each of its threads takes."""

    kernel_id: int = NONE
    kernel_name: str = ""
    formatted_kernel_name: str = ""
    arch_vgpr_count: int = 0
    accum_vgpr_count: int = 0


class _Kind(Struct):
    """The names of one kind's operations."""

    operations: list[str] = []


class _Message(Struct):
    """A marker's text, by its correlation id."""

    key: int = NONE
    value: str = ""


@importer
class Rocprof(Importer):
    """Each process in a file is a rank. What the file says of the host is never read."""

    contents = ("rocprof",)

    def recognise(self, sample: Sample) -> str | None:
        return "rocprof" if sample.is_json and f'"{_ROOT}"' in sample.text[:1024] else None

    def read(self, source: Source, progress: Progress) -> Iterator[Trace]:
        (path,) = source.paths
        file = TextFile(path, progress)
        reader, processes = ListReader(file, (_ROOT,)), [_Process()]
        for keys, items in reader:
            if items is None:
                processes.append(_Process())
            else:
                processes[-1].add(keys[1:], items)
        for process in [each for each in processes if len(each.events)] or processes[:1]:
            trace = process.trace(path)
            trace.note({BAD_UTF8: file.bad_characters, DAMAGED: file.is_damaged})
            if reader.is_cut or file.is_cut:
                trace.notes.append("the file is cut off; the events before the cut were kept.")
            yield trace


class _Process:
    """What has been read of one process."""

    def __init__(self) -> None:
        self.events = Events()
        self._defects: collections.Counter[str] = collections.Counter()
        self._gpus: dict[int, _Agent] = {}
        self._kernels: dict[int, _Symbol] = {}
        self._configs: set[object] = set()
        self._kinds: list[_Kind] = []
        self._messages: dict[int, str] = {}

    def add(self, keys: Keys, items: bytes) -> None:
        match keys:
            case ("agents",):
                agents = self._decoded(items, _Agent)
                self._gpus |= {each.id.handle: each for each in agents if each.type == _GPU}
            case ("kernel_symbols",):
                self._kernels |= {each.kernel_id: each for each in self._decoded(items, _Symbol)}
            case ("strings", "buffer_records"):
                self._kinds += self._decoded(items, _Kind)
            case ("strings", "marker_api"):
                self._messages |= {each.key: each.value for each in self._decoded(items, _Message)}
            case ("buffer_records", name) if name in (_KERNELS, _COPIES) or name.endswith("_api"):
                for record in self._decoded(items, _Record):
                    self._add_record(name, record)
            case ("buffer_records" | "callback_records", name):
                self._defects[unread(name)] += len(self._decoded(items, msgspec.Raw))

    def _add_record(self, group: str, record: _Record) -> None:
        link, dispatch = record.correlation_id.internal, record.dispatch_info
        own: object = None
        blocks = NONE
        if group == _KERNELS:
            sizes = _grid_and_block(dispatch.grid_size, dispatch.workgroup_size)
            blocks, config = math.prod(sizes[0]), (dispatch.kernel_id, sizes)
            if len(self._configs) < MAX_CONFIGS:
                self._configs.add(config)
            sizes = sizes if config in self._configs else ((), ())
            own = dispatch.kernel_id, dispatch.agent_id.handle, sizes
        elif group == _COPIES:
            own = record.dst_agent_id.handle, record.src_agent_id.handle
        elif group == _MARKERS:
            own = link
        stream = record.stream_id.handle
        self.events.add(
            (group, record.kind, record.operation, own),
            record.start_timestamp,
            record.end_timestamp,
            thread=record.thread_id,
            # Without HIP's calls, every stream is given as 0.
            stream=stream if stream > 0 else dispatch.queue_id.handle,
            link=link,
            task=link,
            blocks=blocks,
        )

    def _decoded(self, items: bytes, cls: type[T]) -> list[T]:
        try:
            return msgspec.json.decode(items, type=list[cls], strict=False)  # type: ignore[valid-type]
        except (msgspec.MsgspecError, RecursionError):
            pass
        try:
            one_by_one = msgspec.json.decode(items, type=list[msgspec.Raw])
        except (msgspec.MsgspecError, RecursionError):
            self._defects["text that is not JSON was skipped, with the events in it"] += 1
            return []
        if len(one_by_one) == 1:
            self._defects[SKIPPED] += 1
            return []
        return [item for raw in one_by_one for item in self._decoded(b"[%b]" % raw, cls)]

    def trace(self, path: Path) -> Trace:
        trace = self.events.trace(path, self._role_of)
        trace.name_device(next((each.product_name for each in self._gpus.values()), None))
        trace.note(self._defects)
        return trace

    def _role_of(self, key: tuple[str, int, int, Any]) -> Role | None:
        group, kind, operation, own = key
        if group == _KERNELS:
            kernel, agent, (grid, block) = own
            symbol = self._kernels.get(kernel) or _Symbol(kernel_name=f"<kernel {kernel}>")
            task = kineto.task_meaning("kernel", symbol.formatted_kernel_name or symbol.kernel_name)
            config = LaunchConfig.of(grid, block, symbol.arch_vgpr_count + symbol.accum_vgpr_count)
            return Role(task._replace(details=config.details), self._device_among((agent,)))
        names = self._kinds[kind].operations if 0 <= kind < len(self._kinds) else []
        name = names[operation] if 0 <= operation < len(names) else f"<{group} {operation}>"
        if group == _COPIES:
            return Role(kineto.task_meaning("memcpy", name), self._device_among(own))
        if group != _MARKERS:
            return Role(Meaning(name, "api"))
        if name.startswith("roctx") and "Range" not in name:
            return None  # a mark, a pause or a name
        return annotation(annotations.without_counters(self._messages.get(own, name)))

    def _device_among(self, agents: tuple[int, ...]) -> int:
        gpus = [self._gpus[each] for each in agents if each in self._gpus]
        if not gpus:
            return max(agents[0], 0)  # an agent that the file does not list is still a device
        return max(gpus[0].gpu_index if gpus[0].gpu_index >= 0 else gpus[0].logical_node_type_id, 0)
