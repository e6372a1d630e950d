"""A plain blocking connection to the service."""

import collections
import contextlib
import select
import socket
from collections.abc import Sequence
from typing import Any, Self, TypeVar

from collector.errors import NoServiceError, ProtocolError, ServiceError
from collector.protocol import codec
from collector.protocol.address import ShortPath, is_trusted
from collector.protocol.packets import Packet, Refused, Report, Request

P = TypeVar("P", bound=Packet)

# A job may have restored SIGPIPE's default, and a dead service must not kill it.
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)
_CONNECT_TIMEOUT_S = 2.0


class RefusedError(ServiceError):
    """The service ended the connection and said why. Trying again will not help."""


class Connection:
    """Sends and receives packets. Every failure is a ServiceError."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._decoder = codec.Decoder()
        self._received: collections.deque[Packet] = collections.deque()
        if not is_trusted(path):
            raise ServiceError(f"the folder of {path} is open to other users. Remove it.")
        self._socket = socket.socket(socket.AF_UNIX)
        try:
            self._socket.settimeout(_CONNECT_TIMEOUT_S)
            with ShortPath(path) as short:
                self._socket.connect(short)
            self._socket.settimeout(None)
        except OSError as error:
            self._socket.close()
            raise NoServiceError(
                f"no service answers at unix:{path} ({error.strerror or error}). "
                "Start one with `collector start`, or check the address."
            ) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._socket.close()

    def end_sending(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, packet: Packet, fds: Sequence[int] = ()) -> None:
        frame = memoryview(codec.encode(packet))
        try:
            if fds:
                rights = b"".join(fd.to_bytes(4, "little") for fd in fds)
                ancillary = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)]
                frame = frame[self._socket.sendmsg([frame], ancillary, _NO_SIGNAL) :]
            if frame:
                self._socket.sendall(frame, _NO_SIGNAL)
        except OSError:
            while self.receive(0):  # a refusal says more than a broken pipe
                pass
            raise self._lost() from None

    def nudge(self, frame: bytes) -> None:
        """Sends a few bytes, which go whole or not at all, and never waits or fails."""
        try:  # noqa: SIM105 - the job waits for this call
            self._socket.send(frame, socket.MSG_DONTWAIT | _NO_SIGNAL)
        except OSError:
            pass

    def receive(self, timeout_s: float | None) -> Packet | None:
        """The next packet, or None if the service is silent for that long."""
        while not self._received:
            if not readable([self.fileno()], timeout_s):
                return None
            try:
                data = self._socket.recv(1 << 16)
                self._received.extend(packet for packet, _ in self._decoder.feed(data))
            except OSError:
                raise self._lost() from None
            except ProtocolError as error:
                raise RefusedError(f"cannot talk to unix:{self.path}: {error}") from None
            if not data:
                raise self._lost()
        packet = self._received.popleft()
        if isinstance(packet, Refused):
            raise RefusedError(f"the service at unix:{self.path} refused: {packet.reason}")
        return packet

    def expect(self, wanted: type[P] | tuple[type[P], ...], timeout_s: float | None) -> P:
        """The next packet of one type; others are skipped."""
        while (packet := self.receive(timeout_s)) is not None:
            if isinstance(packet, wanted):
                return packet
        raise silence(self.path, timeout_s or 0)

    def wait_closed(self, timeout_s: float) -> None:
        """After a goodbye: the service hangs up once it has stored everything."""
        with contextlib.suppress(ServiceError):
            while self.receive(timeout_s):
                pass

    def _lost(self) -> ServiceError:
        return ServiceError(f"the service at unix:{self.path} closed the connection. See its log.")


def silence(path: str, timeout_s: float) -> ServiceError:
    return ServiceError(
        f"the service at unix:{path} did not answer in {timeout_s:g} s. "
        "It may be stopped or overloaded: look at its process and its log."
    )


def command(path: str, request: Request, timeout_s: float | None = 10.0) -> dict[str, Any]:
    """The body of the service's answer to `Status`, `Configure` or `Shutdown`."""
    with Connection(path) as connection:
        connection.send(request)
        return connection.expect(Report, timeout_s).body


def readable(fds: Sequence[int], timeout_s: float | None) -> bool:
    """Waits until one of `fds` can be read. Unlike `select`, it takes any descriptor number."""
    poll = select.poll()
    for fd in fds:
        poll.register(fd, select.POLLIN)
    return bool(poll.poll(None if timeout_s is None else timeout_s * 1000))
