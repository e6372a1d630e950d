"""A run's crashes, hangs and kernel faults, and their text."""

import json
from collections.abc import Iterator
from typing import Any

from collector.analysis.cells import duration
from collector.analysis.dataset import Dataset

Report = dict[str, Any]

SHOWN_FRAMES = 8
_VERBS = {"crash": "died", "exception": "raised", "hang": "hung", "kernel": "had a fault"}


def fault_reports(dataset: Dataset) -> list[Report]:
    """In order of time. A hang has `recovered`: the text of its end, or None."""
    reports: list[Report] = []
    hangs: dict[tuple[int, int], Report] = {}
    rows = dataset.table("faults").sort_by([("time_ns", "ascending"), ("number", "ascending")])
    last = {row["client"]: row for row in rows.to_pylist()}
    for row in rows.to_pylist():
        details, client = json.loads(row["details"]), dataset.clients[row["process"]]
        if row["kind"] == "recovered":
            hangs.pop((row["client"], details["hang"]), {})["recovered"] = row["cause"]
            continue
        if details.get("lost") and (client.state != "cut" or row != last[row["client"]]):
            continue  # only its link was down
        report = {name: row[name] for name in ("kind", "cause", "rank", "step", "time_ns")}
        reports.append(report := report | {"pid": client.pid, "host": client.host, **details})
        if row["kind"] == "hang":
            hangs[row["client"], row["number"]] = report
            # An exception, as when a hung job is interrupted, also ends with a goodbye.
            is_well = client.state == "closed" and last[row["client"]]["kind"] != "exception"
            report["recovered"] = "it later ended normally" if is_well else None
    return reports


def headline(report: Report) -> str:
    step = "" if report["step"] is None else f" in step {report['step']}"
    cause = report["cause"].partition("\n")[0][:300]
    cause += f" in {report['kernel']}" if report["kind"] == "kernel" else ""
    recovered = f" (recovered: {report['recovered']})" if report.get("recovered") else ""
    verb = "died or was cut off" if "lost" in report else _VERBS.get(report["kind"], report["kind"])
    return f"rank {report['rank']} (pid {report['pid']}) {verb}{step}: {cause}{recovered}"


def detail_lines(report: Report) -> Iterator[str]:
    yield from (each["text"] for each in report.get("collectives", ()))
    if "threads" in report and not report["threads"]:
        yield "No span was open."
    for thread in report.get("threads", ()):
        yield f"Open on thread {thread['thread']}:"
        for depth, span in enumerate(thread["spans"]):
            yield f"{'  ' * min(depth + 1, 12)}{_span(span)}"
    if operators := report.get("last_operators"):
        yield "Last operators to finish, the latest last:"
        yield from (f"  {_span(span)}" for span in operators)
    if memory := report.get("memory"):
        places = (
            "host" if each["device"] is None else f"device {each['device']}" for each in memory
        )
        sizes = (f"{(each['size_bytes'] or 0) / 2**20:,.0f} MiB" for each in memory)
        yield "Last memory sample: " + ", ".join(map("{} on {}".format, sizes, places))
    for stack in report.get("stacks", ()):
        yield f"Python stack of {stack['name'] or 'a thread'}, the innermost call last:"
        yield from (f"  {frame}" for frame in stack["frames"][-SHOWN_FRAMES:])
    yield from report.get("traceback", "").splitlines()[-3 * SHOWN_FRAMES :]
    for core in report.get("cores", ()):
        yield from _core_lines(core)
    if records := report.get("exception_dump"):
        more = report["exception_records_left_out"]
        names = "; ".join(each["display_name"] for each in records) + f"; and {more} more" * bool(
            more
        )
        yield f"Exception dump, whole in --format json: {names}"
    yield from filter(None, [report.get("note")])


def _span(span: Report) -> str:
    shapes = f" [{span['shapes']}]" if span["shapes"] else ""
    return f"{span['name']}{shapes}  ({span['kind']}, {duration(span['duration_ns'])})"


def _core_lines(core: Report) -> Iterator[str]:
    places = {
        "sub-kernel": f"sub-kernel {core.get('node')}"
        + f" ({core.get('name')})" * bool(core.get("name")),
        "kernel": "the kernel itself",
        "entry": "the fused entry's own code",
        "unknown": "an unknown place",
    }
    yield f"Core {core['id']} ({core['type']}) at PC {core['pc']}: in {places[core['place']]}"
    if core.get("symbol"):
        source = f" at {core['source']}" if core["source"] else ""
        yield f"  symbol:    {core['symbol']}+{core['symbol_offset']:#x}{source}"
    if core.get("binary"):
        yield f"  binary:    {core['binary']}, offset {core['binary_offset']}"
    for name in ("condition", "progress"):
        if found := core.get(name):
            raw = found.get("raw") or f"state {found['state']}"
            yield f"  {name + ':':<11}{found['text']} ({raw})"
    for name in ("arguments", "workspace"):
        if block := core.get(name):
            data = f": {block['data'][:64]}" if "data" in block else ""
            yield f"  {name + ':':<11}{block['size']} bytes at {block['address']}{data}"
    yield from (f"  unknown:   {each}" for each in core["unknown"])
