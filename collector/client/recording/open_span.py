"""A span between its start and its end, and how it is written to memory."""

import struct
from typing import TYPE_CHECKING, NamedTuple

from collector.vocabulary.kinds import NONE

if TYPE_CHECKING:
    from collector.capture.launch_rule import LaunchRule

# A record of protocol.memory, with label and thread as one word. `n` is the quickest to pack.
pack_record = struct.Struct("nnnnnnnn").pack_into
pack_open = struct.Struct("n16xnnnnn").pack_into  # it has no end and no children's time yet


class Scope(NamedTuple):
    """What a span passes on to everything that starts inside it."""

    in_range: bool = False
    captured: bool | None = None  # the decision on the innermost launch, if there is one
    asked: bool = False  # that launch is a `launch` block, which spans added in it belong to
    counted_by: "LaunchRule | None" = None  # if this span itself is an operator that it captured


OUTSIDE = Scope()


class OpenSpan:
    """One span while it is open: its parent, its start and its slot in shared memory.

    It has no `__init__`, as the call would add a tenth to a span's cost. Use `new_span`.
    """

    __slots__ = (
        "child_ns", "end_ns", "id", "is_open", "parent", "scope", "slot", "start_ns", "step",
        "token", "who",
    )  # fmt: skip

    is_open: bool
    parent: "OpenSpan"
    id: int  # for a span that is not kept, its nearest kept ancestor's
    child_ns: int  # the time spent in its children so far
    scope: Scope
    slot: int  # the offset of its open record, or NONE
    start_ns: int
    end_ns: int
    step: int
    token: int  # by which a bridge knows it, or 0
    who: int  # the record's word of label, flags and thread; NONE if there is no record to write


def new_span(root: OpenSpan) -> OpenSpan:
    """A span that is yet to begin. `Recorder.end` takes it however far `Recorder.begin` has got."""
    span = OpenSpan()
    span.parent, span.scope = root, OUTSIDE
    span.is_open = False
    span.who = span.slot = span.step = NONE
    span.token = span.child_ns = span.start_ns = span.end_ns = 0
    return span


def root_span() -> OpenSpan:
    """The parent of the spans that have none. It is always open."""
    span = OpenSpan()
    span.is_open, span.id, span.child_ns, span.scope = True, NONE, 0, OUTSIDE
    return span


def stand_in(span_id: int, scope: Scope, parent: OpenSpan) -> OpenSpan:
    """Stands for a native span, as a parent. It is closed, so that it is never anything else."""
    span = OpenSpan()
    span.is_open, span.id, span.child_ns, span.scope = False, span_id, 0, scope
    span.parent = parent
    return span
