"""Samples the process's memory, that of the devices that it uses, and the room that is left."""

import os
from collections.abc import Callable
from time import monotonic_ns
from typing import Any

from collector.client.instrument import Flag, Instrument, start_thread
from collector.formats import linux_memory
from collector.frameworks.pytorch.device.accelerator import accelerator_in_use
from collector.frameworks.pytorch.gpu_uuids import GpuUuids
from collector.frameworks.pytorch.hooks import safely
from collector.frameworks.pytorch.memory.blocks import Blocks
from collector.vocabulary.allocations import DEVICE
from collector.vocabulary.kinds import NONE
from collector.vocabulary.names import ACCELERATOR, ALLOCATOR_RETRIES

INTERVAL_S = 0.25
# Limits and shares cost more to read than the rest: for a share, Linux walks every page.
LEAST_PAUSE_NS, PAUSE_PER_COST = 10**9, 100
_ROOM_COLUMNS = ("device", "used_bytes", "share_bytes", "limit", "limit_bytes", "room_bytes")

Row = dict[str, Any]


class MemorySampler:
    """A thread that records the memory in use, a few times a second."""

    def __init__(
        self, instrument: Instrument, blocks: Blocks, on_sample: Callable[[], None]
    ) -> None:
        self._on_sample = on_sample
        self._instrument = instrument
        self._blocks = blocks
        self._accelerator: str | None = None
        self._gpu_uuids = GpuUuids(instrument)
        self._cgroup: linux_memory.Cgroup | None = None
        self._limits_due_ns = 0
        self._retries: dict[int, int] = {}
        self._is_closed = Flag()
        self._ended = start_thread("memory", self._run)

    def close(self) -> None:
        self._is_closed.set()
        self._ended.wait(1)  # a thread that is inside torch as Python ends aborts the process
        self._limits_due_ns = 0  # the job may just have set the one that ends it
        self._sample()

    def _run(self) -> None:
        self._cgroup = linux_memory.cgroup_of(os.getpid())
        safely(self._sample)
        while not self._is_closed.wait(INTERVAL_S):
            safely(self._sample)

    def _sample(self) -> None:
        instrument = self._instrument
        self._on_sample()
        found = accelerator_in_use()
        if found is not None and self._accelerator is None:
            self._accelerator = found.name
            instrument.add_fact(ACCELERATOR, found.name)
        if not instrument.is_recording:
            return
        totals: list[tuple[int | None, str, int]] = []
        backend: Any = found and found.module
        reserved = _reserved(backend)
        self._gpu_uuids.tell(backend, reserved)
        for device, size_bytes in reserved.items():
            totals.append((device, "process", size_bytes))
            totals.append((device, "tensors", backend.memory_allocated(device)))
        use, time_ns = linux_memory.own_use(), monotonic_ns()
        self._blocks.note_sample(time_ns)
        for device in reserved if hasattr(backend, "memory_stats") else ():
            self._note_retries(device, backend.memory_stats(device), time_ns)
        step = instrument.steps.current
        when = {"time_ns": time_ns, "step": None if step == NONE else step}
        if use is not None:
            totals.insert(0, (None, "process", use.resident))
            rooms = self._rooms(use, backend, reserved)
            self._add("memory_room", [dict.fromkeys(_ROOM_COLUMNS) | each | when for each in rooms])
        names = ("device", "component", "size_bytes")
        self._add("memory", [dict(zip(names, each, strict=True)) | when for each in totals])

    def _note_retries(self, device: int, statistics: dict[str, int], time_ns: int) -> None:
        count = statistics.get("num_alloc_retries", 0)
        if count != self._retries.get(device, 0):
            self._retries[device] = count
            row = {"time_ns": time_ns, "device": device, "value": float(count)}
            self._add("samples", [row | {"name": ALLOCATOR_RETRIES}])

    def _rooms(self, use: linux_memory.Use, backend: Any, reserved: dict[int, int]) -> list[Row]:
        # Files' pages are left out, as Linux can drop them, and so are the recording's own.
        own_bytes = self._instrument.process.recording_bytes()
        host: Row = {"used_bytes": use.anonymous + max(use.shared - own_bytes, 0)}
        if (began_ns := monotonic_ns()) < self._limits_due_ns:
            return [host]
        host["share_bytes"] = linux_memory.own_share()
        if room := linux_memory.least_room(use, self._cgroup):
            host |= room._asdict()
        rows = [host]
        if hasattr(backend, "get_device_properties"):
            for device, size_bytes in reserved.items():
                whole = backend.get_device_properties(device).total_memory
                row = {"device": device, "used_bytes": size_bytes}
                rows.append(row | {"limit": DEVICE, "limit_bytes": whole})
        pause_ns = max(LEAST_PAUSE_NS, PAUSE_PER_COST * (monotonic_ns() - began_ns))
        self._limits_due_ns = began_ns + min(pause_ns, 60 * LEAST_PAUSE_NS)
        return rows

    def _add(self, table: str, rows: list[Row]) -> None:
        if rows:
            self._instrument.add_rows(table, **{n: [row[n] for row in rows] for n in rows[0]})


def _reserved(backend: Any) -> dict[int, int]:
    """By the allocator's own books. Asking the driver would make a context on every device."""
    if not hasattr(backend, "memory_reserved"):
        return {}
    sizes = {device: backend.memory_reserved(device) for device in range(backend.device_count())}
    return {device: size_bytes for device, size_bytes in sizes.items() if size_bytes}
