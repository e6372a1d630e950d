"""Finds a machine that keeps the job from running."""

from collector.analysis.causes import cause, machine
from collector.analysis.findings.evidence import Evidence
from collector.analysis.findings.finding import Finding
from collector.analysis.findings.registry import Results, rule
from collector.text.units import counted, duration

NOTABLE_SHARE = 0.2
CROWDED_SHARE = 0.5  # where it is the job's own threads that compete
LEAST_NS = 200_000_000


@rule
def busy_machine(run: Evidence) -> Results:
    found = [
        (share, name, laps)
        for laps in run.judged
        for name, share in machine.shares_taken(laps.account.loop, laps.when).items()
    ]
    if not found:
        return
    share, name, laps = max(
        found, key=lambda each: each[0] * (1.5 if each[1] == "throttled_ns" else 1)
    )
    loop, cost_ns = laps.account.loop, share * laps.when.total
    if share < NOTABLE_SHARE or cost_ns < LEAST_NS:
        return
    what, advice = machine.TAKEN[name]
    whom = f"rank {loop.rank}" if run.has_ranks else "the job"
    text = f"The machine holds {whom} up: {what} for {min(share, 1):.0%} of the time"
    text += f", {duration(cost_ns)} in all."
    if name == "queued_ns":
        own, others, cores = machine.cores_used(loop, laps.when)
        if others >= 0.3:
            text += (
                f" Other processes load it: they used {others:.1f} of its {counted(cores, 'core')}."
            )
        elif share >= CROWDED_SHARE and own >= 0.75 * cores:
            text += f" The job has more busy threads than its {counted(cores, 'core')}."
            advice = "Lower OMP_NUM_THREADS, or the number of workers or ranks on this host."
        else:
            return
    yield Finding(
        kind=cause.MACHINE,
        text=text,
        cost_ns=cost_ns,
        evidence=("Every other time in this run is longer for that.",),
        advice=advice,
        ranks=[loop.rank] * run.has_ranks,
        subject=(cause.MACHINE,),
    )
