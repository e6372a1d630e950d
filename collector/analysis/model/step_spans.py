"""The steps' own spans, and the windows of time that they make."""

import numpy as np

from collector.analysis.model.notebooks import between_cells
from collector.analysis.model.samples import SAMPLE_NS
from collector.analysis.reading.columns import Columns, grouped, pick
from collector.analysis.reading.dataset import Dataset
from collector.analysis.reading.jobs import jobs
from collector.analysis.reading.settings import has_only_some_steps
from collector.intervals import Mask, end_to_end
from collector.vocabulary.kinds import NONE


def step_spans(dataset: Dataset) -> Columns:
    """All that are chosen and have ended. Ask through `dataset.once`."""
    columns = ["step", "thread", "device", "start_ns", "duration_ns"]
    return dataset.all_spans(columns, dataset.labels.is_kind("step"))


def whole_steps(dataset: Dataset) -> Columns:
    """Those whose beginning no flight recorder has folded. Ask through `dataset.once`."""
    steps = dataset.once(step_spans)
    cut = [n for folder in dataset.folders for each in folder.histories for n in each.cut_steps]
    return pick(steps, ~np.isin(steps["step"], cut)) if cut else steps


def step_windows(dataset: Dataset) -> dict[int, Columns]:
    """Each process's whole steps in order, with the `start` and `end` of their windows.

    `follows` is false where the step before is missing, or was in a notebook's earlier cell.
    By row of `dataset.clients`, for those that have any. Ask through `dataset.once`.
    """
    steps = dataset.once(whole_steps)
    steps = pick(steps, np.argsort(steps["start_ns"], kind="stable"))
    by_client = {}
    for (client,), own in grouped(pick(steps, steps["step"] != NONE), "client"):
        # Numbers that start again, as with each epoch, leave no step out.
        follows = np.append(False, np.diff(own["step"]) <= _stride(dataset, client, own))
        start, end = end_to_end(own["start_ns"], own["start_ns"] + own["duration_ns"], follows)
        if len((idle := between_cells(dataset, client)).start):
            # Samples are coarse: a wait may seem to begin before a step's end, or to end after it.
            latest = np.searchsorted(idle.start, end - 3 * SAMPLE_NS)
            woken = np.minimum(np.append(start[0], idle.end)[latest], end - 1)
            start, follows = np.maximum(start, woken), follows & (woken <= start)
        by_client[client] = own | {"start": start, "end": end, "follows": follows}
    return by_client


def is_of_judged_attempt(dataset: Dataset) -> Mask:
    """For each of `dataset.clients`. That is the one with the most steps, or if live the latest."""
    unjudged = dataset.once_for_run(_of_unjudged_attempts)
    return np.array([each.client not in unjudged for each in dataset.clients], bool)


def _of_unjudged_attempts(whole: Dataset) -> set[int]:
    """The ids of their clients."""
    is_live, unjudged = any("live" in each.part_states for each in whole.folders), set[int]()
    for attempts in (job.attempts for job in jobs(whole) if any(job.attempts.values())):
        steps = {
            whole.clients[row].client: n["step"] for row, n in whole.once(step_windows).items()
        }
        counts = ((0 if is_live else len(steps[n]), attempts[n]) for n in attempts if n in steps)
        _, judged = max(counts, default=(0, max(attempts.values())))
        unjudged |= {client for client, attempt in attempts.items() if attempt != judged}
    return unjudged


def _stride(dataset: Dataset, client: int, steps: Columns) -> int:
    """From one step's number to the next. A job may number them by samples or by tokens."""
    record = dataset.clients[client]
    is_thinned = dataset.selection.steps or has_only_some_steps(dataset, client)
    if record.imported or is_thinned or len(steps["step"]) < 3:
        return 1
    strides = np.diff(steps["step"])
    if any(folder.histories for folder in dataset.folders):  # then most may be gaps
        return 2 * int(min(strides[strides > 0], default=1)) - 1
    return max(int(np.quantile(strides, 0.9, method="lower")), 1)
