"""Finds memory that keeps growing."""

from collections.abc import Iterator

import numpy as np

from collector.analysis.findings.evidence import Evidence
from collector.analysis.findings.registry import (
    WARNING,
    Finding,
    rule,
)
from collector.analysis.memory.series import memory_lines
from collector.text.units import duration

GROWTH_BYTES, GROWTH_SHARE = 32 << 20, 0.05


@rule(order=80)
def memory_growth(run: Evidence) -> Iterator[Finding]:
    """The floor of every fifth must rise, so that start-up, one jump and a sawtooth are no leak."""
    for name, own in memory_lines(run.memory):
        if len(own["size_bytes"]) < 10:
            continue
        pieces = np.array_split(np.arange(len(own["size_bytes"])), 5)[1:]
        rows = [at[own["size_bytes"][at].argmin()] for at in pieces]
        floors = own["size_bytes"][rows]
        growth, seconds = floors[-1] - floors[0], np.ptp(own["time_ns"][rows]) / 1e9
        is_steady = np.diff(floors).min() > growth / 10
        if is_steady and seconds and growth >= max(GROWTH_BYTES, GROWTH_SHARE * floors[0]):
            evidence = (
                f"On {name}, its floor rose from {floors[0] / 2**20:,.0f} MiB to "
                f"{floors[-1] / 2**20:,.0f} MiB in {duration(seconds * 1e9)}."
            )
            yield Finding(WARNING, "Memory keeps growing.", evidence, "memory")
            return
