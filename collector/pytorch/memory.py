"""Samples the process's memory, and that of the devices that it uses."""

import contextlib
import os
import threading
from collections.abc import Callable
from time import monotonic_ns
from typing import Any

from collector.client.recorder import Recorder
from collector.protocol.kinds import NONE
from collector.pytorch.accelerator import accelerator_in_use
from collector.pytorch.hooks import safely

INTERVAL_S = 0.25


class MemorySampler:
    def __init__(self, recorder: Recorder, on_sample: Callable[[], None]) -> None:
        self._on_sample = on_sample
        self._recorder = recorder
        self._accelerator: str | None = None
        self._is_closed = threading.Event()
        threading.Thread(target=self._run, name="collector-memory", daemon=True).start()

    def close(self) -> None:
        self._is_closed.set()
        self._sample()

    def _run(self) -> None:
        safely(self._sample)
        while not self._is_closed.wait(INTERVAL_S):
            safely(self._sample)

    def _sample(self) -> None:
        recorder = self._recorder
        self._on_sample()
        found = accelerator_in_use()
        if found is not None and self._accelerator is None:
            self._accelerator = found[0]
            recorder.add_row("facts", name="accelerator", value=found[0])
        if not recorder.gate.admits(recorder.step):
            return
        with contextlib.suppress(OSError), open("/proc/self/statm", "rb") as file:
            self._add(None, "APP", int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE"))
        if found is not None:
            self._sample_devices(found[1])

    def _sample_devices(self, module: Any) -> None:
        # The allocator's own books. Asking the driver would make a context on every device.
        for device in range(module.device_count() if hasattr(module, "memory_reserved") else 0):
            if reserved := module.memory_reserved(device):
                self._add(device, "APP", reserved)
                self._add(device, "tensors", module.memory_allocated(device))

    def _add(self, device: int | None, component: str, size_bytes: int) -> None:
        step = self._recorder.step
        self._recorder.add_row(
            "memory",
            time_ns=monotonic_ns(),
            step=None if step == NONE else step,
            device=device,
            component=component,
            size_bytes=size_bytes,
        )
