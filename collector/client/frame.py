"""An open span's state, and how it is written to memory."""

import struct
from typing import TYPE_CHECKING, NamedTuple

from collector.protocol.kinds import NONE

if TYPE_CHECKING:
    from collector.client.recorder import Recorder
    from collector.client.rule import LaunchRule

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


class Frame:
    """One span while it is open: its parent, its start and its slot in shared memory.

    It has no `__init__`, as the call would add a tenth to a span's cost. Use `new_frame`.
    """

    __slots__ = (
        "child_ns", "end_ns", "id", "is_open", "parent", "recorder", "scope", "slot", "start_ns",
        "step", "token", "who",
    )  # fmt: skip

    is_open: bool
    parent: "Frame"
    id: int  # for a span that is not kept, its nearest kept ancestor's
    child_ns: int  # the time spent in its children so far
    scope: Scope
    recorder: "Recorder"
    slot: int  # the offset of its open record, or NONE
    start_ns: int
    end_ns: int
    step: int
    token: int  # by which a bridge knows it, or 0
    who: int  # the record's word of label, flags and thread; NONE if there is no record to write


def new_frame(recorder: "Recorder") -> Frame:
    """A frame for `Recorder.begin`. `Recorder.end` takes it however far that has got."""
    frame = Frame()
    frame.recorder, frame.parent, frame.scope = recorder, recorder.root, OUTSIDE
    frame.is_open = False
    frame.who = frame.slot = frame.step = NONE
    frame.token = frame.child_ns = frame.start_ns = frame.end_ns = 0
    return frame


def root_frame() -> Frame:
    frame = Frame()
    frame.is_open, frame.id, frame.child_ns, frame.scope = True, NONE, 0, OUTSIDE
    return frame
