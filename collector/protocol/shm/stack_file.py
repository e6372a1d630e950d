"""The file to which a client's faulthandler writes its threads' stacks."""

import contextlib
import fcntl
import os

from collector.protocol import linux

MAX_STACK_BYTES = 256 << 10


def read_stacks(fd: int | None) -> str:
    """Its end, or nothing if there is no such file."""
    if fd is not None:
        with contextlib.suppress(OSError):
            fcntl.fcntl(fd, linux.F_GET_SEALS)  # a memfd, which cannot block
            start = max(0, os.fstat(fd).st_size - MAX_STACK_BYTES)
            return os.pread(fd, MAX_STACK_BYTES, start).decode(errors="replace")
    return ""
