"""Finds steps that spend much of their time on input, garbage or compiling."""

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
from collector.analysis.timing.steps import across_ranks, warm_up
from collector.text.units import duration

_HOST_WAITS = {
    step_time.DATA: ("waits for input", "More loader workers, or cheaper loading, would help."),
    step_time.GARBAGE: ("collects garbage", "gc.freeze() after set-up often helps."),
    step_time.COMPILATION: ("compiles", "`summary --table compilations` says why."),
}


@rule(order=60)
def host_waits(run: Evidence) -> Iterator[Finding]:
    found, lengths = across_ranks(run.steps)
    early = found[: warm_up(found, lengths)]
    waits = dict(_HOST_WAITS)
    if run.breakdown is None:
        waits[step_time.COMMUNICATION] = ("communicates, with no operator running,", "")
    steady = [(each, ~np.isin(each.steps, early)) for each in run.times]
    whole = sum(int(each.durations_ns[rows].sum()) for each, rows in steady)
    count = sum(int(rows.sum()) for _, rows in steady)
    for activity, (verb, remedy) in waits.items() if whole else ():
        spent = sum(int(each.spent_ns[activity][rows].sum()) for each, rows in steady)
        if spent >= NOTABLE_SHARE * whole:
            evidence = f"That is {duration(spent / count)} of {duration(whole / count)}"
            evidence += f"{' in a step' if len(found) else ''}. {remedy}"
            text = f"The job {verb} {spent / whole:.0%} of the time."
            yield Finding(WARNING, text, evidence.strip(), "breakdown")
