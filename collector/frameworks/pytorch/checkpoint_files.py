"""Tells which files a job saves and loads, which shows the checkpoint that it has resumed from.

A file is known by its size and the time of its last change. So a rename or a link does not hide it,
and each save to one path is another file. A folder or a URL is known by its path. Only a hash of
either is stored.
"""

import hashlib
import json
import os
import stat
import threading
import time

from collector.client.instrument import Instrument, ignoring
from collector.frameworks.pytorch.hooks import Exits
from collector.vocabulary.names import LOADED, SAVED

# Of one process. A dataset may save or load a file for each sample.
MAX_TOLD = {SAVED: 10_000, LOADED: 256}


class CheckpointFiles:
    """`arguments` are those of a call, among which one names the file."""

    def __init__(self, instrument: Instrument) -> None:
        self._instrument = instrument
        self._room = dict(MAX_TOLD)

    def save(self, exits: Exits, *arguments: object) -> None:
        # What another thread writes is the state of some earlier step.
        if threading.current_thread() is threading.main_thread():
            self._watch(SAVED, exits, arguments)

    def load(self, exits: Exits, *arguments: object) -> None:
        self._watch(LOADED, exits, arguments)

    def _watch(self, name: str, exits: Exits, arguments: tuple[object, ...]) -> None:
        if self._instrument.process.is_helper or not self._room[name]:
            return
        if (path := next(filter(None, map(_path_of, arguments)), None)) is None:
            return
        # A call may leave the writing to a thread or to another rank, and the old file in place.
        old = _identity(path) if name == SAVED and os.path.isfile(path) else None

        def tell() -> None:
            if exits.error is None and self._room[name] and (new := _identity(path)) != old and new:
                self._room[name] -= 1
                file = hashlib.sha256(os.fsencode(new)).hexdigest()[:16]
                self._instrument.add_fact(name, json.dumps({"file": file, "ns": time.time_ns()}))

        exits.append(tell)


def _path_of(argument: object) -> str | None:
    """Of a path, an open file, or a storage of `torch.distributed.checkpoint`."""
    if hasattr(type(argument), "write") or hasattr(type(argument), "read"):
        argument = getattr(argument, "name", None)
    elif hasattr(type(argument), "validate_checkpoint_id"):
        argument = getattr(argument, "path", None)
    return os.fsdecode(argument) if isinstance(argument, str | os.PathLike) else None


def _identity(path: str) -> str | None:
    if "://" in path:
        return path
    with ignoring(OSError, ValueError):
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            return os.path.realpath(path)
        return f"{status.st_size} {status.st_mtime_ns}"
    return None
