"""What a trace leaves implicit: which span is inside which, and which step it is in."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from collector.protocol.kinds import NONE

# Old traces round starts and durations to microseconds apart, so a child can stick out by one.
_SLACK_NS = 1000
_PIECE = 1 << 16  # rows turned into Python numbers at a time


def parents(track: NDArray[Any], start: NDArray[Any], end: NDArray[Any]) -> NDArray[np.int64]:
    """Each row's innermost enclosing row on its track. Rows on track NONE have none."""
    order = np.lexsort((-end, start, track))
    order = order[track[order] != NONE]
    found = np.full(len(start), NONE)
    stack: list[tuple[int, int]] = []
    current = None
    for at in range(0, len(order), _PIECE):
        rows = order[at : at + _PIECE]
        piece = []
        for row, on, begins, ends in zip(
            rows.tolist(),
            track[rows].tolist(),
            start[rows].tolist(),
            end[rows].tolist(),
            strict=True,
        ):
            if on != current:
                current, stack = on, []
            while stack and ends > (outer := stack[-1][1]):
                if begins < outer and ends <= outer + _SLACK_NS:
                    break
                stack.pop()
            piece.append(stack[-1][0] if stack else NONE)
            stack.append((row, ends))
        found[rows] = piece
    return found


def self_times(duration: NDArray[Any], parent: NDArray[Any]) -> NDArray[np.int64]:
    own = duration.copy()
    inner = parent != NONE
    np.subtract.at(own, parent[inner], duration[inner])
    return np.asarray(np.maximum(own, 0))


def step_at(
    times: NDArray[Any], start: NDArray[Any], end: NDArray[Any], number: NDArray[Any]
) -> NDArray[np.int64]:
    """The step that each time falls in, given the steps' starts, ends and numbers."""
    if not len(start):
        return np.full(len(times), NONE)
    order = np.argsort(start, kind="stable")
    latest = np.searchsorted(start[order], times, side="right") - 1
    inside = (latest >= 0) & (times <= end[order][latest])
    return np.where(inside, number[order][latest], NONE)
