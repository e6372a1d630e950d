"""Takes one client's packets through the nodes and into the log.

For each packet: the nodes see it, their rows are committed together with the client's counters,
subscribers are told, and only then is the packet's space given back to the client. Rows and
dumps that follow each other are committed several at a time.
"""

import json
from collections.abc import Callable

import attrs
import numpy as np

from collector.capture.options import CaptureOptions
from collector.protocol.packets import (
    Configure,
    Dump,
    DumpChunk,
    Flush,
    Flushed,
    Identity,
    Labels,
    Note,
    Numbered,
    Packet,
    Reply,
    Request,
    Rows,
    Snapshot,
    Spans,
    Totals,
)
from collector.protocol.row_frames import RowFrames
from collector.service.pipeline.activity import Activity
from collector.service.pipeline.chain import Chain
from collector.service.pipeline.labels import GrowingLabelTable, task_labels
from collector.service.pipeline.ledger import Ledger
from collector.service.pipeline.newer_clients import REMEDY, NewerClient
from collector.service.pipeline.node import ClientInfo, Context
from collector.service.pipeline.open_run import OpenRun
from collector.service.pipeline.row_route import RowRoute, Sent
from collector.service.pipeline.subscribers import SpanSource
from collector.service.pipeline.transaction import Transaction
from collector.store.budget import BLOCK_BYTES
from collector.vocabulary.clients import ClientRecord
from collector.vocabulary.dtypes import DTYPES
from collector.vocabulary.warnings import Loss, with_kind

# The most of a client's dumps that wait for one commit. Their space is not free until then.
MAX_HELD_PACKETS, MAX_HELD_BYTES = 64, 12 << 20


class Dispatcher:
    """One client's end of the pipeline. It knows what each type of packet is to bring about.

    `send` answers the client, and `release` gives it back the space up to a channel's `seq`.
    """

    def __init__(
        self,
        run: OpenRun,
        record: ClientRecord,
        capture: CaptureOptions,
        send: Callable[[Packet], None],
        release: Callable[[int, int], None],
        is_remote: bool,
        invocation: str = "",
    ) -> None:
        self.ledger = Ledger(record)
        self._run = run
        self._send = send
        self._release = release
        client = ClientInfo(
            id=record.client,
            rank=record.rank,
            pid=record.pid,
            host=record.host,
            command=record.command,
            epoch_offset_ns=record.epoch_offset_ns,
            imported=record.imported,
            remote=is_remote,
            invocation=invocation,
        )
        self._labels = GrowingLabelTable()
        self._source = SpanSource(self._labels, run.context.name, client.rank)
        # Nothing below refers back to this object. A cycle would keep the labels of clients that
        # have left, for as long as the garbage collector makes no full pass.
        warn = run.context.warn
        self._replies = _Replies(send)
        self._transaction = Transaction(run.part, run.hub, self.ledger, self._source, warn)
        self._context = Context(
            run.context, client, capture, self._labels, self._transaction, self._replies.send
        )
        self._chain: Chain = run.new_chain()
        self._is_known = self._labels.derive(lambda label: True, bool)
        self.activity = Activity(self._labels)
        self._newer = NewerClient(warn)
        self._row_route = RowRoute(
            self._chain, self._context, self._transaction, self._newer, self.activity
        )
        self._held: list[tuple[int, int]] = []  # the channel and seq of packets not yet released
        self._held_bytes = 0

    async def open(self) -> None:
        if self.ledger.record.imported:
            self._run.part.disk.begin_import()
        self._adopt(self._context.capture)
        await self._chain.notify("client_opened", self._context)
        self._transaction.commit()

    async def close(self, state: str) -> None:
        await self._chain.notify("client_closed", self._context)
        self._newer.tell(f"process {self.ledger.record.pid}")
        self._transaction.drop_open_dumps()
        self.ledger.record.state = state
        self._transaction.close()
        if self.ledger.record.imported:
            self._run.part.disk.end_import()

    @property
    def counters_due(self) -> float:
        """When counters that found no room are to be written, on trio's clock."""
        return self._transaction.counters_due

    def write_counters(self) -> None:
        """To be called at `counters_due`."""
        self._transaction.commit()

    @property
    def is_capture_done(self) -> bool | None:
        return self._context.is_capture_done

    def warn(self, text: str) -> None:
        self._run.context.warn(text)

    async def dispatch(self, packet: Packet, *, is_chunk_next: bool = False) -> None:
        """Raises ProtocolError if the packet makes no sense after the ones before it.

        `is_chunk_next` says that more of a dump has already arrived, which a commit may wait for.
        """
        if not isinstance(packet, Request):
            await self._run.make_room()  # first, or each waiting client would add to a full log
        if not isinstance(packet, Numbered):
            await self._route(packet)
            return
        if self.ledger.is_new(packet):
            await self._route(packet)
        must_stay = isinstance(packet, Dump) and self._transaction.has_unlogged_dump(packet.channel)
        if not must_stay:
            self._held.append((packet.channel, packet.seq))
        if isinstance(packet, DumpChunk):
            self._held_bytes += len(packet.data)
        if not (is_chunk_next and self._may_put_off_commit()):
            self._release_held()

    def _may_put_off_commit(self) -> bool:
        is_little = len(self._held) < MAX_HELD_PACKETS and self._held_bytes < MAX_HELD_BYTES
        is_little &= not self._run.part.has_enough_to_fold  # a dump is folded with its row
        return is_little and self._transaction.has_dump_news and not self._transaction.has_rows

    def _release_held(self) -> None:
        if self._transaction.has_dump_news:
            self._transaction.commit()
        for channel, seq in self._held:
            if seq:
                self._release(channel, seq)
        self._held, self._held_bytes = [], 0

    async def _route(self, packet: Packet) -> None:
        if isinstance(packet, Spans):
            await self._spans(packet)
        elif isinstance(packet, Dump | DumpChunk):
            await self._dump(packet)
        elif isinstance(packet, RowFrames):
            await self._row_frames(packet)
        elif isinstance(packet, Rows):
            await self._rows([packet])
        elif isinstance(packet, Labels):
            await self._new_labels(packet)
        elif isinstance(packet, Flush):
            await self._flush(packet)
        elif isinstance(packet, Identity):
            await self._new_rank(packet.rank)
        elif isinstance(packet, Request):
            await self._request(packet)
        else:
            await self._other(packet)

    async def _new_labels(self, packet: Labels) -> None:
        """Each connection sends them all, so some may be known."""
        new = Labels(labels=tuple(each for each in packet.labels if each.id not in self._labels))
        outcome = await self._chain.handle(self._newer.with_known_kinds(new), self._context)
        assert isinstance(outcome.last, Labels)
        self._labels.add(self._newer.with_known_kinds(outcome.last).labels)
        self._transaction.commit()
        if packet.tasks:
            await self._new_labels(Labels(labels=tuple(task_labels(packet, self._labels))))

    async def _new_rank(self, rank: int) -> None:
        context = self._context
        self.ledger.record.rank = self._source.rank = rank
        context.client = attrs.evolve(context.client, rank=rank)
        await self._request(Configure(capture=context.capture.given()))  # `ranks` may differ

    async def _other(self, packet: Packet) -> None:
        if isinstance(packet, Totals):
            self.ledger.count_totals(packet)
        outcome = await self._chain.handle(packet, self._context)
        if isinstance(outcome.last, Note) and not outcome.was_dropped:
            self.warn(with_kind(outcome.last.text, outcome.last.kind))
        # A snapshot comes every second or so, and is seldom news.
        if not isinstance(packet, Snapshot) or self._transaction.has_rows or self._run.part.owes:
            self._transaction.commit(packet)

    async def _spans(self, spans: Spans) -> None:
        self.ledger.count_gap(spans)
        is_valid = self._is_known[spans.label]
        if min(spans.label.min(initial=0), spans.duration_ns.min(initial=0)) < 0:
            is_valid = is_valid & (spans.label >= 0) & (spans.duration_ns >= 0)
        if invalid := len(spans) - int(np.count_nonzero(is_valid)):
            self.ledger.count_spans(dropped=invalid)
            self.warn(Loss("spans with an unknown label or a negative duration were dropped."))
            spans = spans.select(is_valid)
        self.activity.add(spans)
        outcome = await self._chain.handle(spans, self._context)
        assert isinstance(outcome.last, Spans)
        passed = 0 if outcome.was_dropped else len(outcome.last)
        stored = self._transaction.count_rows("spans")
        filtered = max(0, len(spans) - max(passed, stored))
        # What passed every node without being stored had no node to store it, or that node failed.
        self.ledger.count_spans(filtered=filtered, dropped=max(0, passed - stored))
        self._transaction.commit()

    async def _row_frames(self, frames: RowFrames) -> None:
        packets, error = frames.decode()
        if frames.seq:
            await self._rows(packets)
        else:  # from a socket, where each has a number of its own, and is acknowledged by it
            await self._rows(list(filter(self.ledger.is_new, packets)))
            for packet in packets:
                if packet.seq:
                    self._release(packet.channel, packet.seq)
        if error is not None:
            raise error

    async def _rows(self, packets: Sent) -> None:
        fates = await self._row_route.take(packets)
        self.ledger.record.rows_dropped += fates.lost
        self._transaction.commit(sent_rows=fates.appended)

    async def _dump(self, packet: Dump | DumpChunk) -> None:
        transaction = self._transaction
        if isinstance(packet, Dump):
            if unknown := {each.dtype for each in packet.tensors} - DTYPES.keys():
                transaction.refuse_dump(packet)
                text = f"dumps of the unknown dtype {min(unknown)!r:.60} were dropped. {REMEDY}"
                self.warn(Loss(text))
                return
            if not packet.stats_only:
                await self._run.make_room(packet.size_bytes + 2 * BLOCK_BYTES)  # with its header
            transaction.begin_dump(packet)
        elif not transaction.add_chunk(packet):
            return
        outcome = await self._chain.handle(packet, self._context)
        transaction.settle_dump(packet, was_filtered=outcome.was_dropped)

    async def _flush(self, flush: Flush) -> None:
        await self._chain.handle(flush, self._context)
        error = self._transaction.commit(force=True) or await self._run.sync()
        self._send(Flushed(request=flush.request, spans=self.ledger.record.spans, error=error))

    async def _request(self, request: Request) -> None:
        if isinstance(request, Configure):  # from the service itself, with checked options
            self._adopt(CaptureOptions.parse(request.capture))
        else:
            self._replies.unanswered = request.request
        await self._chain.handle(request, self._context)
        if self._replies.unanswered is not None:
            self._replies.send(Reply(request=self._replies.unanswered))
        if isinstance(request, Configure) or not self._transaction.is_empty:
            self._transaction.commit()

    def _adopt(self, capture: CaptureOptions) -> None:
        self._context.capture, self._context.is_capture_done = capture, None
        self.ledger.record.capture = json.dumps(capture.given())
        if capture.keep_last is not None:
            self._run.part.keep_s = capture.keep_last


class _Replies:
    """Sends what nodes say to a client, and notes whether that answers its request."""

    def __init__(self, send: Callable[[Packet], None]) -> None:
        self.unanswered: int | None = None
        self._send = send

    def send(self, packet: Packet) -> None:
        self._send(packet)
        if isinstance(packet, Reply) and packet.request == self.unanswered:
            self.unanswered = None
