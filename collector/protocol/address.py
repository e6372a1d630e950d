"""Service addresses."""

import glob
import os
import stat

from collector.errors import InputError

ADDRESS_VARIABLE = "COLLECTOR_ADDRESS"
MAX_PATH_BYTES = 103  # sockaddr_un on macOS; Linux has four more


def socket_path(address: str | None) -> str:
    """The absolute path of the socket at `address`, or at the default address."""
    address = address or os.environ.get(ADDRESS_VARIABLE)
    if not address:
        return os.path.join(_private_folder(), "collector.sock")
    scheme, _, path = address.partition(":")
    if scheme == "tcp":
        raise InputError(f"cannot use {address!r}: TCP is not supported yet. Use unix:PATH.")
    if scheme != "unix" or not path or "\0" in path:
        example = address if "/" in address and scheme != "unix" else "/tmp/collector.sock"
        raise InputError(f"{address!r} is not an address. Write it as unix:{example}")
    return os.path.abspath(os.path.expanduser(path))


def private_service_path() -> str:
    """Where a service of this process's own listens, so that `collector capture` finds it."""
    return os.path.join(_private_folder(), f"run-{os.getpid()}-{os.urandom(4).hex()}.sock")


def service_paths(address: str | None) -> list[str]:
    """The socket at `address`. With none, the default one and those of private services."""
    if address or os.environ.get(ADDRESS_VARIABLE):
        return [socket_path(address)]
    pattern = os.path.join(glob.escape(_private_folder()), "run-*.sock")
    return [socket_path(None), *sorted(glob.glob(pattern))]


def is_trusted(path: str) -> bool:
    """False if `path` is in the default folder and another user could have put it there."""
    folder = os.path.dirname(path)
    if folder != _private_folder():
        return True
    try:
        info = os.lstat(folder)
    except OSError:
        return True  # nothing is there
    return stat.S_ISDIR(info.st_mode) and info.st_uid == os.getuid() and not info.st_mode & 0o022


class ShortPath:
    """A context that gives a name for a socket's path which fits `sockaddr_un`."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._folder: int | None = None

    def __enter__(self) -> str:
        if len(os.fsencode(self._path)) <= MAX_PATH_BYTES or not hasattr(os, "O_PATH"):
            return self._path
        folder, name = os.path.split(self._path)
        self._folder = os.open(folder, os.O_PATH)
        return f"/proc/self/fd/{self._folder}/{name}"

    def __exit__(self, *_: object) -> None:
        if self._folder is not None:
            os.close(self._folder)


def _private_folder() -> str:
    # Not $TMPDIR: batch systems set it for each job, and the job must find the service.
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    if runtime and os.path.isdir(runtime):
        return os.path.join(runtime, "collector")
    return f"/tmp/collector-{os.getuid()}"
