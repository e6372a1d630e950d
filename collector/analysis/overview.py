"""The default summary: one screen on where the time went."""

from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from collector.analysis import losses, step_time
from collector.analysis.cells import INTEGER, REAL, TEXT, duration, from_rows
from collector.analysis.dataset import Dataset, numbers
from collector.analysis.faults import fault_reports, headline
from collector.analysis.nans import found_by_jobs
from collector.analysis.registry import ASSEMBLERS, side_by_side
from collector.analysis.step_time import StepTime
from collector.analysis.summaries import summarize

OPERATOR_ROWS, OTHER_ROWS = 8, 5


@attrs.frozen
class Section:
    key: str
    title: str
    table: pa.Table


@attrs.frozen
class Overview:
    facts: dict[str, object]
    findings: list[str]
    sections: list[Section]
    failures: dict[str, Exception]


def overview(dataset: Dataset) -> Overview:
    jobs: dict[str, Any] = {
        "step time": step_time.step_times,
        "operators": _operators,
        "ranges": _ranges,
    }
    if dataset.has_device_tasks:
        jobs["step_breakdown"] = ASSEMBLERS["step_breakdown"]
    if dataset.labels.is_kind("communication").any():
        jobs["communication_statistic"] = ASSEMBLERS["communication_statistic"]
    if not dataset.labels.is_kind("step").any() or _has_described_ranges(dataset):
        jobs["slowest_spans"] = ASSEMBLERS["slowest_spans"]
    results = side_by_side(dataset, jobs)
    failures = {name: each for name, each in results.items() if isinstance(each, Exception)}
    results = {name: each for name, each in results.items() if name not in failures}
    times, breakdown = results.get("step time", []), results.get("step_breakdown")
    steps = [each for each in times if each.steps[0] >= 0]
    lengths = np.concatenate([each.durations_ns for each in steps] or [[]])
    facts: dict[str, object] = {
        "run": ", ".join(folder.name for folder in dataset.folders),
        "ranks": len({client.rank for client in dataset.clients}),
        "processes": len(dataset.clients),
        "steps": len({number for each in steps for number in each.steps.tolist()}),
        "median_step_us": float(np.median(lengths)) / 1000 if len(lengths) else None,
        "slowest_rank": None,
        "spans": attrs.asdict(losses.counts(dataset.clients, "spans")),
        "dumps": attrs.asdict(losses.counts(dataset.clients, "dumps")),
    }
    findings = [f"{each.headline()}. See `collector nan`." for each in found_by_jobs(dataset)[:1]]
    findings += [
        f"{headline(each)}. See `collector faults`." for each in fault_reports(dataset)[:2]
    ]
    if len(lengths):
        slow = max(steps, key=lambda each: each.durations_ns.max())
        findings.append(
            f"A step takes {duration(float(np.median(lengths)))} (median); the slowest, step "
            f"{slow.steps[slow.durations_ns.argmax()]}, took {duration(lengths.max())}."
        )
    if len(work := _work_by_rank(times, breakdown)) > 1:
        facts["slowest_rank"] = rank = max(work, key=work.__getitem__)
        others = np.median([each for key, each in work.items() if key != rank])
        findings.append(
            f"Rank {rank} is the slowest: {duration(work[rank])} a step outside communication, "
            f"against {duration(float(others))} for the others."
        )
    sections = [each for each in _sections(results, times, bool(steps)) if len(each.table)]
    return Overview(facts, findings, sections, failures)


def _sections(results: dict[str, Any], times: list[StepTime], has_steps: bool) -> Iterator[Section]:
    if times:
        spent = {n: sum(int(t.spent_ns[n].sum()) for t in times) / 1000 for n in times[0].spent_ns}
        count = sum(len(each.steps) for each in times)
        yield _shares(
            "host", "Where a step goes" if has_steps else "Where the time goes", spent, count
        )
    if len(table := results.get("step_breakdown", ())):
        total = {name: float(numbers(table[name]).sum()) for name in table.column_names[3:]}
        spent = {
            "computing": total["Computing(us)"] - total["Overlapped(us)"],
            "computing and communicating": total["Overlapped(us)"],
            "communicating": total["Communication Not Overlapped(us)"],
            "copying": total["Copying While Idle(us)"],
            "idle": total["Idle(us)"] - total["Copying While Idle(us)"],
        }
        each = "" if table["Step"].null_count else ", in a step"
        yield _shares("device", f"On the device{each}", spent, len(table))
    if "operators" in results:
        yield Section("operators", "Operators", results["operators"])
    if "communication_statistic" in results:
        sums = results["communication_statistic"].group_by("OP Type")
        sums = sums.aggregate(
            [("Count", "sum"), ("Total Time(us)", "sum"), ("Max Time(us)", "max")]
        )
        sums = sums.rename_columns(["Collective", "Count", "Time(us)", "Max(us)"])
        yield Section("collectives", "Collectives", sums.sort_by([("Time(us)", "descending")])[:3])
    if "ranges" in results:
        yield Section("ranges", "Ranges and modules", results["ranges"])
    if len(table := results.get("slowest_spans", ())) > 1:
        has = [
            n
            for n in ("Name", "Duration(us)", "Attributes", "Inside")
            if table[n].null_count < len(table)
        ]
        yield Section("slowest_spans", "Slowest spans", table.select(has)[:OTHER_ROWS])


def _shares(key: str, title: str, spent_us: dict[str, float], count: int) -> Section:
    whole = sum(spent_us.values())
    ordered = sorted(spent_us.items(), key=lambda each: -each[1])
    rows = [
        (name, round(us / count, 3), round(100 * us / whole, 3))
        for name, us in ordered
        if us > 0.0005
    ]
    return Section(
        key, title, from_rows({"Activity": TEXT, "Mean(us)": REAL, "Share(%)": REAL}, rows)
    )


def _pooled(dataset: Dataset, wanted: Any, names: pa.Array, value: str) -> list[tuple[str, Any]]:
    """Statistics by name over all ranks and devices, the largest first."""
    groups, keys = dataset.labels.groups(names)
    chunks = (
        chunk | dict.fromkeys(["rank", "device"], np.zeros(len(chunk["label"]), np.int64))
        for chunk in dataset.spans(["duration_ns", "self_ns"], wanted)
    )
    found = sorted(summarize(chunks, groups, value, "self_ns"), key=lambda each: -each.total)
    return [(keys[each.group][0], each) for each in found]


def _operators(dataset: Dataset) -> pa.Table:
    labels, on_device = dataset.labels, dataset.has_device_tasks
    wanted = labels.is_kind("kernel" if on_device else "op")
    found = _pooled(dataset, wanted, labels.first_of("op_type", "name"), "self_ns")
    whole = sum(each.total for _, each in found) or 1
    rows = (
        (
            name,
            s.count,
            s.total / 1000,
            round(100 * s.total / whole, 3),
            s.median / 1000,
            s.p99 / 1000,
        )
        for name, s in found[:OPERATOR_ROWS]
    )
    time = "Device Time(us)" if on_device else "Self Time(us)"
    reals = dict.fromkeys([time, "Share(%)", "Median(us)", "P99(us)"], REAL)
    return from_rows({"Operator": TEXT, "Count": INTEGER} | reals, rows)


def _ranges(dataset: Dataset) -> pa.Table:
    labels = dataset.labels
    wanted = labels.is_kind("range", "module") & ~labels.is_in("level", "python")
    found = _pooled(
        dataset, wanted & ~labels.is_in("name", step_time.GARBAGE), labels["name"], "duration_ns"
    )
    rows = (
        (name, each.count, *(ns / 1000 for ns in (each.total, each.other, each.median, each.p99)))
        for name, each in found[:OTHER_ROWS]
    )
    reals = dict.fromkeys(["Time(us)", "Self Time(us)", "Median(us)", "P99(us)"], REAL)
    return from_rows({"Name": TEXT, "Count": INTEGER} | reals, rows)


def _has_described_ranges(dataset: Dataset) -> bool:
    """Collectives have attributes too, and do not make a job a server."""
    return not all(client.imported for client in dataset.clients) and any(
        not pc.all(pc.starts_with(chunk["attributes"], '{"group": ')).as_py()
        for folder in dataset.folders
        for chunk in folder.chunks("attributes", ["attributes"])
    )


def _work_by_rank(times: list[StepTime], breakdown: pa.Table | None) -> dict[int, float]:
    """Ranks that wait for each other take equally long: the slow one waits least."""
    samples: dict[int, list[float]] = {}
    if breakdown is not None:
        for row in breakdown.to_pylist():
            own_us = row["Step Time(us)"] - row["Communication Not Overlapped(us)"]
            samples.setdefault(row["Rank"], []).append(1000 * own_us)
    else:
        for each in times:
            own = each.durations_ns - each.spent_ns[step_time.COMMUNICATION]
            samples.setdefault(each.rank, []).extend(own.tolist())
    return {rank: float(np.median(each)) for rank, each in samples.items()}
