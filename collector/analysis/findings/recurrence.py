"""Tells how the laps in which something happens recur."""

import numpy as np
from numpy.typing import NDArray

from collector.text.units import duration

SHOWN = 4


def listed(steps: NDArray[np.int64]) -> str:
    """`step 3`, or `steps 3, 6, 9, 12 and 5 more`."""
    names = ", ".join(map(str, steps[:SHOWN].tolist()))
    more = f" and {len(steps) - SHOWN:,} more" if len(steps) > SHOWN else ""
    return f"step{'s' * (len(steps) > 1)} {names}{more}"


def period(steps: NDArray[np.int64], times_ns: NDArray[np.int64]) -> str | None:
    """`every 3rd step`, or `about every 30 s`. A few may be missing, or be there by chance."""
    if len(steps) < 3:
        return None
    apart, counts = np.unique(np.diff(steps), return_counts=True)
    usual = int(apart[counts.argmax()])
    if usual == 1:
        return None
    if counts.max() > counts.sum() / 2 and np.bincount(steps % usual).max() >= 0.75 * len(steps):
        return f"every {_ordinal(usual)} step"
    gaps = np.diff(times_ns)
    return f"about every {duration(gaps.mean())}" if gaps.std() < gaps.mean() / 5 else None


def _ordinal(number: int) -> str:
    endings = {} if 10 < number % 100 < 14 else {1: "st", 2: "nd", 3: "rd"}
    return f"{number:,}{endings.get(number % 10, 'th')}"
