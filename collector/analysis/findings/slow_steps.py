"""Finds the steps that took far longer than the rest."""

from collections.abc import Iterator

import numpy as np

from collector.analysis.findings.evidence import Evidence
from collector.analysis.findings.registry import (
    WARNING,
    Finding,
    rule,
)
from collector.analysis.timing import step_time
from collector.analysis.timing.steps import across_ranks, warm_up
from collector.text.units import duration

OUTLIER_RATIO, OUTLIER_SPREADS = 2.0, 6
MIN_STEPS = 8


@rule(order=70)
def slow_steps(run: Evidence) -> Iterator[Finding]:
    found, lengths = across_ranks(run.steps)
    skipped = warm_up(found, lengths)
    found, lengths = found[skipped:], lengths[skipped:]
    for each in run.times:  # a step in which we opened or closed a window is slow through us
        is_left_alone = ~np.isin(found, each.steps[each.spent_ns[step_time.SAMPLING] > 0])
        found, lengths = found[is_left_alone], lengths[is_left_alone]
    if len(found) < MIN_STEPS:
        return
    low, median, high = np.quantile(lengths, [0.25, 0.5, 0.75])
    slow = np.flatnonzero(
        lengths > max(OUTLIER_RATIO * median, median + OUTLIER_SPREADS * (high - low))
    )
    if not len(slow):
        return
    slow = slow[np.argsort(-lengths[slow], kind="stable")]
    listed = ", ".join(f"step {found[at]} took {duration(lengths[at])}" for at in slow[:3])
    evidence = f"The median is {duration(median)}, and {listed}."
    extra = {
        (activity, each.rank): float(spent[each.steps == found[slow[0]]].max() - np.median(spent))
        for each in run.times
        if found[slow[0]] in each.steps
        for activity, spent in each.spent_ns.items()
    }
    # The other ranks wait for the one with the cause.
    causes = {key: ns for key, ns in extra.items() if key[0] != step_time.COMMUNICATION}
    if causes and max(causes.values()) > (lengths[slow[0]] - median) / 2:
        activity, rank = max(causes, key=causes.__getitem__)
        where = f", on rank {rank}" if run.ranks > 1 else ""
        evidence += f" What grew most in step {found[slow[0]]}: {activity}{where}."
    text = f"{len(slow):,} of {len(found):,} steps took far longer than the rest."
    yield Finding(WARNING, text, evidence, "timeline")
