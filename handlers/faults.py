"""The `faults` node: crashes, hangs, and faults inside fused kernels."""

import contextlib
import json
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs
import trio

from collector.nodes import (
    Attributes,
    Configure,
    Context,
    Dump,
    Ended,
    Event,
    Fault,
    Launch,
    Layout,
    Node,
    Packet,
    Raised,
    Rows,
    RunContext,
    Snapshot,
    Spans,
    Totals,
)

from . import collectives, fused, stack_text, symbols
from .history import History

MAX_LAYOUT_PARTS = 200_000  # nodes and tasks, of one client
MAX_REPORTS = 1000  # of one client
SYMBOLS_TIMEOUT_S = 8.0


class _Client:
    def __init__(self, context: Context) -> None:
        self.history = History(context)
        self.collectives = collectives.Ledger(context)
        self.layouts: dict[str, Layout] = {}
        self.is_helper = False
        self.reports = 0
        self.progress_ns = context.client.now_ns()
        self.hang: int | None = None  # the number of its report, while it lasts
        self.stacks = ""
        self.unsent = Totals()
        self.oom_kills = _oom_kills()


@attrs.frozen
class Faults(Node):
    takes = (
        Spans,
        Attributes,
        Rows,
        Dump,
        Launch,
        Totals,
        Configure,
        Snapshot,
        Raised,
        Ended,
        Layout,
        Fault,
    )
    max_exception_records: int = attrs.field(default=16, validator=attrs.validators.ge(0))
    _clients: dict[Context, _Client] = attrs.field(factory=dict, init=False)
    # A rank that has died is still the one that the others wait for.
    _left: dict[RunContext, dict[int, collectives.Ledger]] = attrs.field(factory=dict, init=False)

    async def run_closed(self, run: RunContext) -> None:
        self._left.pop(run, None)

    async def client_opened(self, context: Context) -> None:
        self._clients[context] = _Client(context)

    async def client_closed(self, context: Context) -> None:
        client = self._clients.pop(context)
        if client.collectives.groups:
            self._left.setdefault(context.run, {})[context.client.rank] = client.collectives

    async def handle(self, packet: Packet, context: Context) -> Packet:
        client = self._clients[context]
        if isinstance(packet, Spans):
            client.collectives.add_spans(packet)
            if client.history.add_spans(packet):
                _progress(client, context)
        elif isinstance(packet, Attributes):
            client.collectives.add_attributes(packet)
        elif isinstance(packet, Rows):
            if packet.table == "memory":
                client.history.add_memory(packet)
            client.is_helper |= packet.table == "facts" and packet.columns.get("name") == ["role"]
        elif isinstance(packet, Snapshot):
            self._look_for_hang(packet, client, context)
        elif isinstance(packet, Raised):
            details = client.history.summary(client.history.lineage(packet.span))
            _report(
                client,
                context,
                "exception",
                packet.text,
                details | {"traceback": packet.traceback},
                packet.step,
            )
        elif isinstance(packet, Ended):
            _report_end(packet, client, context)
        elif isinstance(packet, Layout):
            client.layouts[packet.name] = packet
            while (
                sum(1 + len(each.nodes) + len(each.tasks) for each in client.layouts.values())
                > MAX_LAYOUT_PARTS
            ):
                del client.layouts[next(iter(client.layouts))]
        elif isinstance(packet, Fault):
            await self._report_fault(packet, client, context)
        elif isinstance(packet, Configure):
            client.progress_ns = context.client.now_ns()
        elif isinstance(packet, Totals):
            # What it sent is told only at its end, also if it was killed as it hung.
            unsent = attrs.evolve(packet, spans_sent=0, dumps_sent=0)
            if unsent != client.unsent:
                client.unsent = unsent
                _progress(client, context)
        else:
            _progress(client, context)
        return packet

    async def _report_fault(self, fault: Fault, client: _Client, context: Context) -> None:
        layout = client.layouts.get(fault.kernel)
        details: dict[str, Any] = {
            "kernel": fault.kernel,
            "cores": [],
            "note": "Its binaries took too long to read.",
        }
        with trio.move_on_after(SYMBOLS_TIMEOUT_S):
            reader = symbols.unread if context.client.remote else symbols.symbol_at
            arguments = (fault, layout, self.max_exception_records, reader)
            details = await trio.to_thread.run_sync(
                fused.explain, *arguments, abandon_on_cancel=True
            )
        _report(client, context, "kernel", fault.cause or "a fault", details, fault.step)

    def _look_for_hang(self, snapshot: Snapshot, client: _Client, context: Context) -> None:
        options, history = context.capture, client.history
        if "\nEnd\n" in snapshot.stacks:  # else it is being written
            client.stacks = snapshot.stacks
        is_seen = options.has_rank(context.client.rank) and not options.paused
        if client.hang is not None or options.hang_timeout is None or not is_seen:
            return
        open_spans = []
        if snapshot.open_spans is not None:
            client.collectives.add_spans(snapshot.open_spans)
            history.note_steps(snapshot.open_spans)
            open_spans = history.describe(snapshot.open_spans)
        starts = [span["start_ns"] for span in open_spans if span["name"] != "garbage collection"]
        client.progress_ns = max([client.progress_ns, *starts])
        stalled_s = (context.client.now_ns() - client.progress_ns) / 1e9
        # With nothing open and no loop of steps or collectives, it is a server that is idle.
        is_due = open_spans or history.has_steps or client.collectives.groups
        if stalled_s < options.hang_timeout or not is_due:
            return
        ledgers = dict(self._left.get(context.run, {}))
        for other, each in self._clients.items():
            is_known = other.client.rank in ledgers and not each.collectives.groups
            if other.run is context.run and not is_known:
                ledgers[other.client.rank] = each.collectives
        stacks = [*stack_text.stacks(client.stacks), *self._busy_workers(context)]
        details = history.summary(open_spans) | {"stacks": stacks}
        details["collectives"] = list(collectives.disagreements(ledgers))
        if snapshot.age_s > max(options.hang_timeout / 2, 1):
            details["note"] = (
                f"It has sent nothing for {snapshot.age_s:.1f} s, so this is what it last told. "
                "It holds the GIL, or its link is down."
            )
        client.hang = client.reports
        _report(
            client, context, "hang", f"no progress for {stalled_s:.1f} s", details, history.step
        )

    def _busy_workers(self, context: Context) -> Iterator[dict[str, Any]]:
        """A rank that waits for data is stuck where one of its loader's workers is."""
        own = (context.run, context.client.rank, context.client.host)
        for other, each in self._clients.items():
            is_own = (other.run, other.client.rank, other.client.host) == own
            if each.is_helper and is_own and other is not context:
                yield from stack_text.busy_worker(each.stacks, other.client.pid)


def _progress(client: _Client, context: Context) -> None:
    now = context.client.now_ns()
    if client.hang is not None:
        cause = f"it went on after {(now - client.progress_ns) / 1e9:.1f} s"
        _report(client, context, "recovered", cause, {"hang": client.hang}, client.history.step)
    client.progress_ns, client.hang = now, None


def _report_end(end: Ended, client: _Client, context: Context) -> None:
    cause = stack_text.fatal_signal(end.stacks)
    if end.status is not None and end.status < 0:
        with contextlib.suppress(ValueError):
            cause = f"signal {-end.status}"
            cause = signal.Signals(-end.status).name
    # A data loader ends its workers as it likes.
    if (end.status is not None and end.status >= 0) or (
        client.is_helper and cause in (None, "SIGTERM")
    ):
        return
    is_here = not context.client.remote
    if is_here and cause in (None, "SIGKILL") and _oom_kills() > client.oom_kills:  # on this host
        cause = f"{cause or 'killed'}, probably by the out-of-memory killer"
    history = client.history
    unfinished = [*history.unfinished, *filter(None, [end.open_spans])]
    for spans in unfinished:
        history.note_steps(spans)
    details = history.summary([span for each in unfinished for span in history.describe(each)])
    if stack_text.fatal_signal(end.stacks):
        details["stacks"] = stack_text.stacks(end.stacks)
    if not is_here:
        details |= {"lost": True, "note": "Its connection ended: this is what it last told."}
    _report(client, context, "crash", cause or "cause unknown", details, history.step)


def _report(
    client: _Client, context: Context, kind: str, cause: str, details: dict[str, Any], step: int
) -> None:
    if client.reports >= MAX_REPORTS and kind not in ("crash", "exception"):
        context.run.warn(
            f"a process had over {MAX_REPORTS:,} faults and hangs; the rest were not kept."
        )
        return
    number, client.reports = client.reports, client.reports + 1
    time_ns = context.client.now_ns()
    row = {
        "client": context.client.id,
        "number": number,
        "time_ns": time_ns,
        "kind": kind,
        "cause": cause,
    }
    row |= {"step": step if step >= 0 else None, "details": json.dumps(details)}
    context.run.append("faults", [row])  # these have room even at the disk limit
    context.publish(
        Event(
            kind=kind if kind in ("hang", "recovered") else "fault",
            run=context.run.name,
            rank=context.client.rank,
            step=step if step >= 0 else None,
            name=cause,
            details={"kind": kind, **details},
        )
    )


def _oom_kills() -> int:
    with contextlib.suppress(OSError, ValueError, IndexError):
        return int(Path("/proc/vmstat").read_text().partition("oom_kill ")[2].split()[0])
    return 0
