"""Finds memory that keeps growing."""

from collections.abc import Iterator

import attrs
import numpy as np

from collector.analysis.findings.evidence import Evidence
from collector.analysis.findings.registry import (
    WARNING,
    Finding,
    rule,
)
from collector.analysis.memory import words
from collector.analysis.memory.growth import rising_floors
from collector.analysis.memory.leaks import by_pool, leaks
from collector.analysis.memory.series import memory_lines
from collector.text.units import duration, size


@rule(order=80)
def memory_growth(run: Evidence) -> Iterator[Finding]:
    for pool in by_pool(run.dataset.once(leaks))[:1]:
        first, *rest = words.leak_sentences(list(map(attrs.asdict, pool)), is_named=run.ranks > 1)
        yield Finding(WARNING, first, " ".join(rest), "memory")
        return
    for name, own in memory_lines(run.memory):
        if rise := rising_floors(own["size_bytes"]):
            low, high = (size(own["size_bytes"][at]) for at in rise)
            passed = duration(np.ptp(own["time_ns"][list(rise)]))
            evidence = f"On {name}, its floor rose from {low} to {high} in {passed}."
            yield Finding(WARNING, "Memory keeps growing.", evidence, "memory")
            return
