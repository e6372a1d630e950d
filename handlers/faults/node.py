"""The `faults` node: crashes, hangs, and faults inside fused kernels."""

import contextlib
import itertools
import json
import re
import signal
from collections.abc import Iterator
from typing import Any

import attrs
import trio

from collector.nodes import (
    UNFINISHED,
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
from collector.vocabulary.invocations import Invocation, parse_invocation
from collector.vocabulary.names import (
    ACCELERATOR,
    CUPTI,
    OVERDUE_LAUNCHES,
    OWN_WAIT,
    ROLE,
    STARTED_BY,
    TRACER,
)

from . import collectives, device_errors, fused_kernels, stack_text, symbols
from .disagreements import disagreements
from .fused_layouts import Layouts
from .hangs import Stall, Watch
from .recent_work import Described, RecentWork
from .source_lines import UntoldLines, source_lines
from .streams import Streams, black_box

MAX_REPORTS = 1000  # of one client
MAX_CHILDREN = 8  # whose stacks a report of their parent has
SYMBOLS_TIMEOUT_S = 8.0
SOURCES_TIMEOUT_S = 2.0
STUCK_NS = 10**9  # a rank that ends so long after its last collective may have been stuck in it
_GAVE_UP_WAITING = re.compile(r"(?i)(gloo|nccl|collective|DistBackend).*(timed out|timeout)", re.S)


_Left = tuple[Invocation, collectives.Ledger]  # kept by its rank and its rendezvous


class _Client:
    """All that the node keeps about one client."""

    def __init__(self, context: Context) -> None:
        self.invocation = parse_invocation(context.client.invocation) or Invocation()
        self.recent = RecentWork(context)
        self.collectives = collectives.Collectives(context)
        self.layouts = Layouts()
        self.role: str | None = None  # if it serves another process, as a data worker does
        self.is_in_a_pool = False
        self.has_a_device = False
        self.streams: Streams | None = None  # while every kernel is collected
        self.has_raised = False
        self.suspects: dict[str, Any] = {}  # of an error of its device
        self.reports = 0
        self.watch = Watch(context, self.invocation.parents)
        self.hang: tuple[int, int] | None = None  # while it lasts: its number, and when it began
        self.hang_reported_ns: int | None = None  # of the latest one
        self.unsent = Totals()
        self.untold = UntoldLines()


@attrs.frozen
class Faults(Node):
    """The node that reports crashes, exceptions, hangs, and faults inside kernels.

    It keeps what each client did last. When one dies or stalls, it writes that to the table
    `faults`, and tells subscribers.
    """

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
    _left: dict[RunContext, dict[tuple[int, str], _Left]] = attrs.field(factory=dict, init=False)

    async def run_closed(self, run: RunContext) -> None:
        self._left.pop(run, None)

    async def client_opened(self, context: Context) -> None:
        self._clients[context] = _Client(context)

    async def client_closed(self, context: Context) -> None:
        client = self._clients.pop(context)
        if _has_groups(client):
            key = context.client.rank, client.invocation.rendezvous
            self._left.setdefault(context.run, {})[key] = (
                client.invocation,
                client.collectives.ledger,
            )

    async def handle(self, packet: Packet, context: Context) -> Packet:
        client = self._clients[context]
        if not isinstance(packet, Dump):  # those may come by the thousand, and change nothing in it
            client.collectives.ledger.is_whole &= _sees_every_call(client, context)
        if isinstance(packet, Spans):
            _take_spans(packet, client)
        elif isinstance(packet, Attributes):
            client.collectives.add_attributes(packet)
        elif isinstance(packet, Rows):
            _take_rows(packet, client, context)
        elif isinstance(packet, Snapshot):
            await self._look_for_hang(packet, client, context)
        elif isinstance(packet, Raised):
            is_a_timeout = _GAVE_UP_WAITING.search(packet.text[:2000])
            client.collectives.ledger.waits_for_ranks |= bool(is_a_timeout)
            _report_exception(packet, client, context, self._compare(context, is_a_timeout))
        elif isinstance(packet, Ended):
            # NCCL's watchdog aborts a rank whose collective takes too long.
            was_stuck = context.client.now_ns() - client.collectives.latest_ns > STUCK_NS
            is_aborted = packet.status == -signal.SIGABRT
            is_aborted |= stack_text.fatal_signal(packet.stacks) == "SIGABRT"
            compared = self._compare(context, is_aborted and was_stuck)
            await _report_end(packet, client, context, compared)
            await _store_untold_lines(client, context)
        elif isinstance(packet, Layout):
            client.layouts.add(packet)
        elif isinstance(packet, Fault):
            await self._report_fault(packet, client, context)
        elif isinstance(packet, Totals):
            # What it sent is told only at its end, also if it was killed as it hung.
            unsent = attrs.evolve(packet, spans_sent=0, dumps_sent=0)
            if unsent != client.unsent:
                client.unsent = unsent
                client.watch.note_progress()
        elif client.hang is None or not isinstance(packet, Configure):
            client.watch.note_progress()
        _look_for_recovery(client, context)
        return packet

    async def _report_fault(self, fault: Fault, client: _Client, context: Context) -> None:
        details: dict[str, Any] = {
            "kernel": fault.kernel,
            "cores": [],
            "note": "Its binaries took too long to read.",
        }
        with trio.move_on_after(SYMBOLS_TIMEOUT_S):
            binaries = symbols.RemoteBinaries() if context.client.remote else symbols.Binaries()
            layouts = client.layouts.named(fault.kernel)
            arguments = (fault, layouts, self.max_exception_records, binaries)
            details = await trio.to_thread.run_sync(
                fused_kernels.explain, *arguments, abandon_on_cancel=True
            )
        if forgotten := client.layouts.forgotten:
            details.setdefault(
                "note", f"The {forgotten:,} oldest layouts were forgotten, to save memory."
            )
        _report(client, context, "kernel", fault.cause or "a fault", details, fault.step)

    async def _look_for_hang(self, snapshot: Snapshot, client: _Client, context: Context) -> None:
        options, recent, watch = context.capture, client.recent, client.watch
        watch.add_stacks(snapshot.stacks)
        is_seen = options.has_rank(context.client.rank) and not options.paused
        if options.hang_timeout is None or not is_seen:
            return
        open_spans = []
        if snapshot.open_spans is not None:
            client.collectives.add_spans(snapshot.open_spans)
            recent.note_steps(snapshot.open_spans)
            watch.add_open_spans(snapshot.open_spans)
            open_spans = recent.describe(snapshot.open_spans)
        ledger = client.collectives.ledger
        ledger.waits_for_its_device = client.has_a_device and _is_in_a_wait(open_spans, watch)
        has_unchosen_steps = options.steps is not None and client.unsent.spans_filtered > 0
        has_steps = recent.has_steps or has_unchosen_steps
        watch.add_workers(self._children(context), options.hang_timeout)
        stall = watch.stall(open_spans, options.hang_timeout, has_steps or not ledger.is_empty)
        if stall is None or client.hang is not None:
            return
        compared = self._compare(context, True)
        is_at_work = has_steps or open_spans or stall.is_exiting or ledger.waits_for_its_device
        if not (is_at_work or compared["collectives"]):
            return  # a server of several ranks waits for requests, and no rank waits for it
        late = self._awaited_ranks(context, compared["collectives"])
        if late and all(each.is_at_work(options.hang_timeout) for each in late):
            watch.excuse()  # as in a barrier, while rank 0 evaluates
            return
        if late and all(each.computes(options.hang_timeout) for each in late):
            stall = stall._replace(waits_for_the_busy=True, is_in_a_span=False)
        details = recent.summary(open_spans) | _about(stall) | compared
        details["after_step"] = recent.step_before(open_spans)
        stacks = [*stack_text.stacks(watch.stacks), *self._busy_workers(context)]
        if watch.waits_for_processes:
            workers = watch.awaited_among(self._children(context))
            children = (each for n in workers for each in stack_text.child(n.stacks, n.pid))
            stacks += itertools.islice(children, MAX_CHILDREN)
        details |= await _with_sources(stacks, context)
        if snapshot.age_s > max(options.hang_timeout / 2, 1):
            details["note"] = (
                f"It has sent nothing for {snapshot.age_s:.1f} s, so this is what it last told. "
                "It holds the GIL, or its link is down."
            )
        client.hang = client.reports, watch.progress_ns
        client.hang_reported_ns = context.client.now_ns()
        cause = f"no progress for {stall.seconds:.1f} s"
        _report(client, context, "hang", cause, details, recent.step)

    def _compare(self, context: Context, is_wanted: object) -> dict[str, Any]:
        """The part of a report that says which ranks the others wait for."""
        if not is_wanted:
            return {}
        own, left = self._clients[context].invocation, self._left.get(context.run, {})
        by_rank = {rank: each for (rank, _), (told, each) in left.items() if own.may_meet(told)}
        for rank, each in self._ranks(context).items():
            if rank not in by_rank or _has_groups(each):
                by_rank[rank] = each.collectives.ledger
        return {"collectives": disagreements(by_rank)}

    def _ranks(self, context: Context) -> dict[int, _Client]:
        """Those of its job that live. Of a rank's several processes, the one with collectives."""
        own, by_rank = self._clients[context].invocation, dict[int, _Client]()
        for other, each in self._clients.items():
            is_a_peer = other.run is context.run and own.may_meet(each.invocation)
            if is_a_peer and (other.client.rank not in by_rank or _has_groups(each)):
                by_rank[other.client.rank] = each
        return by_rank

    def _awaited_ranks(self, context: Context, stuck: list[dict[str, Any]]) -> list[Watch]:
        """The late ranks at the ends of its waits. Empty if anything else is amiss."""
        if not any(context.client.rank in each["waiting"] for each in stuck):
            return []
        if any(each["ranks"] and not each["waiting"] for each in stuck):
            return []
        living, late = self._ranks(context), {rank for each in stuck for rank in each["ranks"]}
        are_all_alive = all(rank in living and _has_groups(living[rank]) for rank in late)
        return [living[rank].watch for rank in late] if are_all_alive else []

    def _descendants(self, context: Context) -> Iterator[_Client]:
        for other, each in self._clients.items():
            is_near = (other.run, other.client.host) == (context.run, context.client.host)
            if is_near and context.client.pid in each.invocation.parents:
                yield each

    def _children(self, context: Context) -> Iterator[Watch]:
        """The processes that it may wait for. A data loader's are not among them."""
        return (each.watch for each in self._descendants(context) if not each.role)

    def _busy_workers(self, context: Context) -> Iterator[dict[str, Any]]:
        """A rank that waits for data is stuck where one of its loader's workers is."""
        for each in self._descendants(context):
            if each.role:
                yield from stack_text.busy_worker(each.watch.stacks, each.watch.pid)


def _has_groups(client: _Client) -> bool:
    ledger = client.collectives.ledger
    return bool(ledger.sizes or ledger.progress)


def _take_spans(spans: Spans, client: _Client) -> None:
    if client.streams is not None and spans.device is not None:
        client.streams.add(spans)
        if spans.column("flags").max(initial=0) & UNFINISHED:
            return  # a standstill has forced these out, so they are no sign of progress
    client.collectives.add_spans(spans)
    if client.recent.add_spans(spans):
        client.watch.add_spans(spans)


def _take_rows(rows: Rows, client: _Client, context: Context) -> None:
    if rows.table == "memory":
        client.recent.add_memory(rows)
    elif rows.table in ("python_frames", "source_lines"):
        client.untold.add(rows)
    elif rows.table == "facts":
        facts = zip(rows.columns.get("name", ()), rows.columns.get("value", ()), strict=False)
        for name, value in facts:
            client.role = str(value)[:80] if name == ROLE else client.role
            client.is_in_a_pool |= name == STARTED_BY
            client.has_a_device |= name == ACCELERATOR
            if name == TRACER:
                client.streams = Streams(context) if value == CUPTI else None
            elif name == OVERDUE_LAUNCHES and client.streams is not None:
                client.streams.set_overdue(str(value))
            client.collectives.add_fact(name, str(value))


def _sees_every_call(client: _Client, context: Context) -> bool:
    options, unsent = context.capture, client.unsent
    is_narrowed = options.paused or options.steps is not None or options.selects_launches
    is_lacking = unsent.spans_dropped or unsent.spans_filtered or unsent.attributes_dropped
    return options.has_rank(context.client.rank) and not (is_narrowed or is_lacking)


def _is_in_a_wait(open_spans: list[Described], watch: Watch) -> bool:
    """For a process that has a device. There an operator only launches, unless it has to wait."""
    latest = sorted(open_spans, key=lambda span: span["start_ns"])[-1:]
    if any(span["name"].startswith((OWN_WAIT, "aten::")) for span in latest):
        return True
    stacks = stack_text.stacks(watch.stacks)
    return any(each["frames"][-1].endswith(" in synchronize") for each in stacks)


def _about(stall: Stall) -> dict[str, Any]:
    notes = []
    if stall.is_busy:
        notes.append("It is computing in Python, so it may be slow rather than stuck.")
    elif stall.waits_for_the_busy:
        notes.append("A process that it waits for is computing, and may be slow rather than stuck.")
    if stall.thread is not None and stall.others_work:
        notes.append(f"Thread {stall.thread} runs its loop and is stuck. Other threads go on.")
    return {
        "stuck_thread": stall.thread,
        "at_exit": stall.is_exiting,
        "may_be_slow": stall.may_be_slow,
        "note": " ".join(notes) or None,
    }


async def _with_sources(stacks: list[dict[str, Any]], context: Context) -> dict[str, Any]:
    sources: dict[str, str] = {}
    if not context.client.remote:
        with trio.move_on_after(SOURCES_TIMEOUT_S):
            sources = await trio.to_thread.run_sync(source_lines, stacks, abandon_on_cancel=True)
    return {"stacks": stacks, "sources": sources}


async def _store_untold_lines(client: _Client, context: Context) -> None:
    if not context.client.remote:
        with trio.move_on_after(SOURCES_TIMEOUT_S):
            read, number = client.untold.read, context.client.id
            rows = await trio.to_thread.run_sync(read, number, abandon_on_cancel=True)
            context.run.append("source_lines", rows)


def _look_for_recovery(client: _Client, context: Context) -> None:
    if client.hang is not None and client.watch.progress_ns > client.hang[1]:
        (number, began_ns), client.hang = client.hang, None
        cause = f"it went on after {(client.watch.progress_ns - began_ns) / 1e9:.1f} s"
        _report(client, context, "recovered", cause, {"hang": number}, client.recent.step)


def _report_exception(
    raised: Raised, client: _Client, context: Context, more: dict[str, Any]
) -> None:
    is_met = raised.met_ns >= 0
    recent = client.recent.forget_after(raised.met_ns) if is_met else client.recent
    client.has_raised |= not is_met
    details = recent.summary(recent.lineage(raised.span)) | {"traceback": raised.traceback}
    if raised.step < 0 and raised.span < 0 and recent.has_steps:
        details["after_step"] = recent.step
    if is_met or device_errors.is_asynchronous(raised.text):
        # Such an error sticks, so what was launched after its first sign is no suspect.
        client.suspects = client.suspects or device_errors.suspects(recent.spans(), raised.step)
        details |= client.suspects | {"met_by_collector": is_met}
    _report(client, context, "exception", raised.text, details | more, raised.step)


async def _report_end(end: Ended, client: _Client, context: Context, more: dict[str, Any]) -> None:
    cause = "SIGTERM" if stack_text.was_terminated(end.stacks) else None
    cause = stack_text.fatal_signal(end.stacks) or cause
    if end.status is not None and end.status < 0:
        with contextlib.suppress(ValueError):
            cause = f"signal {-end.status}"
            cause = signal.Signals(-end.status).name
    if end.status is not None and end.status >= 0:
        return
    if cause == "SIGINT" and client.has_raised:
        return  # so Python ends after a KeyboardInterrupt, which has its report
    if cause == "SIGTERM" and (client.role or client.is_in_a_pool):
        return  # so a pool or a data loader ends its workers
    is_here = not context.client.remote
    if cause in (None, "SIGKILL") and end.killed_for_memory:
        cause = f"{cause or 'killed'}, {end.killed_for_memory}"
    if cause is None and client.role:
        return  # a data loader's way, as far as can be told
    recent = client.recent
    unfinished = [*recent.unfinished, *filter(None, [end.open_spans])]
    for spans in unfinished:
        recent.note_steps(spans)
    open_spans = [span for each in unfinished for span in recent.describe(each)]
    details = recent.summary(open_spans) | {"after_step": recent.step_before(open_spans)}
    if stack_text.fatal_signal(end.stacks):
        details |= await _with_sources(stack_text.stacks(end.stacks), context)
    if not is_here:
        details |= {"lost": True, "note": "Its connection ended: this is what it last told."}
    _report(client, context, "crash", cause or "cause unknown", details | more, recent.step)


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
    if kind in ("crash", "exception", "hang") and (client.has_a_device or client.streams):
        details = details | black_box(client.streams, kind, cause, context.capture)
    details = details | {"role": client.role} if client.role else details
    if kind in ("crash", "exception") and client.hang_reported_ns is not None:
        # Spans also end as an exception leaves them. Only a job that has gone on starts new ones.
        details |= {"worked_since_hang": client.watch.latest_start_ns > client.hang_reported_ns}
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
