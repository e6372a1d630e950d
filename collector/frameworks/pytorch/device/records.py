"""What a Kineto window has gathered, as arrays. `operators/cpp/` has the same layouts."""

import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from collector.formats.kineto import LAUNCH_KEYS

Records = NDArray[Any]

# One of Kineto's events. Its time counts from the epoch, and its name is a place in a list.
EVENT = np.dtype(
    [
        *((name, "i8") for name in ("start_ns", "duration_ns", "correlation")),
        ("resource", "i8"),  # a stream, or on the host a thread
        ("device", "i4"),  # NONE on the host
        ("name", "i4"),
    ]
)
# From this time on, a thread is inside that span. The rest is a `collector_caller`.
CHANGE = np.dtype(
    [
        *(("time_ns", "i8"), ("thread", "u4"), ("posix_thread", "u4")),
        *(("span", "i8"), ("label", "i4"), ("site", "u4"), ("modules", "u4"), ("is_in_range", "?")),
    ],
    align=True,
)
# The Python stack of a thread that was in no operator.
STACK_SAMPLE = np.dtype([("time_ns", "i8"), ("thread", "u4"), ("stack", "u4")])


CONFIG_MARK = "\x1f"
# A member of an event's `args` that is part of its launch configuration.
CONFIG_MEMBER = re.compile(rf'"({"|".join(LAUNCH_KEYS)})"[: ]*(\[[0-9, ]*\]|[0-9]+)')


class Trace(NamedTuple):
    """Kineto's events, and their names.

    A kernel's name is followed by each CONFIG_MEMBER that it has, after a CONFIG_MARK.
    """

    events: Records
    names: list[str]
