"""The memory that a client writes to."""

import fcntl
import mmap
import os
import weakref

from collector.protocol.memory import MEMORY_VERSION, ORDERED_STORES, memory_bytes
from collector.protocol.packets import Geometry

PYTHON_LANE, NATIVE_LANE = range(2)

# Pages cost nothing until they are first written, so a job pays only for the regions it uses.
GEOMETRY = Geometry(
    version=MEMORY_VERSION,
    lanes=2,
    span_slots=1 << 18,  # 16 MiB: rides out a stall of 1.5 s at 170,000 operators a second
    open_slots=1 << 13,
    label_bytes=16 << 20,
    attribute_bytes=4 << 20,
    packet_bytes=16 << 20,
    dump_bytes=32 << 20,
)


class Segment:
    """A sealed memfd where the service can read it safely, else memory of the process's own."""

    def __init__(self) -> None:
        self.geometry = GEOMETRY
        size = memory_bytes(self.geometry)
        self.fd = _sealed_file(size)
        if self.fd is None:
            self.memory = private_memory(size)
        else:
            self.memory = mmap.mmap(self.fd, size)
            weakref.finalize(self, os.close, self.fd).atexit = False


def private_memory(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)


def _sealed_file(size: int) -> int | None:
    if not ORDERED_STORES or not hasattr(os, "memfd_create"):
        return None
    try:
        fd = os.memfd_create("collector", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    except OSError:
        return None
    try:
        os.ftruncate(fd, size)
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
    except OSError:
        os.close(fd)
        return None
    return fd
