"""Everything that a report shows, computed side by side."""

import functools

import attrs
import pyarrow as pa

from collector.analysis.data.dataset import Dataset
from collector.analysis.findings.evidence import Evidence, Job, gather_evidence
from collector.analysis.findings.registry import Finding, findings
from collector.analysis.overview import has_described_ranges
from collector.analysis.tables.registry import ASSEMBLERS
from collector.analysis.timing import pooled
from collector.analysis.timing.steps import step_lengths
from collector.report.bars import Bars
from collector.report.flame import flames
from collector.report.timeline import timelines

TABLE_ROWS = 500


@attrs.frozen(kw_only=True)
class Content:
    """What the page shows. A part that failed is empty, and is among the evidence's failures."""

    name: str
    hosts: int
    is_live: bool
    first_ns: int
    evidence: Evidence
    findings: list[Finding]
    flames: list[Bars]
    timelines: list[Bars]
    tables: dict[str, pa.Table]


def gather(dataset: Dataset) -> Content:
    steps = dataset.once(step_lengths)
    charts: dict[str, Job] = {
        "flames": lambda dataset: dataset.apply(functools.partial(flames, steps)),
        "timelines": lambda dataset: dataset.apply(functools.partial(timelines, steps)),
    }
    tables: dict[str, Job] = {
        "Operators": functools.partial(pooled.operators, rows=TABLE_ROWS),
        "Ranges and modules": functools.partial(pooled.ranges, rows=TABLE_ROWS),
        "Collectives": _collectives,
    }
    if not len(steps["step"]) or has_described_ranges(dataset):
        tables["Slowest spans"] = _slowest
    evidence = gather_evidence(dataset, charts | tables)
    made = evidence.others
    return Content(
        name=dataset.name,
        hosts=len({client.host for client in dataset.clients}),
        is_live=any("live" in folder.part_states for folder in dataset.folders),
        first_ns=dataset.first_ns if len(evidence.memory) else 0,
        evidence=evidence,
        findings=findings(evidence),
        flames=made.get("flames", []),
        timelines=made.get("timelines", []),
        tables={name: made[name] for name in tables if len(made.get(name, ()))},
    )


def _collectives(dataset: Dataset) -> pa.Table:
    return pooled.collectives(ASSEMBLERS["communication_statistic"](dataset))[:TABLE_ROWS]


def _slowest(dataset: Dataset) -> pa.Table:
    table = ASSEMBLERS["slowest_spans"](dataset).drop_columns("Start(us)")
    return table.select([n for n in table.column_names if table[n].null_count < len(table)])
