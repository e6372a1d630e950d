"""Linux's calls for files in memory and for watching a process, through the C library.

Python has them only if it was built on a recent system. conda's builds are not, and would else go
without shared memory.
"""

import ctypes
import errno
import os
import sys

F_ADD_SEALS, F_GET_SEALS = 1033, 1034
F_SEAL_SHRINK, F_SEAL_GROW = 2, 4
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_SYS_PIDFD_OPEN = 434  # on every architecture


def memfd_create(name: str) -> int:
    """A file in memory that can be sealed. Raises OSError."""
    return _call("memfd_create", name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)


def pidfd_open(pid: int) -> int:
    """A descriptor that is readable once the process has ended. Raises OSError."""
    return _call("syscall", *map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0)))


def _call(name: str, *arguments: object) -> int:
    function = getattr(ctypes.CDLL(None, use_errno=True), name, None)
    if sys.platform != "linux" or function is None:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    if (result := int(function(*arguments))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
