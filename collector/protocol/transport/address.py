"""Service addresses."""

import glob
import os
import stat
from typing import NamedTuple

from collector.errors import InputError

ADDRESS_VARIABLE = "COLLECTOR_ADDRESS"
MAX_PATH_BYTES = 103  # sockaddr_un on macOS; Linux has four more


class Address(NamedTuple):
    """Where a service listens."""

    scheme: str  # unix, tcp or tls
    place: str  # an absolute path, or a host
    port: int = 0

    @property
    def is_remote(self) -> bool:
        return self.scheme != "unix"

    def __str__(self) -> str:
        if not self.is_remote:
            return f"unix:{self.place}"
        return f"{self.scheme}:{f'[{self.place}]' if ':' in self.place else self.place}:{self.port}"


def parse_address(text: str | None) -> Address:
    """With None, the default address. Raises InputError."""
    text = text or os.environ.get(ADDRESS_VARIABLE)
    if not text:
        return Address("unix", os.path.join(_private_folder(), "collector.sock"))
    scheme, _, rest = text.partition(":")
    if scheme in ("tcp", "tls"):
        return Address(scheme, *host_and_port(rest.removeprefix("//"), f"{scheme}:"))
    if scheme != "unix" or not rest or "\0" in rest:
        example = (
            f"unix:{text}" if "/" in text and scheme != "unix" else "unix:PATH or tcp:HOST:PORT"
        )
        raise InputError(f"{text!r} is not an address. Write it as {example}")
    return Address("unix", os.path.abspath(os.path.expanduser(rest)))


def host_and_port(text: str, prefix: str = "") -> tuple[str, int]:
    """With no host, it is the loopback interface."""
    host, _, port = text.rpartition(":")
    host = host.removeprefix("[").removesuffix("]") or "127.0.0.1"
    is_host = host.isprintable() and all(0 < len(part) < 64 for part in host.rstrip(".").split("."))
    if not (is_host and port.isascii() and port.isdecimal() and int(port[:9]) < 1 << 16):
        raise InputError(f"{prefix + text!r} is not an address. Write it as {prefix}HOST:PORT")
    return host, int(port)


def private_address() -> Address:
    """Where a service of this process's own listens, so that `collector capture` finds it."""
    name = f"run-{os.getpid()}-{os.urandom(4).hex()}.sock"
    return Address("unix", os.path.join(_private_folder(), name))


def service_addresses(text: str | None) -> list[Address]:
    """That address. With none, the default one and those of private services."""
    if text or os.environ.get(ADDRESS_VARIABLE):
        return [parse_address(text)]
    paths = glob.glob(os.path.join(glob.escape(_private_folder()), "run-*.sock"))
    return [parse_address(None), *(Address("unix", path) for path in sorted(paths))]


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
    if runtime and os.access(f"{runtime}/.", os.F_OK):  # `isdir` would swallow a job's TimeoutError
        return os.path.join(runtime, "collector")
    return f"/tmp/collector-{os.getuid()}"
