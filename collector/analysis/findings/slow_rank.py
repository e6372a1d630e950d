"""Finds a rank that works longer than the others, which wait for it."""

from collections.abc import Iterator

import numpy as np

from collector.analysis.findings.evidence import Evidence
from collector.analysis.findings.registry import (
    NOTABLE_SHARE,
    WARNING,
    Finding,
    rule,
)
from collector.analysis.timing import step_time
from collector.text.units import duration


@rule(order=50)
def slow_rank(run: Evidence) -> Iterator[Finding]:
    if len(work := step_time.work_by_rank(run.times, run.breakdown)) < 2:
        return
    rank = max(work, key=work.__getitem__)
    others = float(np.median([each for key, each in work.items() if key != rank]))
    if work[rank] - others > NOTABLE_SHARE * work[rank]:
        evidence = (
            f"It takes {duration(work[rank])} a step outside communication, against "
            f"{duration(others)} for the others."
        )
        yield Finding(WARNING, f"Rank {rank} is slower than the others.", evidence, "steps")
