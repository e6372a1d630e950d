"""Says which job an answer is of, where a run holds several."""

import collections

from collector.analysis.reading.dataset import Dataset, Job
from collector.analysis.reading.jobs import jobs
from collector.text.units import counted

SHOWN_JOBS = 5


def caveats(dataset: Dataset) -> list[str]:
    if len(every := jobs(dataset)) < 2:
        return []
    failed = dataset.once_for_run(_failed_jobs)
    first = sorted(every, key=lambda each: (each is not dataset.job, each.number not in failed))
    texts = [_told(each, each.number in failed) for each in every if each in first[:SHOWN_JOBS]]
    if len(every) > SHOWN_JOBS:
        texts.append(f"and {len(every) - SHOWN_JOBS:,} more")
    which = f"only job {dataset.job.number}" if dataset.job else "all of them"
    return [
        f"the run holds {len(every):,} separate launches, each a job of its own, and this "
        f"covers {which}. "
        f"Choose one with --job N: {'; '.join(texts)}."
    ]


def _failed_jobs(whole: Dataset) -> set[int]:
    """Their numbers. A hang that has ended does not count."""
    counts = collections.Counter(whole.stored("findings")["client"].to_pylist())
    for row in whole.stored("faults").select(["client", "kind"]).to_pylist():
        counts[row["client"]] += -1 if row["kind"] == "recovered" else 1
    return {job.number for job in jobs(whole) if any(counts[each] > 0 for each in job.attempts)}


def _told(job: Job, has_failed: bool) -> str:
    facts = [f"pid {job.first.pid}", counted(job.steps, "step"), *["a fault or a NaN"] * has_failed]
    return f"{job.number} is `{job.first.command[:80]}` ({', '.join(facts)})"
