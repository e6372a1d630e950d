"""A client's thread: it keeps the connection, and sends the data where memory is not shared.

The job's threads never wait on the socket. They write to memory, and hand requests to this thread.
"""

import contextlib
import itertools
import os
import queue
import threading
import time
from collections.abc import Callable
from typing import NoReturn

import attrs

from collector.client.connection import Connection, RefusedError, readable, silence
from collector.client.segment import Segment
from collector.client.warn import warn_once
from collector.errors import ProtocolError, ServiceError
from collector.protocol import codec
from collector.protocol.drain import Drain
from collector.protocol.packets import Ack, Goodbye, Hello, Packet, Reply, Request, Wake, Welcome

WELCOME_TIMEOUT_S = 2.0  # how long a job's start waits for the capture options
RETRY_S = 0.25
SEND_INTERVAL_S = 0.025
_CLOSED = "the client is closed. Connect again."
_WAKE = codec.encode(Wake())


@attrs.define
class _Pending:
    packet: Request
    answer: "queue.SimpleQueue[Reply | ServiceError]" = attrs.field(factory=queue.SimpleQueue)
    sent_on: Connection | None = None


class Link:
    """Connects, and reconnects for as long as the client lives."""

    def __init__(self, path: str, hello: Hello, segment: Segment, stacks_fd: int | None) -> None:
        self._stacks_fd = stacks_fd
        self.path = path
        self.shared = False
        self.was_connected = False
        self.lost_at: float | None = None  # on the monotonic clock, while there is no service
        self.said_goodbye = False
        self.is_refused = False
        self.failure = ServiceError(_CLOSED)
        self.stalled = False  # a request timed out, and the service has said nothing since
        self._hello = hello
        self._segment = segment
        self._connection: Connection | None = None
        self._pending: dict[int, _Pending] = {}
        self._requests = itertools.count(1)
        self._leaving = False
        self._settled = threading.Event()
        self._bell = os.pipe()
        os.set_blocking(self._bell[0], False)
        os.set_blocking(self._bell[1], False)
        self._thread: threading.Thread | None = None

    def __del__(self) -> None:
        for fd in getattr(self, "_bell", ()):
            with contextlib.suppress(OSError, TypeError, AttributeError):
                os.close(fd)

    def start(self, on_packet: Callable[[Packet], None]) -> None:
        """Returns once the service has welcomed us, is known to be absent, or is slow."""
        self._thread = threading.Thread(
            target=self._run, args=(on_packet,), name="collector-link", daemon=True
        )
        self._thread.start()
        self.stalled = not self._settled.wait(WELCOME_TIMEOUT_S)

    def set_rank(self, rank: int) -> None:
        self._hello = attrs.evolve(self._hello, rank=rank)

    def wake(self) -> None:
        """Has the memory read now rather than at the next poll."""
        connection = self._connection
        if not self.shared:
            self._ring()
        elif connection is not None:
            connection.nudge(_WAKE)

    def ask(self, request: Request, timeout_s: float) -> Reply:
        """The service's answer, which follows everything recorded so far. Raises ServiceError."""
        number = next(self._requests)
        pending = self._pending[number] = _Pending(attrs.evolve(request, request=number))
        try:
            if self._leaving:
                raise ServiceError(str(self.failure))
            self._ring()
            answer = pending.answer.get(timeout=timeout_s)
        except queue.Empty:
            self.stalled = True
            raise silence(self.path, timeout_s) from None
        finally:
            del self._pending[number]
        if isinstance(answer, ServiceError):
            raise ServiceError(str(answer))
        return answer

    def close(self, timeout_s: float) -> None:
        """Says goodbye, and waits for the service to store the rest."""
        self._leaving = True
        self._ring()
        if self._thread is not None:
            self._thread.join(timeout_s)

    def leave(self) -> None:
        """Says goodbye without waiting. With shared memory the service needs no more of us."""
        self._leaving = self.said_goodbye = True
        if self._connection is not None:
            self._connection.nudge(codec.encode(Goodbye()))

    def abandon(self) -> None:
        """In a forked child: a socket held here would hide the parent's death."""
        self._leaving = True
        self._thread = None
        self.shared = True  # so that `wake` rings no bell of the parent's
        self.was_connected = False
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _ring(self) -> None:
        with contextlib.suppress(OSError):
            os.write(self._bell[1], b"!")

    def _sleep(self, fds: list[int], timeout_s: float | None) -> None:
        readable([self._bell[0], *fds], timeout_s)
        with contextlib.suppress(OSError):
            os.read(self._bell[0], 4096)

    def _run(self, on_packet: Callable[[Packet], None]) -> None:
        while True:
            last_try = self._leaving
            waiting = list(self._pending.values())
            try:
                with Connection(self.path) as self._connection:
                    waiting = []  # they get another try, whatever happens to this connection
                    self._serve(self._connection, on_packet)
            except (RefusedError, ProtocolError) as error:
                self.failure = ServiceError(str(error))
                self._leaving = last_try = True
                self.was_connected, self.is_refused = False, True
                warn_once(f"refused {self.path}", f"{error} Nothing more is recorded.")
            except ServiceError as error:
                self.failure = error
            except OSError as error:  # no descriptor is left, say
                self.failure = ServiceError(f"cannot reach unix:{self.path}: {error}")
            self._connection = None
            self.lost_at = self.lost_at or time.monotonic()
            self._settled.set()
            done = last_try or self.said_goodbye
            for pending in list(self._pending.values()) if done else waiting:
                pending.answer.put(self.failure)
            if done:
                return
            self._sleep([], RETRY_S)

    def _serve(self, connection: Connection, on_packet: Callable[[Packet], None]) -> NoReturn:
        segment = self._segment
        fds = (
            []
            if segment.fd is None
            else [fd for fd in (segment.fd, self._stacks_fd) if fd is not None]
        )
        hello = attrs.evolve(self._hello, memory=segment.geometry if fds else None)
        connection.send(hello, fds)
        self._hello = attrs.evolve(self._hello, reconnect=True)
        self.shared = bool(fds)  # until the service says otherwise
        while not isinstance(welcome := connection.receive(None), Welcome):
            if welcome is not None:
                on_packet(welcome)
        self.shared = welcome.shared
        drain = None
        if not welcome.shared:
            drain = Drain(segment.memory, segment.geometry, dict(welcome.cursors))
        self.was_connected, self.lost_at, self.stalled = True, None, False
        self.failure = ServiceError(_CLOSED)
        on_packet(welcome)
        self._settled.set()

        def listen(timeout_s: float | None) -> None:
            while (packet := connection.receive(timeout_s)) is not None:
                self.stalled = False
                if isinstance(packet, Ack) and drain is not None:
                    drain.release(packet.channel, packet.seq)
                elif isinstance(packet, Reply):
                    if pending := self._pending.get(packet.request):
                        pending.answer.put(packet)
                else:
                    on_packet(packet)

        while True:
            # Taken before the memory is read, so that they follow all that came before them.
            leaving = self._leaving
            unsent = [p for p in list(self._pending.values()) if p.sent_on is not connection]
            for packet, _ in drain.packets() if drain else ():
                connection.send(packet)
                listen(0)
            for pending in unsent:
                pending.sent_on = connection
                connection.send(pending.packet)
            if leaving:
                for packet, _ in drain.remains(time.monotonic_ns()) if drain else ():
                    connection.send(packet)
                connection.send(Goodbye())
                self.said_goodbye = True
                listen(None)  # until the service has stored the rest and hangs up
            listen(0)
            self._sleep([connection.fileno()], SEND_INTERVAL_S if drain else None)
