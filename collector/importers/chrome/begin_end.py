"""Joins begin and end events into spans."""

import collections

import numpy as np

from collector.importers.chrome.event_columns import BEGIN, COMPLETE
from collector.importers.text.times import NO_TIME
from collector.importers.trace import Columns
from collector.vocabulary.kinds import UNFINISHED

NO_BEGIN = "an end event with no begin was skipped"


def pair(spans: Columns, defects: collections.Counter[str]) -> None:
    """Gives each begin its duration. One with no end is unfinished, and lasts to the last time."""
    phase, start, duration = spans["phase"], spans["start_ns"], spans["duration_ns"]
    spans["flags"] = np.zeros(len(phase), np.uint8)
    rows = np.flatnonzero((phase != COMPLETE) & (start != NO_TIME))
    if not len(rows):
        return
    last_ns = int((start + np.where(phase == COMPLETE, np.maximum(duration, 0), 0)).max())
    rows = rows[np.argsort(start[rows], kind="stable")]
    open_rows = collections.defaultdict(list)
    begins, ends = [], []
    tracks, is_begin = spans["track"][rows].tolist(), (phase[rows] == BEGIN).tolist()
    for row, track, begins_here in zip(rows.tolist(), tracks, is_begin, strict=True):
        if begins_here:
            open_rows[track].append(row)
        elif open_rows[track]:
            begins.append(open_rows[track].pop())
            ends.append(row)
        else:
            defects[NO_BEGIN] += 1
    duration[begins] = start[ends] - start[begins]
    unfinished = [row for each in open_rows.values() for row in each]
    duration[unfinished] = last_ns - start[unfinished]
    spans["flags"][unfinished] = UNFINISHED
