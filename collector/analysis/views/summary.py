"""The default summary: one screen on where the time went."""

import functools
import operator
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np
import pyarrow.compute as pc

from collector.analysis.caveats import lost_data
from collector.analysis.findings.answer import answer
from collector.analysis.findings.finding import SLOW_RANK, Finding
from collector.analysis.findings.straggler import far_behind
from collector.analysis.metrics import Metrics, metrics
from collector.analysis.model.coverage import own_cost, sampling
from collector.analysis.model.model import Model
from collector.analysis.reading.dataset import Dataset
from collector.analysis.reading.jobs import invocations_by_client, jobs
from collector.analysis.tables import pooled
from collector.analysis.tables.registry import ASSEMBLERS, side_by_side
from collector.analysis.views import remarks, scope
from collector.analysis.views.breakdowns import Section, breakdown_sections
from collector.analysis.views.hottest_lines import hottest_lines, lines_table

OPERATOR_ROWS, OTHER_ROWS = 8, 5


@attrs.frozen
class Summary:
    """What the default summary shows, before it is made text."""

    facts: dict[str, Any]
    headline: str
    findings: list[Finding]
    remarks: list[str]
    sections: list[Section]
    failures: dict[str, Exception]


def summary(dataset: Dataset) -> Summary:
    jobs: dict[str, Any] = {
        "findings": operator.methodcaller("once", answer),
        "step time": _of_steps,
        "lines": _lines,
        "metrics": operator.methodcaller("once", metrics),
        "compilations": ASSEMBLERS["compilations"],
        "generations": ASSEMBLERS["generations"],
        "operators": functools.partial(pooled.operators, rows=OPERATOR_ROWS),
        "ranges": functools.partial(pooled.ranges, rows=OTHER_ROWS),
    }
    if dataset.labels.is_kind("communication").any():
        jobs["communication_statistic"] = ASSEMBLERS["communication_statistic"]
    if not dataset.labels.is_kind("step").any() or has_described_ranges(dataset):
        jobs["slowest_spans"] = ASSEMBLERS["slowest_spans"]
    results = side_by_side(dataset, jobs)
    failures = {name: each for name, each in results.items() if isinstance(each, Exception)}
    results = {name: each for name, each in results.items() if name not in failures}

    findings: list[Finding] = []
    if answered := results.get("findings"):
        findings, failures = answered.findings, failures | answered.failures
    of_steps, sentences, breakdowns = results.get("step time", ({}, [], []))
    figures = results.get("metrics", Metrics())
    facts = _facts(dataset) | of_steps | {"metrics": attrs.asdict(figures)}
    late = (each.ranks[0] for each in findings if each.kind == SLOW_RANK)
    facts["slowest_rank"] = next(late, facts["slowest_rank"])
    sentences += remarks.compilations(results.get("compilations"))
    sentences += remarks.generations(results.get("generations"))
    if not all(folder.has_checksums for folder in dataset.folders):
        sentences.append("Some of its files have no checksums, so damage in them could go unseen.")
    sections = [*breakdowns, *_sections(results, is_sampled="sampling" in facts)]
    return Summary(
        facts=facts,
        headline=scope.headline(figures, dataset.once(Model)),
        findings=findings,
        remarks=sentences,
        sections=sorted((each for each in sections if len(each.table)), key=_order),
        failures=failures,
    )


def _order(section: Section) -> int:
    """Phases and lines lead."""
    return {"phases": 0, "lines": 1}.get(section.key, 2)


def _facts(dataset: Dataset) -> dict[str, Any]:
    """What was recorded, stored and lost is counted for all jobs, so that no loss is hidden."""
    everyone = dataset.of_job(None).clients
    return {
        "run": dataset.name,
        "ranks": len({client.rank for client in dataset.clients}),
        "processes": len({(n.host, n.pid or n.client) for n in dataset.clients}),
        "job": dataset.job and dataset.job.number,
        "jobs": len(jobs(dataset)),
        "launches": _launches(dataset) or None,  # which a run of the first release does not say
        "steps": 0,
        "median_step_us": None,
        "slowest_rank": None,
        "spans": attrs.asdict(lost_data.counts(everyone, "spans")),
        "dumps": attrs.asdict(lost_data.counts(everyone, "dumps")),
        "own_cost": None,
    }


def _launches(dataset: Dataset) -> int:
    """Each job in the run is one, and so is each requeue."""
    told = invocations_by_client(dataset)
    launched = {client: n.requeues for client, n in told.items() if n.id or n.slurm_step}
    return sum(len({launched[n] for n in job.attempts if n in launched}) for job in jobs(dataset))


def _of_steps(dataset: Dataset) -> tuple[dict[str, Any], list[str], list[Section]]:
    """The facts, the remarks and the sections that the model gives."""
    model, facts = dataset.once(Model), dict[str, Any]()
    if model.has_steps and model.judged:
        numbers = [n.loop.attempt << 56 ^ n.numbers for n in model.steps_of_all_attempts]
        facts["steps"] = len(np.unique(np.concatenate(numbers)))
        facts["median_step_us"] = model.median_step_ns / 1000
        facts["slowest_rank"] = far_behind(model)
    if dataset.counts_folded and (every := pooled.steps(dataset)):
        facts["steps"] = round(every.count / (len({n.loop.rank for n in model.judged}) or 1))
    if cost := model.whole.once(own_cost):
        facts["own_cost"] = attrs.asdict(cost)
    if sampled := dataset.once(sampling):
        facts["sampling"] = attrs.asdict(sampled)
    sentences = [*remarks.slowest_step(model), *scope.own_cost_sentences(model)]
    sentences += [*remarks.devices(model), *scope.gpu_sentences(model)]
    return facts, sentences, list(breakdown_sections(model))


def _lines(dataset: Dataset) -> Section:
    model = dataset.once(Model)
    title = "Lines, after warm-up" if model.has_steps else "Lines, after start-up"
    title = "Lines, mean of ranks" if len({each.rank for each in dataset.clients}) > 1 else title
    return Section("lines", title, lines_table(hottest_lines(model)))


def _sections(results: dict[str, Any], *, is_sampled: bool) -> Iterator[Section]:
    if "lines" in results:
        yield results["lines"]
    if "operators" in results:
        title = "Recorded operators" if is_sampled else "Operators"
        yield Section("operators", title, results["operators"])
    if "communication_statistic" in results:
        table = pooled.collectives(results["communication_statistic"])
        yield Section("collectives", "Collectives", table[:3])
    if "ranges" in results:
        yield Section("ranges", "Ranges and modules", results["ranges"])
    if len(table := results.get("slowest_spans", ())) > 1:
        names = ("Name", "Duration(us)", "Attributes", "Inside")
        filled = [name for name in names if table[name].null_count < len(table)]
        yield Section("slowest_spans", "Slowest spans", table.select(filled)[:OTHER_ROWS])


def has_described_ranges(dataset: Dataset) -> bool:
    """Collectives have attributes too, and do not make a job a server."""
    return not all(client.imported for client in dataset.clients) and any(
        not pc.all(pc.starts_with(chunk["attributes"], '{"group": ')).as_py()
        for folder in dataset.folders
        for chunk in folder.chunks("attributes", ["attributes"])
    )
