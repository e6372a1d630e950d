"""Everything that a report shows, computed side by side."""

import functools
from collections.abc import Callable
from typing import Any

import attrs
import pyarrow as pa

from collector.analysis.caveats import losses
from collector.analysis.data.columns import Columns
from collector.analysis.data.dataset import Dataset
from collector.analysis.explanation import Explanation, explain
from collector.analysis.overview import has_described_ranges
from collector.analysis.tables.registry import ASSEMBLERS, side_by_side
from collector.analysis.timing import pooled
from collector.analysis.timing.step_time import StepTime, step_times
from collector.analysis.timing.steps import step_lengths
from collector.report.bars import Bars
from collector.report.flame import flames
from collector.report.timeline import timelines
from collector.vocabulary.clients import Counts

TABLE_ROWS = 500

Job = Callable[[Dataset], Any]


@attrs.frozen(kw_only=True)
class Content:
    """What the page shows. A part that could not be made is empty, and is in `failures`."""

    name: str
    hosts: int
    ranks: int
    is_live: bool
    first_ns: int
    spans: Counts
    steps: Columns
    times: list[StepTime]
    breakdown: pa.Table | None
    memory: pa.Table
    explanation: Explanation | None
    flames: list[Bars]
    timelines: list[Bars]
    tables: dict[str, pa.Table]
    warnings: list[str]
    failures: dict[str, Exception]


def gather(dataset: Dataset) -> Content:
    steps = dataset.once(step_lengths)
    parts: dict[str, Job] = {
        "findings": explain,
        "times": step_times,
        "flames": lambda dataset: dataset.apply(functools.partial(flames, steps)),
        "timelines": lambda dataset: dataset.apply(functools.partial(timelines, steps)),
    }
    if dataset.has_device_tasks:
        parts["breakdown"] = ASSEMBLERS["step_breakdown"]
    tables: dict[str, Job] = {
        "Operators": functools.partial(pooled.operators, rows=TABLE_ROWS),
        "Ranges and modules": functools.partial(pooled.ranges, rows=TABLE_ROWS),
        "Collectives": _collectives,
    }
    if not len(steps["step"]) or has_described_ranges(dataset):
        tables["Slowest spans"] = _slowest
    results = side_by_side(dataset, parts | tables)
    failures = {name: each for name, each in results.items() if isinstance(each, Exception)}
    made = {name: each for name, each in results.items() if name not in failures}
    memory = dataset.table("memory")
    return Content(
        name=dataset.name,
        hosts=len({client.host for client in dataset.clients}),
        ranks=len({client.rank for client in dataset.clients}),
        is_live=any("live" in folder.part_states for folder in dataset.folders),
        first_ns=dataset.first_ns if len(memory) else 0,
        spans=losses.counts(dataset.clients, "spans"),
        steps=steps,
        times=made.get("times", []),
        breakdown=made.get("breakdown"),
        memory=memory,
        explanation=made.get("findings"),
        flames=made.get("flames", []),
        timelines=made.get("timelines", []),
        tables={name: made[name] for name in tables if len(made.get(name, ()))},
        warnings=losses.warnings(dataset),
        failures=failures | (made["findings"].answer.failures if "findings" in made else {}),
    )


def _collectives(dataset: Dataset) -> pa.Table:
    return pooled.collectives(ASSEMBLERS["communication_statistic"](dataset))[:TABLE_ROWS]


def _slowest(dataset: Dataset) -> pa.Table:
    table = ASSEMBLERS["slowest_spans"](dataset).drop_columns("Start(us)")
    return table.select([n for n in table.column_names if table[n].null_count < len(table)])
