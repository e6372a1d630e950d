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
from collector.client.frame import Frame, Scope, pack_open, root_frame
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
from collector.protocol.memory import FLAG_SHIFT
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
        self.last_id = 0
        # `plain`: for each range that `Span` can record without asking us, its record's word.
        self.thread = threading.local()
        self.step = NONE
        self.options = CaptureOptions()
        self.kinds = frozenset(KINDS)
        self.rule: LaunchRule | None = None
        self.dump_rule: LaunchRule | None = None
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
            self.thread = threading.local()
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
        self.thread = threading.local()

    def innermost(self) -> Frame:
        """The open span that encloses the caller, in this thread or task."""
        frame = self.current.get()
        while not frame.is_open:
            frame = frame.parent
        return frame

    def scope(self) -> Scope:
        return self.innermost().scope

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
        thread = self.thread.__dict__  # before the rule is read: a new rule replaces it
        if not thread:
            thread.update(plain={}, shifted=threading.get_native_id() << 32)
        rule, writer = self.rule, self.writer
        keep = kind in self.kinds
        if not keep and rule is None:
            writer.count("spans_filtered")
            return None
        text = name if type(name) is str else str(name)
        label = writer.label(text, kind)
        parent = self.innermost()
        scope = parent.scope
        if asked is not None:
            scope, keep = Scope(scope.in_range, asked, asked=True), keep and asked
            label |= DECIDED << FLAG_SHIFT
        elif rule is not None:
            scope, chosen = self._decide(rule, text, kind, scope)
            keep = keep and chosen
            label |= (DECIDED | IN_RANGE * scope.in_range) << FLAG_SHIFT
        elif kind == "range" and text is name and not writer.is_overflow(label):
            thread["plain"][name] = thread["shifted"] + label
        span_id, slot, who = parent.id, NONE, thread["shifted"] + label
        if keep:
            self.last_id = span_id = self.last_id + 1  # no thread switch can fall inside this
            if attributes:
                self._write_attributes(span_id, attributes)
            with contextlib.suppress(IndexError):
                slot = writer.free_slots.pop()
        else:
            writer.count("spans_filtered")
            who = NONE
        frame = Frame()
        frame.is_open, frame.parent, frame.id, frame.child_ns = True, parent, span_id, 0
        frame.scope, frame.recorder, frame.slot, frame.who = scope, self, slot, who
        frame.step, frame.start_ns = self.step, monotonic_ns()
        if slot != NONE:
            pack_open(writer.open, slot, frame.start_ns, span_id, parent.id, frame.step, who, 1)
        self.current.set(frame)
        return frame

    def _decide(self, rule: LaunchRule, name: str, kind: str, outer: Scope) -> tuple[Scope, bool]:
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
        frame.is_open = False
        start, step, who, parent_id = frame.start_ns, frame.step, frame.who, frame.parent.id
        frame.parent.child_ns += end_ns - start
        writer = self.writer
        if who != NONE:
            writer.write_span(start, end_ns, frame.child_ns, frame.id, parent_id, step, who)
        if (slot := frame.slot) != NONE:
            writer.open_stamps[slot] = 0
            writer.free_slots.append(slot)
        if frame.scope.counted:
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
