"""A peer over TCP, with or without TLS."""

import contextlib
import math
import socket
import ssl

import trio

from collector.errors import ProtocolError
from collector.protocol.transport.tcp import tune
from collector.service.transport.peer import FAREWELL_S, RECEIVE_BYTES, Peer

MAX_LAST_BYTES = 32 << 20  # after `stop_listening`: more than the kernel's buffers hold
_GONE = (trio.BrokenResourceError, trio.ClosedResourceError, OSError)


class RemotePeer(Peer):
    """A peer that has come over TCP."""

    is_remote = True

    def __init__(self, sock: socket.socket, name: str, *, wants_tls: bool) -> None:
        super().__init__(name)
        with contextlib.suppress(OSError):  # it may be gone already
            tune(sock)
        self._wants_tls = wants_tls
        self._socket = trio.socket.from_stdlib_socket(sock)
        self._stream: trio.abc.Stream = trio.SocketStream(self._socket)
        self._bytes_left = math.inf

    async def secure(self, context: ssl.SSLContext | None) -> None:
        """Raises ProtocolError, which a peer that speaks no TLS can be told in the clear."""
        if not self._wants_tls:
            return
        assert context is not None
        try:
            start = await self._socket.recv(3, socket.MSG_PEEK)
            if start and (start[0] != 0x16 or start[2:] == b"\0"):
                raise ProtocolError("this port speaks TLS; use tls: in its address")
            stream = trio.SSLStream(self._stream, context, server_side=True, https_compatible=True)
            self._stream = stream
            await stream.do_handshake()
        except _GONE as error:
            cause = getattr(error.__cause__, "reason", None) or "the peer hung up"
            raise ProtocolError(f"the TLS handshake failed: {cause}") from None

    async def _read(self, most: int) -> bytes | bytearray:
        try:
            data = await self._stream.receive_some(most) if self._bytes_left > 0 else b""
        except _GONE as error:
            self.went_silent = not isinstance(error.__cause__, ConnectionError | ssl.SSLError)
            return b""
        self._bytes_left -= len(data)
        return data

    async def _write(self, data: bytearray) -> bool:
        try:
            await self._stream.send_all(data)
        except _GONE as error:
            self.went_silent |= isinstance(error.__cause__, TimeoutError)
            return False
        return True

    def _ended_in_a_frame(self) -> None:
        """A link is cut wherever it is cut, and the client resends."""

    def stop_listening(self) -> None:
        # Over TCP this ends only the waiting, so a flood needs a bound too.
        self.was_cut, self._bytes_left = True, min(self._bytes_left, MAX_LAST_BYTES)
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)

    def descriptors(self) -> list[int]:
        return [self._socket.fileno()]

    def hang_up(self) -> None:
        self._bytes_left = 0
        self._socket.close()

    async def close(self) -> None:
        """Closing with input unread would reset the link, and might lose our last word."""
        try:
            with contextlib.suppress(*_GONE), trio.move_on_after(FAREWELL_S):
                self._socket.shutdown(socket.SHUT_WR)
                while await self._socket.recv(RECEIVE_BYTES):
                    pass
        finally:
            self.hang_up()
