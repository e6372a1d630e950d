"""One client, from its greeting to its end. Over TCP that may span several connections."""

import collections
import logging
import math
import time
from typing import Any

import attrs
import trio

from collector.capture.options import CaptureOptions
from collector.errors import ProtocolError
from collector.protocol import codec
from collector.protocol.packets import Configure, Enable, Hello, Packet, Rule, Welcome
from collector.service.gpus.monitor import GpuMonitor, GpuWatch
from collector.service.pipeline.activity import Figures
from collector.service.pipeline.dispatcher import Dispatcher
from collector.service.pipeline.open_run import OpenRun
from collector.service.sessions.feed import Feed
from collector.service.sessions.queues import Intake, PacketQueue
from collector.service.transport.peer import Peer
from collector.vocabulary.clients import ClientRecord
from collector.vocabulary.names import INVOCATION

# How long a session waits for its client to connect again. Later, the client starts a new one.
AFTER_RESET_S, AFTER_SILENCE_S = 3.0, 60.0
TURN_S = 0.001  # for this long the pieces of dumps follow each other, with no turn for others

_log = logging.getLogger("collector")


class Session:
    """One client's stay: a feed fills its queue, and a dispatcher empties it."""

    def __init__(
        self, peer: Peer, hello: Hello, capture: CaptureOptions, intake: Intake, gpus: GpuMonitor
    ) -> None:
        self.hello = hello
        self.capture = capture  # its own, which `collector capture` departs from for a while
        self.ended = trio.Event()
        self.record = ClientRecord(client=hello.client, rank=hello.rank)
        self.run_name = hello.run
        self._in_force = capture
        self._path = ""
        self._intake = intake
        self._gpus = gpus
        self._queue = PacketQueue(intake)
        self._feed = Feed(peer, hello, self._queue, intake)
        self._next_feed: Feed | None = None
        self._changed = trio.lowlevel.ParkingLot()  # either of those two
        self._may_resume = peer.is_remote and hello.acks
        self._dispatcher: Dispatcher | None = None
        self._counted_before: collections.Counter[str] = collections.Counter()
        self._orders: dict[type[Packet], Packet] = {}  # a cut link may have lost the latest

    async def configure(self, capture: CaptureOptions) -> None:
        """What the client has recorded so far is still judged by the options before."""
        await self._feed.read_memory()
        self._in_force = capture
        self._queue.put(Configure(capture=capture.given()))

    @property
    def is_capture_done(self) -> bool | None:
        return None if self._dispatcher is None else self._dispatcher.is_capture_done

    async def serve(self, run: OpenRun, capture: CaptureOptions) -> None:
        """Returns once all that the client sent is in the log."""
        self.run_name, self._path, self._in_force = run.context.name, str(run.part.run), capture
        earlier = await run.earlier_record(self.hello.client) if self.hello.reconnect else None
        self.record = attrs.evolve(earlier or self.record, state="open")
        self._counted_before = self.record.counters()
        self._note_hello()
        is_remote = self._feed.peer.is_remote
        dispatcher = Dispatcher(
            run, self.record, capture, self._send, self._release, is_remote, self.hello.invocation
        )
        self._feed.open_memory(dispatcher.ledger.cursors)
        self._dispatcher = dispatcher
        if self.hello.invocation and earlier is None:
            fact = {"client": self.hello.client, "name": INVOCATION, "value": self.hello.invocation}
            run.context.append("facts", [fact])
        await dispatcher.open()
        _log.info("%s %s", self._who, "is back" if earlier else "joined")
        try:
            await self._attend(dispatcher)
            while await self._resume(dispatcher):
                await self._attend(dispatcher)
        finally:
            self._may_resume, self._feed.drain = False, None
            if (error := self._feed.error) is not None:
                dispatcher.warn(f"process {self.hello.pid} was disconnected: {error}.")
            await dispatcher.close(self._feed.state if error is None else "cut")
            run.remember(self.record)
            if (figures := self.figures()) != Figures():
                run.hub.recent_runs.note(self.run_name, figures=figures)
            _log.info("%s left (%s): %s", self._who, self.record.state, self.record.spans)

    def end(self) -> None:
        self._queue.discard()
        self._dispatcher = None  # it refers to this session, and holds all the client's labels
        self.ended.set()
        self._changed.unpark_all()

    def outcome(self, peer: Peer) -> bool:
        """For the peer that it ended with: whether that said goodbye. Raises ProtocolError."""
        if peer is self._feed.peer and self._feed.error is not None:
            raise self._feed.error
        return peer is self._feed.peer and self._feed.state == "closed"

    async def hand_over(self, peer: Peer, hello: Hello) -> bool:
        """Goes on over a new connection, and returns when that is done with. False if it cannot."""
        old = self._feed.peer
        if not (self._may_resume and old.is_remote and peer.is_remote):
            return False
        feed = self._next_feed = Feed(peer, hello, self._queue, self._intake)
        old.hang_up()  # we may not have noticed yet that it is dead
        self._changed.unpark_all()
        while feed in (self._feed, self._next_feed) and not self.ended.is_set():
            await self._changed.park()
        return feed is not self._next_feed

    def stop(self) -> None:
        """The service is stopping, so no client is waited for."""
        self._may_resume = False
        self._changed.unpark_all()

    async def _attend(self, dispatcher: Dispatcher) -> None:
        feed, cursors = self._feed, tuple(dispatcher.ledger.cursors.items())
        is_shared = feed.drain is not None
        feed.peer.send(
            Welcome(
                path=self._path, shared=is_shared, cursors=cursors, sites=True, allocations=True
            )
        )
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._run_feed, feed)
            try:
                while await self._dispatch_next(dispatcher):
                    pass
            except BaseException:
                self._queue.discard()  # the feed may be waiting for room
                raise

    async def _run_feed(self, feed: Feed) -> None:
        """Rows of the client's GPUs join the queue for as long as that is open."""
        with self._gpus.watching(self.hello.client, self._gpu_watch(feed)):
            await feed.run(lambda: self._in_force)

    def _gpu_watch(self, feed: Feed) -> GpuWatch | None:
        if not (pid := feed.local_pid()):
            return None
        return GpuWatch(pid, self.run_name, self._queue.offer, lambda: self._in_force.paused)

    async def _dispatch_next(self, dispatcher: Dispatcher) -> bool:
        packet = await self._next_packet(dispatcher)
        if packet is None:
            return False
        turn_ends = time.monotonic() + TURN_S
        await self._dispatch(dispatcher, packet)
        while self._queue.is_chunk_next and time.monotonic() < turn_ends:
            await self._dispatch(dispatcher, self._queue.get_at_once())
        return True

    async def _next_packet(self, dispatcher: Dispatcher) -> Packet | None:
        """Meanwhile it writes the counters that found no room, when they are due."""
        while dispatcher.counters_due < math.inf:
            with trio.move_on_at(dispatcher.counters_due):
                return await self._queue.get()
            dispatcher.write_counters()
        return await self._queue.get()

    async def _dispatch(self, dispatcher: Dispatcher, packet: Packet) -> None:
        try:
            await dispatcher.dispatch(packet, is_chunk_next=self._queue.is_chunk_next)
        except ProtocolError as error:
            self._feed.fail(error)
        self._gpus.name_devices(self.hello.client, dispatcher.activity.gpu_uuids)

    async def _resume(self, dispatcher: Dispatcher) -> bool:
        """Waits for a client whose link was cut. Its nodes keep their state meanwhile."""
        feed, peer = self._feed, self._feed.peer
        if feed.state != "cut" or feed.error or not peer.is_remote:
            return False
        peer.hang_up()
        with trio.move_on_after(AFTER_SILENCE_S if peer.went_silent else AFTER_RESET_S) as waiting:
            while self._may_resume and self._next_feed is None:
                await self._changed.park()
        if self._next_feed is None or not self._may_resume:
            self._may_resume = False
            if waiting.cancelled_caught and feed.is_a_process:
                await dispatcher.dispatch(feed.ending(None))
            return False
        self._feed, self._next_feed = self._next_feed, None
        self.hello = self._feed.hello
        self._changed.unpark_all()
        self._note_hello()
        for packet in self._orders.values():
            self._feed.peer.send(packet)
        _log.info("%s is back", self._who)
        return True

    def _note_hello(self) -> None:
        names = ("rank", "pid", "host", "command", "imported", "epoch_offset_ns", "clock_offset_ns")
        for name in names:
            setattr(self.record, name, getattr(self.hello, name))

    def _send(self, packet: Packet) -> None:
        if isinstance(packet, Rule | Enable):
            self._orders[type(packet)] = packet
        self._feed.peer.send(packet)

    def _release(self, channel: int, seq: int) -> None:
        if self._feed.drain is not None:
            self._feed.drain.release(channel, seq)
        elif self.hello.acks:
            self._feed.peer.send_frame(codec.encode_ack(channel, seq))

    @property
    def _who(self) -> str:
        record = self.record
        return f"run {self.run_name!r}: rank {record.rank} (pid {record.pid} on {record.host!r})"

    def counted(self) -> collections.Counter[str]:
        """What this session has added to the client's counters."""
        return self.record.counters() - self._counted_before

    def describe(self) -> dict[str, Any]:
        transport = "tcp" if self._feed.peer.is_remote else "socket"
        return {
            "run": self.run_name,
            "path": self._path,
            "rank": self.record.rank,
            "pid": self.hello.pid,
            "host": self.hello.host[:255],
            "command": self.hello.command[:512],
            "transport": transport if self._feed.drain is None else "shared memory",
            "clock_offset_ns": self.hello.clock_offset_ns,
            **self.record.counters(),
        }

    def figures(self) -> Figures:
        return Figures() if self._dispatcher is None else self._dispatcher.activity.figures()

    def activity(self) -> dict[str, Any]:
        if self._dispatcher is None:
            return {}
        state = {"buffer_use": self._feed.buffer_use, "paused": self._in_force.paused}
        return self._dispatcher.activity.describe(self._feed.snapshot().open_spans) | state
