"""One accepted connection: packets in, packets out, and whether the process behind it lives."""

import array
import contextlib
import fcntl
import mmap
import os
import select
import socket
from collections.abc import Iterator

import trio

from collector.errors import ProtocolError
from collector.protocol import codec
from collector.protocol.memory import MEMORY_VERSION, ORDERED_STORES, memory_bytes
from collector.protocol.packets import Geometry, Packet
from collector.service.process import Process

RECEIVE_BYTES = 256 << 10
MAX_UNSENT_BYTES = 4 << 20
MAX_STACK_BYTES = 256 << 10
FAREWELL_S = 1.0  # for a last word to a peer that may not be reading
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)
_CLOSE_ON_EXEC = getattr(socket, "MSG_CMSG_CLOEXEC", 0)


class Peer:
    def __init__(self, sock: trio.socket.SocketType) -> None:
        self._socket = sock
        self._decoder = codec.Decoder()
        self._decoded: Iterator[tuple[Packet, int]] = iter(())
        self.process = Process(sock)
        self._fds: list[int] = []  # the shared memory, and the file of stacks
        self._unsent = bytearray()
        self._has_unsent = trio.Event()
        self._is_deaf = False
        self.was_cut = False  # this side stopped listening while the peer was still there

    async def receive(self) -> tuple[Packet, int] | None:
        """The next packet and its size, or None at the end. Raises ProtocolError."""
        while (received := next(self._decoded, None)) is None:
            try:
                data, ancillary, _, _ = await self._socket.recvmsg(
                    RECEIVE_BYTES, socket.CMSG_LEN(8), _CLOSE_ON_EXEC
                )
            except ConnectionError:  # it died with replies unread
                data, ancillary = b"", []
            self._keep_descriptor(ancillary)
            if not data:
                if self._decoder.pending_bytes and not self.was_cut:
                    raise ProtocolError("the connection ended in the middle of a frame")
                return None
            self._decoded = self._decoder.feed(data)
        return received

    async def wait_for_end(self) -> None:
        with contextlib.suppress(ProtocolError):
            while await self.receive() is not None:
                pass

    def _keep_descriptor(self, ancillary: list[tuple[int, int, bytes]]) -> None:
        for level, kind, data in ancillary:
            if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
                for fd in array.array("i", data[: len(data) // 4 * 4]):
                    if len(self._fds) < 2:
                        self._fds.append(fd)
                    else:
                        os.close(fd)

    def map_memory(self, geometry: Geometry | None) -> mmap.mmap | None:
        """The client's shared memory, or None if it must send its packets instead."""
        fd = self._fds[0] if self._fds else None
        if fd is None or geometry is None or geometry.version != MEMORY_VERSION:
            return None
        size = memory_bytes(geometry)
        try:
            # A file that shrank under us would end the whole service with SIGBUS.
            is_sealed = fcntl.fcntl(fd, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK
            if not ORDERED_STORES or not is_sealed or os.fstat(fd).st_size < size:
                return None
            return mmap.mmap(fd, size)
        except (OSError, AttributeError):
            return None

    def send(self, packet: Packet) -> None:
        """Queues a packet. A peer that does not read what it asks for loses its connection."""
        frame = codec.encode(packet)
        if len(self._unsent) > MAX_UNSENT_BYTES:
            self._is_deaf = True
            self.stop_listening()
        if not self._is_deaf:
            self._unsent += frame
            self._has_unsent.set()

    async def keep_sending(self) -> None:
        while True:
            await self._has_unsent.wait()
            self._has_unsent = trio.Event()
            await self._send_all()

    async def _send_all(self) -> None:
        try:
            while self._unsent:
                sent = await self._socket.send(self._unsent[:RECEIVE_BYTES], _NO_SIGNAL)
                del self._unsent[:sent]
        except OSError:
            self._is_deaf = True
            self._unsent.clear()

    async def watch_process(self) -> None:
        """Ends the input when the process dies, even if a child of its still holds the socket."""
        await self.process.watch()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)

    def read_stacks(self) -> str:
        """The end of the file to which the client's faulthandler writes, if it gave us one."""
        with contextlib.suppress(OSError, IndexError, AttributeError):
            fcntl.fcntl(fd := self._fds[1], fcntl.F_GET_SEALS)  # a memfd, which cannot block
            start = max(0, os.fstat(fd).st_size - MAX_STACK_BYTES)
            return os.pread(fd, MAX_STACK_BYTES, start).decode(errors="replace")
        return ""

    def stop_listening(self) -> None:
        """What the peer has sent can still be received, and then the input ends."""
        with contextlib.suppress(OSError, ValueError):
            poll = select.poll()
            poll.register(self._socket, getattr(select, "POLLRDHUP", select.POLLHUP))
            self.was_cut = self.was_cut or not poll.poll(0)
            self._socket.shutdown(socket.SHUT_RD)

    async def close(self) -> None:
        try:
            with trio.move_on_after(FAREWELL_S):
                await self._send_all()
        finally:
            with contextlib.suppress(OSError):  # a fork of the host may hold the socket too
                self._socket.shutdown(socket.SHUT_RDWR)
            self._socket.close()
            self.process.close()
            for fd in self._fds:
                os.close(fd)
