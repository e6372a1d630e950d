"""Samples the process's memory, and that of the devices that it uses."""

import contextlib
import mmap
import threading
from collections.abc import Callable
from time import monotonic_ns

from collector.client.recorder import Recorder
from collector.client.rows import add_memory
from collector.client.threads import start_thread
from collector.pytorch.accelerator import accelerator_in_use
from collector.pytorch.hooks import safely

INTERVAL_S = 0.25


class MemorySampler:
    def __init__(self, recorder: Recorder, on_sample: Callable[[], None]) -> None:
        self._on_sample = on_sample
        self._recorder = recorder
        self._accelerator: str | None = None
        self._is_closed = threading.Event()
        self._thread = start_thread("memory", self._run)

    def close(self) -> None:
        self._is_closed.set()
        self._thread.join(1)  # a thread that is inside torch as Python ends aborts the process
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
        samples: list[tuple[int | None, str, int]] = []
        with contextlib.suppress(OSError), open("/proc/self/statm", "rb") as file:
            samples.append((None, "process", int(file.read().split()[1]) * mmap.PAGESIZE))
        # The allocator's own books. Asking the driver would make a context on every device.
        if found is not None and hasattr(module := found[1], "memory_reserved"):
            for device in range(module.device_count()):
                if reserved := module.memory_reserved(device):
                    samples.append((device, "process", reserved))
                    samples.append((device, "tensors", module.memory_allocated(device)))
        time_ns = monotonic_ns()
        for place, component, size_bytes in samples:
            add_memory(recorder, size_bytes, place, component, time_ns)
