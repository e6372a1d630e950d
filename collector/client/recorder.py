"""One process's recording state: its open spans, its step, and the rule that the service sent."""

import contextlib
import contextvars
import itertools
import json
import os
import shlex
import sys
import threading
from collections.abc import Callable, Mapping
from time import monotonic_ns
from typing import Any

import attrs

from collector.client import identity
from collector.client.frame import (
    CHILD_NS,
    ID,
    OPEN,
    PARENT,
    SCOPE,
    SLOT,
    START_NS,
    THREAD,
    Frame,
    root_frame,
)
from collector.client.link import Link
from collector.client.rule import LaunchRule
from collector.client.segment import Segment
from collector.client.warn import warn_once
from collector.client.writer import OnFull, Writer
from collector.errors import InputError, ServiceError, suggest
from collector.protocol.capture import CaptureOptions
from collector.protocol.kinds import (
    DECIDED,
    ENCLOSING_KINDS,
    HOST_KINDS,
    IN_RANGE,
    KINDS,
    NONE,
)
from collector.protocol.memory import FLAG_SHIFT, RECORD
from collector.protocol.packets import (
    Counts,
    Enable,
    Flush,
    Flushed,
    Hello,
    Packet,
    Rule,
    Terminate,
    Welcome,
)

CLOSE_TIMEOUT_S = 5.0

_SPAN_KINDS = (*HOST_KINDS, "communication")


@attrs.frozen
class Scope:
    """What a span passes on to everything that starts inside it."""

    in_range: bool = False
    captured: bool | None = None  # the decision on the innermost launch, if there is one
    asked: bool = False  # that launch is a `launch` block, which spans added in it belong to
    counted: bool = False  # this span itself is an operator that the rule captured


_OUTSIDE = Scope()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.id = threading.get_native_id()


class Recorder:
    """Everything that belongs to one client id. A forked child gets a new one."""

    def __init__(
        self, path: str, *, run: str, rank: int, on_full: OnFull, capture: Mapping[str, Any]
    ) -> None:
        self.rank = rank
        self.segment = Segment()
        hello = Hello(
            client=int.from_bytes(os.urandom(8)) >> 1,
            run=run,
            pid=os.getpid(),
            host=os.uname().nodename,
            rank=rank,
            command=shlex.join(sys.argv)[:512],
            epoch_offset_ns=identity.epoch_offset_ns(),
            acks=True,
            capture=dict(capture),
        )
        self.link = Link(path, hello, self.segment)
        self.writer = Writer(self.segment, self.link, on_full)
        self.current = contextvars.ContextVar("collector_span", default=root_frame())  # noqa: B039
        self.next_id = itertools.count(1).__next__
        self.thread = _Thread()
        self.step = NONE
        self.options = CaptureOptions()
        self.kinds = frozenset(KINDS)
        self.rule: LaunchRule | None = None
        self.dump_rule: LaunchRule | None = None
        self.plain: dict[object, int] = {}  # ranges that `Span` can record without asking us
        self.batch_total = 0
        self.dump_calls = itertools.count()
        self.dump_stalled_at: int | None = None
        self._on_welcome: Callable[[], None] = lambda: None
        self._next_step = 0
        self._open_steps: list[int] = []
        self._open_operators = 0

    def start(self, on_welcome: Callable[[], None]) -> None:
        self._on_welcome = on_welcome
        self.link.start(self._on_packet)

    def _on_packet(self, packet: Packet) -> None:
        if isinstance(packet, Welcome):
            self._on_welcome()
        elif isinstance(packet, Enable):
            self.kinds = frozenset(packet.kinds)
            self.plain = {}
        elif isinstance(packet, Rule):
            self._adopt(packet.capture)
        elif isinstance(packet, Terminate):
            threading.Thread(target=self.end_job, daemon=True).start()

    def _adopt(self, capture: Mapping[str, Any]) -> None:
        known = attrs.fields_dict(CaptureOptions)  # a newer service may know more
        try:
            options = CaptureOptions.parse({k: v for k, v in capture.items() if k in known})
        except InputError as error:
            warn_once("rule", f"the service's capture options are ignored here: {error}")
            return
        if self.link.lost_at is not None and options == self.options:
            return  # a restarted service is no new configuration: keep counting
        self.options = options
        selects = options.selects_launches
        self.rule = LaunchRule(options, self.rank) if selects else None
        self.dump_rule = LaunchRule(options, self.rank) if selects else None
        self.plain = {}

    def innermost(self) -> Frame:
        """The open span that encloses the caller, in this thread or task."""
        frame = self.current.get()
        while not frame[OPEN]:
            frame = frame[PARENT]
        return frame

    def scope(self) -> Scope:
        return self.innermost()[SCOPE] or _OUTSIDE

    def begin(
        self,
        name: object,
        kind: str,
        attributes: Mapping[str, Any] | None = None,
        *,
        asked: bool | None = None,
    ) -> Frame | None:
        """Opens a span. `asked` is the service's answer if this is a `launch` block."""
        if kind not in _SPAN_KINDS:
            remedy = suggest(str(kind), _SPAN_KINDS)
            warn_once("kind", f"{kind!r} is no kind for `span`; using 'range'. {remedy}")
            kind = "range"
        rule, writer, plain = self.rule, self.writer, self.plain
        keep = kind in self.kinds
        if not keep and rule is None:
            writer.count("spans_filtered")
            return None
        text = name if type(name) is str else str(name)
        label = writer.label(text, kind)
        parent = self.innermost()
        scope: Scope = parent[SCOPE] or _OUTSIDE
        if rule is not None:
            scope, chosen = self._decide(rule, text, kind, scope, asked)
            keep = keep and chosen
            label |= (DECIDED | IN_RANGE * scope.in_range) << FLAG_SHIFT
        elif kind == "range" and text is name and not writer.is_overflow(label):
            plain[name] = label
        span_id, slot, thread = parent[ID], NONE, self.thread.id
        if keep:
            span_id = self.next_id()
            if attributes:
                self._write_attributes(span_id, attributes)
            with contextlib.suppress(IndexError):
                slot = writer.free_slots.pop()
        else:
            writer.count("spans_filtered")
            label = NONE
        step, start = self.step, monotonic_ns()
        if slot != NONE:
            RECORD.pack_into(
                writer.open, slot, start, 0, 0, span_id, parent[ID], step, label, thread, 1
            )
        frame = [
            True,
            parent,
            span_id,
            0,
            scope,
            self,
            slot,
            start,
            parent[ID],
            step,
            label,
            thread,
            None,
        ]
        self.current.set(frame)
        return frame

    def _decide(
        self, rule: LaunchRule, name: str, kind: str, outer: Scope, asked: bool | None
    ) -> tuple[Scope, bool]:
        if asked is not None:
            return Scope(outer.in_range, asked, asked=True), asked
        if kind == "op":
            captured = rule.decide(name, NONE, self.step, outer.in_range)
            self._open_operators += captured
            return Scope(outer.in_range, captured, counted=captured), captured
        in_range = outer.in_range or (kind in ENCLOSING_KINDS and name == rule.options.range)
        chosen = rule.has_rank and (self.step == NONE or rule.options.has_step(self.step))
        return Scope(in_range, outer.captured, outer.asked), chosen

    def _write_attributes(self, span_id: int, attributes: Mapping[str, Any]) -> None:
        try:
            text = json.dumps({str(k): v for k, v in attributes.items()}, default=_as_json)
        except Exception as error:  # a value's own __str__ may raise anything
            warn_once("attributes", f"a span's attributes were dropped: {error!r}")
            self.writer.count("attributes_dropped")
        else:
            self.writer.write_attributes(span_id, text)

    def end(self, frame: Frame, end_ns: int) -> None:
        """Closes a span that `begin` opened."""
        frame[OPEN] = False
        start, parent_id, step, label, thread = frame[START_NS : THREAD + 1]
        frame[PARENT][CHILD_NS] += end_ns - start
        writer = self.writer
        if label != NONE:
            writer.write_span(
                start, end_ns, frame[CHILD_NS], frame[ID], parent_id, step, label, thread
            )
        if (slot := frame[SLOT]) != NONE:
            writer.open_words[(slot >> 3) + 7] = 0
            writer.free_slots.append(slot)
        if frame[SCOPE].counted:
            self._open_operators -= 1
            rule = self.rule
            if rule and rule.options.kill and not self._open_operators and rule.is_complete(NONE):
                self.end_job()

    def enter_step(self, number: int | None) -> int:
        number = self._next_step if number is None else number
        self._next_step = number + 1
        self._open_steps.append(number)
        self.step = number
        return number

    def leave_step(self, number: int) -> None:
        self._open_steps.remove(number)
        self.step = (self._open_steps[-1:] or [NONE])[0]

    def flush(self, timeout_s: float) -> Counts:
        reply = self.link.ask(Flush(), timeout_s)
        if not isinstance(reply, Flushed) or reply.error:
            cause = reply.error if isinstance(reply, Flushed) else "it gave no answer"
            raise ServiceError(f"the service could not sync the run: {cause}. Check its disk.")
        return reply.spans

    def end_job(self) -> None:
        """`--kill`: the launch count is reached."""
        with contextlib.suppress(ServiceError):
            self.flush(CLOSE_TIMEOUT_S)
        warn_once("kill", "the launch count is reached; ending the job, as --kill asks.")
        if threading.current_thread() is threading.main_thread():
            raise SystemExit(0)
        # SystemExit would end only this thread.
        self.close(wait=False)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError, AttributeError):
                stream.flush()
        os._exit(0)

    def close(self, *, wait: bool) -> None:
        link = self.link
        if link.shared and link.lost_at is None and (link.stalled or not wait):
            link.leave()
            return
        link.close(CLOSE_TIMEOUT_S)
        if not link.said_goodbye and (link.was_connected or self.writer.head or self.batch_total):
            warn_once(
                f"unsent {link.path}",
                f"the service at unix:{link.path} is gone; "
                "what was recorded since it last answered is lost.",
            )

    def abandon(self) -> None:
        """In a forked child, where this recorder is the parent's."""
        self.link.abandon()
        self.writer.abandon(self.segment)
        self.rule = None


def _as_json(value: Any) -> object:
    is_scalar = getattr(value, "shape", None) == () and hasattr(value, "item")
    return value.item() if is_scalar else str(value)
