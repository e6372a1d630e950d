"""What the rules look at. It is worked out once, for them and for whoever shows it."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs
import pyarrow as pa

from collector.analysis.caveats import losses
from collector.analysis.data.columns import Columns
from collector.analysis.data.dataset import Dataset
from collector.analysis.faults.reports import Report, fault_reports
from collector.analysis.numerics.nans import FirstNan, first_nans
from collector.analysis.tables.registry import ASSEMBLERS, side_by_side
from collector.analysis.timing.step_time import StepTime, step_times
from collector.analysis.timing.steps import step_lengths
from collector.vocabulary.clients import Counts

Job = Callable[[Dataset], Any]


@attrs.frozen(kw_only=True)
class Evidence:
    """What is known of a run. A part that could not be made is empty, and is in `failures`.

    A rule that needs more reads it from `dataset`.
    """

    dataset: Dataset
    ranks: int
    spans: Counts
    warnings: list[str]
    failures: dict[str, Exception]
    steps: Columns
    memory: pa.Table
    times: list[StepTime]
    breakdown: pa.Table | None
    faults: list[Report]
    nans: list[FirstNan]
    others: dict[str, Any]  # the results of the caller's own jobs


def gather_evidence(dataset: Dataset, others: Mapping[str, Job] | None = None) -> Evidence:
    """`others` are worked out side by side with it, and their failures are among its own."""
    steps = dataset.once(step_lengths)
    jobs: dict[str, Job] = {
        "times": step_times,
        "faults": fault_reports,
        "nans": lambda dataset: first_nans(dataset)[0],
    }
    if dataset.has_device_tasks:
        jobs["breakdown"] = ASSEMBLERS["step_breakdown"]
    results = side_by_side(dataset, {**jobs, **(others or {})})
    failures = {name: each for name, each in results.items() if isinstance(each, Exception)}
    made = {name: each for name, each in results.items() if name not in failures}
    return Evidence(
        dataset=dataset,
        ranks=len({client.rank for client in dataset.clients}),
        spans=losses.counts(dataset.clients, "spans"),
        memory=dataset.table("memory"),
        warnings=losses.warnings(dataset),
        failures=failures,
        steps=steps,
        times=made.get("times", []),
        breakdown=made.get("breakdown"),
        faults=made.get("faults", []),
        nans=made.get("nans", []),
        others={name: each for name, each in made.items() if name not in jobs},
    )
