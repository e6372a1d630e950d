"""The temporary folder to which the processes of one job write their samples."""

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
from pathlib import Path

_PREFIX = "collector-samples-"
_NEW_S = 60  # its maker may not have locked it yet


class SampleFolder:
    """It is locked while its `collector run` lives. One that a kill has left goes at the next run.

    Making one raises OSError.
    """

    def __init__(self) -> None:
        for path in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
            with contextlib.suppress(OSError):
                _remove_if_left(path)
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX))
        self._lock: int | None = os.open(self.path, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_EX)

    def remove(self) -> None:
        if (lock := self._lock) is not None:
            self._lock = None
            shutil.rmtree(self.path, ignore_errors=True)
            os.close(lock)


def _remove_if_left(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        info = os.fstat(fd)
        if info.st_uid == os.getuid() and time.time() - info.st_mtime > _NEW_S:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(path)
    finally:
        os.close(fd)
