"""Samples the process's memory, and that of the devices that it uses."""

import contextlib
import mmap
import threading
from collections.abc import Callable
from time import monotonic_ns

from collector.client.instrument import (
    Instrument,
    start_thread,
)
from collector.frameworks.pytorch.device.accelerator import accelerator_in_use
from collector.frameworks.pytorch.hooks import safely
from collector.vocabulary.kinds import NONE
from collector.vocabulary.names import (
    ACCELERATOR,
)

INTERVAL_S = 0.25


class MemorySampler:
    """A thread that records the memory in use, a few times a second."""

    def __init__(self, instrument: Instrument, on_sample: Callable[[], None]) -> None:
        self._on_sample = on_sample
        self._instrument = instrument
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
        instrument = self._instrument
        self._on_sample()
        found = accelerator_in_use()
        if found is not None and self._accelerator is None:
            self._accelerator = found.name
            instrument.add_fact(ACCELERATOR, found.name)
        if not instrument.is_recording:
            return
        samples: list[tuple[int | None, str, int]] = []
        with contextlib.suppress(OSError), open("/proc/self/statm", "rb") as file:
            samples.append((None, "process", int(file.read().split()[1]) * mmap.PAGESIZE))
        # The allocator's own books. Asking the driver would make a context on every device.
        if found is not None and hasattr(module := found.module, "memory_reserved"):
            for device in range(module.device_count()):
                if reserved := module.memory_reserved(device):
                    samples.append((device, "process", reserved))
                    samples.append((device, "tensors", module.memory_allocated(device)))
        time_ns, step = monotonic_ns(), instrument.steps.current
        when = {"time_ns": time_ns, "step": None if step == NONE else step}
        for place, component, size_bytes in samples:
            instrument.add_row(
                "memory", **when, device=place, component=component, size_bytes=size_bytes
            )
