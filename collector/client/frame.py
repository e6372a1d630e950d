"""An open span's state.

It is a plain list because building one and unpacking it are the cheapest things that Python can
do with this many values, and a span's cost is a headline figure.
"""

from typing import Any

from collector.protocol.kinds import NONE

Frame = list[Any]

(
    OPEN,  # false once the span has ended
    PARENT,  # the enclosing frame
    ID,  # the span's id; for a span that is not kept, its nearest kept ancestor's
    CHILD_NS,  # the time spent in its children so far
    SCOPE,  # None for a plain range, else what the launch rule needs to know
    RECORDER,
    SLOT,  # the offset of its open record, or NONE
    START_NS,
    PARENT_ID,
    STEP,
    LABEL,  # with the flags; NONE for a span that is not kept
    THREAD,
    OUTER,  # the frame that its Span object held before, if that is entered twice
) = range(13)


def root_frame() -> Frame:
    return [True, None, NONE, 0, None]
