"""Gathers a run's faults into reports, each with the job's own line."""

import json
from typing import Any

from collector.analysis.faults.consequences import ENDINGS, early_exits, mark_consequences
from collector.analysis.faults.hang_causes import hang_causes
from collector.analysis.faults.job_line import Line, job_lines, stack_lines, traceback_lines
from collector.analysis.faults.streams import place_tasks
from collector.analysis.faults.unseen_deaths import unseen_deaths
from collector.analysis.memory.autopsy import autopsy
from collector.analysis.model.locations import user_where
from collector.analysis.reading.dataset import Dataset
from collector.analysis.reading.jobs import attempts_by_client, jobs

Report = dict[str, Any]

UNWINDING_NS = 2 * 10**9  # spans end as an exception leaves them, just before it is reported


def fault_reports(dataset: Dataset) -> list[Report]:
    """In order of time. A hang has `recovered`: the text of its end, or None.

    Where a run holds several jobs, each report has its `job`, and they are in the order of those.
    """
    if len(every := jobs(dataset)) < 2:
        return _reports_of_one_job(dataset)
    chosen = [dataset.job] if dataset.job else every
    return [
        n | {"job": job.number} for job in chosen for n in _reports_of_one_job(dataset.of_job(job))
    ]


def _reports_of_one_job(dataset: Dataset) -> list[Report]:
    reports: list[Report] = []
    ended: set[int] = set()  # clients with a report of their crash or exception
    hangs: dict[tuple[int, int], Report] = {}
    resumed: dict[int, tuple[Report, int]] = {}  # each client's last hang that ended, and when
    rows = dataset.table("faults").sort_by([("time_ns", "ascending"), ("number", "ascending")])
    attempts = dataset.once(attempts_by_client)
    last = {row["client"]: row for row in rows.to_pylist()}
    reporting = ((dataset.clients[row["process"]], row["kind"]) for row in rows.to_pylist())
    with_spans = {(each.host, each.pid, kind) for each, kind in reporting if each.spans_recorded}
    for row in rows.to_pylist():
        details, client = json.loads(row["details"]), dataset.clients[row["process"]]
        if row["kind"] == "recovered":
            hang = hangs.pop((row["client"], details["hang"]), {})
            hang["recovered"], resumed[row["client"]] = row["cause"], (hang, row["time_ns"])
            continue
        if row["kind"] in ENDINGS and row["client"] in resumed:
            hang, time_ns = resumed.pop(row["client"])
            if row["time_ns"] - time_ns < UNWINDING_NS and not details.get("worked_since_hang"):
                hang["recovered"] = None
        if not client.spans_recorded and (client.host, client.pid, row["kind"]) in with_spans:
            continue  # the same process has another client, whose report says more
        if details.get("lost") and (client.state != "cut" or row != last[row["client"]]):
            continue  # only its link was down
        report = {name: row[name] for name in ("kind", "cause", "rank", "step", "time_ns")}
        reports.append(report := report | {"pid": client.pid, "host": client.host, **details})
        report |= _place(report) | {"attempt": attempts[row["client"]]}
        place_tasks(dataset, report, row["process"])
        if row["kind"] in ENDINGS:
            ended.add(row["client"])
            report |= _autopsy(dataset, report, row["process"])
        if row["kind"] == "hang":
            hangs[row["client"], row["number"]] = report
            report["causes"] = list(hang_causes(dataset, report, row["process"]))
            # An exception, as when a hung job is interrupted, also ends with a goodbye.
            is_well = client.state == "closed" and last[row["client"]]["kind"] not in ENDINGS
            report["recovered"] = "it later ended normally" if is_well else None
    reports = [each for each in reports if not (each.get("may_be_slow") and each["recovered"])]
    reports += [each | _place(each) | {"autopsy": None} for each in early_exits(dataset, reports)]
    mark_consequences(dataset, reports)
    reports.sort(key=_causes_first)
    numbers = {(each.host, each.pid): at for at, each in enumerate(dataset.clients)}
    for report in unseen_deaths(dataset, ended):
        number = numbers.get((report["host"], report["pid"]))
        reports.append(report | _place(report) | _autopsy(dataset, report, number))
    return reports


def _autopsy(dataset: Dataset, report: Report, process: int | None) -> Report:
    if process is None:
        return {"autopsy": None}
    return {"autopsy": autopsy(dataset, process, report["cause"], report.get("traceback", ""))}


def _causes_first(report: Report) -> int:
    """A worker's death is seen a moment after the exception that it causes in its parent."""
    is_workers_death = report["kind"] == "crash" and report.get("role")
    return int(report["time_ns"]) - (UNWINDING_NS if is_workers_death else 0)


def _place(report: Report) -> Report:
    return placed(job_lines(_frames(report)))


def placed(lines: list[Line]) -> Report:
    """`where` is the job's own line, as `path:line`. `lines` has it with its text."""
    where, called_from = [*(each.where for each in lines), None, None][:2]
    listed = [each._asdict() for each in lines]
    return {"where": where, "user_where": user_where(where, called_from), "lines": listed}


def _frames(report: Report) -> list[Line]:
    if "traceback" in report:
        return traceback_lines(report["traceback"])
    stacks = report.get("stacks", [])
    threads = [report.get("stuck_thread"), *(each["thread"] for each in report.get("threads", ()))]
    likely = [each for each in stacks if each.get("has_crashed")]
    likely += [each for thread in threads if thread for each in stacks if each["thread"] == thread]
    likely += [each for each in stacks if each["name"] == "MainThread" or len(stacks) == 1]
    if report["kind"] == "hang":  # at exit, Python itself waits for the job's other threads
        likely += stacks
    found = (stack_lines(each["frames"], report.get("sources", {})) for each in likely)
    return next((lines for lines in found if report["kind"] != "hang" or job_lines(lines)), [])
