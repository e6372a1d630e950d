"""One client, from its greeting to its end: its socket and its memory feed one queue."""

import math
import time
from typing import Any

import attrs
import trio

from collector.errors import ProtocolError
from collector.protocol.capture import CaptureOptions
from collector.protocol.drain import Drain
from collector.protocol.packets import (
    Ack,
    Configure,
    Ended,
    Flush,
    Goodbye,
    Hello,
    Labels,
    Launch,
    LaunchDone,
    Numbered,
    Snapshot,
    Totals,
    Wake,
    Welcome,
)
from collector.service.dispatcher import Dispatcher
from collector.service.peer import Peer
from collector.service.queues import PacketQueue, QueueTotal
from collector.service.runs import OpenRun
from collector.store.schema import ClientRecord

POLL_S = 0.05  # Python code at full speed needs seven times this to fill a ring
BUSY_BYTES = 4 << 20  # after this much in one poll, the next follows at once

_FROM_CLIENTS = (Numbered, Labels, Totals, Launch, LaunchDone, Flush)


class Session:
    def __init__(
        self, peer: Peer, hello: Hello, capture: CaptureOptions, total: QueueTotal
    ) -> None:
        self.hello = hello
        self.capture = capture  # its own, which `collector capture` departs from for a while
        self._in_force = capture
        self.ended = trio.Event()
        self.record = ClientRecord(client=hello.client, rank=hello.rank)
        self.run_name = hello.run
        self._path = ""
        self._peer = peer
        self._queue = PacketQueue(total)
        self._drain: Drain | None = None
        self._dispatcher: Dispatcher | None = None
        self._draining = trio.Lock()
        self._error: ProtocolError | None = None
        self._state = "cut"

    async def configure(self, capture: CaptureOptions) -> None:
        """What the client has recorded so far is still judged by the options before."""
        await self._read_memory()
        self._in_force = capture
        self._queue.put_now(Configure(capture=capture.given()))

    @property
    def is_capture_done(self) -> bool | None:
        return None if self._dispatcher is None else self._dispatcher.is_capture_done

    async def serve(self, run: OpenRun, capture: CaptureOptions) -> None:
        """Returns once all that the client sent is in the log. Raises ProtocolError after that."""
        hello, peer, self._in_force = self.hello, self._peer, capture
        self.run_name, self._path = run.context.name, str(run.part.run)
        memory = peer.map_memory(hello.memory)
        earlier = await run.earlier_record(hello.client) if hello.reconnect else None
        self.record = attrs.evolve(
            earlier or self.record,
            rank=hello.rank,
            pid=hello.pid,
            host=hello.host,
            command=hello.command,
            imported=hello.imported,
            epoch_offset_ns=hello.epoch_offset_ns,
            state="open",
        )
        dispatcher = self._dispatcher = Dispatcher(
            run, self.record, capture, peer.send, self._release
        )
        cursors = dispatcher.ledger.cursors
        if memory is not None and hello.memory is not None:
            self._drain = Drain(memory, hello.memory, cursors)
        await dispatcher.open()
        shared = self._drain is not None
        peer.send(Welcome(path=str(run.part.run), shared=shared, cursors=tuple(cursors.items())))
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(peer.keep_sending)
                nursery.start_soon(peer.watch_process)
                nursery.start_soon(self._feed)
                await self._dispatch(dispatcher)
                nursery.cancel_scope.cancel()
        finally:
            self._queue.discard()
            self._drain = None
            if self._error is not None:
                dispatcher.warn(f"process {hello.pid} was disconnected: {self._error}.")
            await dispatcher.close(self._state if self._error is None else "cut")
        if self._error is not None:
            raise self._error

    async def _dispatch(self, dispatcher: Dispatcher) -> None:
        while True:
            with trio.move_on_at(dispatcher.counters_due) as idle:
                packet = await self._queue.get()
            if idle.cancelled_caught:
                await dispatcher.write_counters()
            elif packet is None:
                return
            else:
                try:
                    await dispatcher.dispatch(packet)
                except ProtocolError as error:
                    self._fail(error)

    async def _feed(self) -> None:
        try:
            async with trio.open_nursery() as nursery:
                if self._drain is not None:
                    nursery.start_soon(self._poll)
                nursery.start_soon(self._take_snapshots)
                said_goodbye = await self._receive()
                async with self._draining:  # not in mid-poll, which would lose what it has read
                    nursery.cancel_scope.cancel()
            await self._read_memory()
            has_ended = said_goodbye or not (self._peer.was_cut or self._error)
            if has_ended and self._drain is not None:
                for packet, size in self._drain.remains(time.monotonic_ns()):
                    await self._queue.put(packet, size)
                self._state = "ended"
            could_crash = (
                has_ended and not said_goodbye and self.hello.pid and not self.hello.imported
            )
            if could_crash and await self._peer.process.is_gone():
                self._queue.put_now(
                    Ended(status=self._peer.process.status, stacks=self._peer.read_stacks())
                )
            if said_goodbye:
                self._state = "closed"
        finally:
            self._queue.close()

    async def _receive(self) -> bool:
        """Queues what comes over the socket. Returns whether the client said goodbye."""
        try:
            while (received := await self._peer.receive()) is not None:
                packet, size = received
                if isinstance(packet, Goodbye):
                    return True
                if not isinstance(packet, (*_FROM_CLIENTS, Wake)):
                    raise ProtocolError(f"a client may not send {type(packet).__name__}")
                if isinstance(packet, Numbered) and packet.seq and self._drain is not None:
                    raise ProtocolError("a client that shares memory numbers its packets there")
                await self._read_memory()  # a request follows all that was recorded before it
                if not isinstance(packet, Wake):
                    await self._queue.put(packet, size)
        except ProtocolError as error:
            self._fail(error)
        return False

    async def _poll(self) -> None:
        while True:
            await trio.sleep(0 if await self._read_memory() >= BUSY_BYTES else POLL_S)

    async def _take_snapshots(self) -> None:
        while True:
            timeout_s = self._in_force.hang_timeout
            await trio.sleep(min((timeout_s or math.inf) / 5, 1))
            if timeout_s:
                await self._read_memory()
                spans = self._drain.open_spans(time.monotonic_ns()) if self._drain else None
                snapshot = Snapshot(open_spans=spans, stacks=self._peer.read_stacks())
                await self._queue.put(snapshot, len(snapshot.stacks) + 64 * len(spans or ()))

    async def _read_memory(self) -> int:
        """Queues what the memory holds. Returns its size."""
        total = 0
        if self._drain is not None:
            async with self._draining:
                try:
                    for packet, size in self._drain.packets():
                        await self._queue.put(packet, size)
                        total += size
                except ProtocolError as error:
                    self._fail(error)
        return total

    def _fail(self, error: ProtocolError) -> None:
        self._error = self._error or error
        self._peer.stop_listening()

    def _release(self, channel: int, seq: int) -> None:
        if self._drain is not None:
            self._drain.release(channel, seq)
        elif self.hello.acks:
            self._peer.send(Ack(channel=channel, seq=seq))

    def describe(self) -> dict[str, Any]:
        record = self.record
        return {
            "run": self.run_name,
            "path": self._path,
            "rank": record.rank,
            "pid": self.hello.pid,
            "host": self.hello.host,
            "command": self.hello.command,
            "transport": "socket" if self._drain is None else "shared memory",
            **{
                name: value
                for name, value in record.row().items()
                if name.startswith(("spans_", "dumps_"))
            },
        }

    def activity(self) -> dict[str, Any]:
        if self._dispatcher is None:
            return {}
        spans = self._drain.open_spans(time.monotonic_ns()) if self._drain else None
        state = {"buffer_use": self._drain.buffer_use() if self._drain else None}
        return self._dispatcher.activity.describe(spans) | state | {"paused": self._in_force.paused}
