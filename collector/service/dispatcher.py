"""Takes one client's packets through the nodes and into the log.

For each packet: the nodes see it, their rows are committed together with the client's counters,
subscribers are told, and only then is the packet's space given back to the client.
"""

import json
import math
from collections.abc import Callable

import attrs
import numpy as np
import pyarrow.compute as pc
import trio

from collector.protocol.capture import CaptureOptions
from collector.protocol.dtypes import DTYPES
from collector.protocol.packets import (
    ROW_TABLES,
    Attributes,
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
from collector.service.activity import Activity
from collector.service.chain import Chain
from collector.service.ledger import Ledger
from collector.service.newer import REMEDY, Newer
from collector.service.node import ClientInfo, Context
from collector.service.runs import OpenRun
from collector.store.files import NoRoomError
from collector.store.schema import ClientRecord

# At the disk limit, counters are written this often rather than with every packet.
COUNTER_INTERVAL_S = 1.0


class Dispatcher:
    def __init__(
        self,
        run: OpenRun,
        record: ClientRecord,
        capture: CaptureOptions,
        send: Callable[[Packet], None],
        release: Callable[[int, int], None],
        is_remote: bool,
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
        )
        self._context = Context(run.context, client, capture, self._reply)
        self._chain: Chain = run.new_chain()
        self._is_known = self._context.labels.derive(lambda label: True, bool)
        self.activity = Activity(self._context.labels)
        self._newer = Newer(self.warn)
        self._unanswered: int | None = None
        self._unlogged: set[int] = set()  # channels whose open dump the log does not count yet
        self.counters_due = math.inf
        self._counters_written = -COUNTER_INTERVAL_S

    async def open(self) -> None:
        self._adopt(self._context.capture)
        await self._chain.notify("client_opened", self._context)
        self._commit()

    async def close(self, state: str) -> None:
        await self._chain.notify("client_closed", self._context)
        self._newer.tell(f"process {self.ledger.record.pid}")
        self.ledger.close(state)
        if self._commit(force=True):
            self._run.part.save_later(self.ledger.record)

    def write_counters(self) -> None:
        """To be called at `counters_due`."""
        self._commit()

    @property
    def is_capture_done(self) -> bool | None:
        return self._context.is_capture_done

    def warn(self, text: str) -> None:
        self._context.run.warn(text)

    async def dispatch(self, packet: Packet) -> None:
        """Raises ProtocolError if the packet makes no sense after the ones before it."""
        if not isinstance(packet, Request):
            await self._run.seal_if_due()  # first, or each waiting client would add to a full log
        if not isinstance(packet, Numbered):
            await self._route(packet)
            return
        if self.ledger.is_new(packet):
            await self._route(packet)
        # A dump's header is logged with its first chunk, and must stay in the ring until then.
        if packet.seq and not (isinstance(packet, Dump) and packet.channel in self._unlogged):
            self._release(packet.channel, packet.seq)

    async def _route(self, packet: Packet) -> None:
        context = self._context
        if isinstance(packet, Spans):
            await self._spans(packet)
        elif isinstance(packet, Dump | DumpChunk):
            await self._dump(packet)
        elif isinstance(packet, Rows):
            await self._rows(packet)
        elif isinstance(packet, Flush):
            await self._flush(packet)
        elif isinstance(packet, Identity):
            self.ledger.record.rank = context._source.rank = packet.rank
            context.client = attrs.evolve(context.client, rank=packet.rank)
            await self._request(Configure(capture=context.capture.given()))  # `ranks` may differ
        elif isinstance(packet, Request):
            await self._request(packet)
        else:
            if isinstance(packet, Totals):
                self.ledger.count_totals(packet)
            elif isinstance(packet, Labels):  # each connection sends them all
                new = tuple(each for each in packet.labels if each.id not in context.labels)
                packet = self._newer.with_known_kinds(Labels(labels=new))
            outcome = await self._chain.handle(packet, context)
            if isinstance(outcome.last, Labels):
                context.labels._add(self._newer.with_known_kinds(outcome.last).labels)
            elif isinstance(outcome.last, Note) and not outcome.was_dropped:
                self.warn(outcome.last.text)
            if not isinstance(packet, Snapshot) or context._rows or self._run.part.owes:
                self._commit(packet)

    async def _spans(self, spans: Spans) -> None:
        self.ledger.count_gap(spans)
        is_valid = self._is_known[spans.label] & (spans.label >= 0) & (spans.duration_ns >= 0)
        if invalid := len(spans) - int(np.count_nonzero(is_valid)):
            self.ledger.count_spans(dropped=invalid)
            self.warn("spans with an unknown label or a negative duration were dropped.")
            spans = spans.select(is_valid)
        self.activity.add(spans)
        outcome = await self._chain.handle(spans, self._context)
        assert isinstance(outcome.last, Spans)
        passed = 0 if outcome.was_dropped else len(outcome.last)
        stored = self._appended("spans")
        filtered = max(0, len(spans) - max(passed, stored))
        # What passed every node without being stored had no node to store it, or that node failed.
        self.ledger.count_spans(filtered=filtered, dropped=max(0, passed - stored))
        self._commit()

    async def _rows(self, rows: Rows) -> None:
        outcome = await self._chain.handle(self._newer.with_known_columns(rows), self._context)
        is_stored = bool(self._context._rows)
        # A node may drop rows on purpose. Those that pass them all unstored are lost.
        if not is_stored and not outcome.was_dropped and len(rows):
            self.ledger.record.rows_dropped += len(rows)
            if rows.table not in ROW_TABLES:
                self.warn(f"rows of the unknown table {rows.table!r:.60} were dropped. {REMEDY}")
        self._commit(rows if is_stored else None)

    async def _dump(self, packet: Dump | DumpChunk) -> None:
        ledger, context = self.ledger, self._context
        if isinstance(packet, Dump):
            if unknown := {each.dtype for each in packet.tensors} - DTYPES.keys():
                ledger.drop_dump(packet.channel)
                self.warn(f"dumps of the unknown dtype {min(unknown)!r:.60} were dropped. {REMEDY}")
                self._commit()
                return
            ledger.open_dump(packet)
        elif not ledger.takes_chunk(packet):
            return
        outcome = await self._chain.handle(packet, context)
        if self._appended("dumps"):
            self._commit(dump_channel=packet.channel)
            return
        if outcome.was_dropped:
            ledger.close_dump(packet.channel, "filtered")
        elif ledger.is_dump_complete(packet.channel):
            ledger.close_dump(packet.channel, "dropped")
        elif not (context._rows or context._published):
            if isinstance(packet, Dump):
                self._unlogged.add(packet.channel)
            if isinstance(packet, Dump) or packet.channel not in self._unlogged:
                return
        self._commit()

    async def _flush(self, flush: Flush) -> None:
        await self._chain.handle(flush, self._context)
        error = self._commit(force=True) or await self._run.sync()
        self._send(Flushed(request=flush.request, spans=self.ledger.record.spans, error=error))

    async def _request(self, request: Request) -> None:
        if isinstance(request, Configure):  # from the service itself, with checked options
            self._adopt(CaptureOptions.parse(request.capture))
        else:
            self._unanswered = request.request
        await self._chain.handle(request, self._context)
        if self._unanswered is not None:
            self._reply(Reply(request=self._unanswered))
        if isinstance(request, Configure) or self._context._rows or self._context._published:
            self._commit()

    def _adopt(self, capture: CaptureOptions) -> None:
        self._context.capture, self._context.is_capture_done = capture, None
        self.ledger.record.capture = json.dumps(capture.given())
        if capture.keep_last is not None:
            self._run.part.keep_s = capture.keep_last

    def _reply(self, packet: Packet) -> None:
        self._send(packet)
        if isinstance(packet, Reply) and packet.request == self._unanswered:
            self._unanswered = None

    def _appended(self, table: str) -> int:
        return sum(len(batch) for name, batch in self._context._rows if name == table)

    def _commit(
        self, packet: Packet | None = None, *, force: bool = False, dump_channel: int | None = None
    ) -> str:
        """Stores what the nodes appended, or counts it as dropped. Returns what went wrong."""
        ledger, part, context = self.ledger, self._run.part, self._context
        spans, unfinished = self._appended("spans"), self._unfinished()
        rows, context._rows = context._rows, []
        self._unlogged.clear()
        if dump_channel is not None:
            # Its file is in place, so its rows go in even at the limit.
            ledger.close_dump(dump_channel, "stored")
            for table, batch in rows:
                part.owe(table, batch)
            rows = []
        problem = ""
        ledger.count_spans(stored=spans)
        ledger.record.spans_unfinished += unfinished
        try:
            if rows:
                part.commit(rows, ledger.revise())
                self.counters_due = math.inf
        except NoRoomError as error:
            ledger.count_spans(stored=-spans, dropped=spans)
            ledger.record.spans_unfinished -= unfinished
            if isinstance(packet, Attributes):
                ledger.record.attributes_dropped += len(packet.spans)
            elif isinstance(packet, Rows):
                ledger.record.rows_dropped += len(packet)
            self.warn(f"data was dropped: {error}")
            self.counters_due = self._counters_written + COUNTER_INTERVAL_S
        if not rows or (force and self.counters_due < math.inf):
            problem = self._commit_counters(force)
        if part.is_deleted:
            ledger.record.lose_all()
        context._deliver()
        return problem

    def _commit_counters(self, force: bool) -> str:
        self._counters_written = trio.current_time()
        self.counters_due = math.inf
        try:
            self._run.part.commit([], self.ledger.revise(), force=force)
        except NoRoomError as error:
            self.counters_due = self._counters_written + COUNTER_INTERVAL_S
            return str(error)
        return ""

    def _unfinished(self) -> int:
        return sum(
            pc.sum(batch["unfinished"]).as_py() or 0
            for name, batch in self._context._rows
            if name == "spans" and "unfinished" in batch.schema.names
        )
