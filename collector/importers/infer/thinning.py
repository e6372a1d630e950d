"""Finds a PyTorch trace from which most events were taken out, as some tools do to shrink one."""

import numpy as np

from collector.importers.trace import Trace
from collector.intervals import Times
from collector.vocabulary.names import THINNED

LEAST_SIZES = 20  # of holes. Another writer may count in strides, which leaves holes of few sizes


def mark_thinning(trace: Trace, ids: Times, track: Times) -> None:
    """`ids` are the profiler's, which count up from one operator or range to the next.

    Each thread draws them in blocks, so only a hole between two of one thread is a loss.
    """
    rows = np.flatnonzero((ids > 0) & trace.is_kind("op", "range", "step", "communication"))
    rows = rows[~trace.where(lambda label: label.engine)[rows]]
    rows = rows[np.argsort(ids[rows], kind="stable")]
    holes = (np.diff(ids[rows]) - 1)[np.diff(track[rows]) == 0].clip(0)
    if holes.sum() > len(rows) and len(np.unique(holes)) > LEAST_SIZES:
        trace.add("facts", [{"name": THINNED, "value": str(holes.sum())}])
