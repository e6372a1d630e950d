"""Everything that a report shows, computed side by side."""

import functools
from typing import Any

import attrs
import pyarrow as pa

from collector.analysis import losses, pooled, step_time
from collector.analysis.columns import Columns
from collector.analysis.dataset import Dataset
from collector.analysis.faults import Report, fault_reports
from collector.analysis.nans import Finding, findings
from collector.analysis.overview import has_described_ranges
from collector.analysis.registry import ASSEMBLERS, side_by_side
from collector.analysis.steps import step_lengths
from collector.protocol.packets import Counts
from collector.report.bars import Bars
from collector.report.flame import flames
from collector.report.timeline import timelines

TABLE_ROWS = 500


@attrs.frozen(kw_only=True)
class Content:
    """A part that failed is in `failures`, and otherwise empty."""

    name: str
    ranks: int
    hosts: int
    spans: Counts
    is_live: bool
    warnings: list[str]
    failures: dict[str, Exception]
    steps: Columns
    memory: pa.Table
    first_ns: int
    times: list[step_time.StepTime] = attrs.field(factory=list)
    breakdown: pa.Table | None = None
    faults: list[Report] = attrs.field(factory=list)
    nans: list[Finding] = attrs.field(factory=list)
    flames: list[Bars] = attrs.field(factory=list)
    timelines: list[Bars] = attrs.field(factory=list)
    tables: dict[str, pa.Table] = attrs.field(factory=dict)


def gather(dataset: Dataset) -> Content:
    steps = step_lengths(dataset)
    charts: dict[str, Any] = {
        "times": step_time.step_times,
        "flames": lambda dataset: dataset.apply(functools.partial(flames, steps)),
        "timelines": lambda dataset: dataset.apply(functools.partial(timelines, steps)),
        "faults": fault_reports,
        "nans": lambda dataset: findings(dataset)[0],
    }
    if dataset.has_device_tasks:
        charts["breakdown"] = ASSEMBLERS["step_breakdown"]
    tables: dict[str, Any] = {
        "Operators": functools.partial(pooled.operators, rows=TABLE_ROWS),
        "Ranges and modules": functools.partial(pooled.ranges, rows=TABLE_ROWS),
        "Collectives": _collectives,
    }
    if not len(steps["step"]) or has_described_ranges(dataset):
        tables["Slowest spans"] = _slowest
    results = side_by_side(dataset, charts | tables)
    failures = {name: each for name, each in results.items() if isinstance(each, Exception)}
    memory = dataset.table("memory")
    return Content(
        name=dataset.name,
        ranks=len({client.rank for client in dataset.clients}),
        hosts=len({client.host for client in dataset.clients}),
        spans=losses.counts(dataset.clients, "spans"),
        is_live=any("live" in folder.part_states for folder in dataset.folders),
        warnings=losses.warnings(dataset),
        failures=failures,
        steps=steps,
        memory=memory,
        first_ns=dataset.first_ns if len(memory) else 0,
        tables={n: results[n] for n in tables if n not in failures and len(results[n])},
        **{name: results[name] for name in charts if name not in failures},
    )


def _collectives(dataset: Dataset) -> pa.Table:
    return pooled.collectives(ASSEMBLERS["communication_statistic"](dataset))[:TABLE_ROWS]


def _slowest(dataset: Dataset) -> pa.Table:
    table = ASSEMBLERS["slowest_spans"](dataset).drop_columns("Start(us)")
    return table.select([n for n in table.column_names if table[n].null_count < len(table)])
