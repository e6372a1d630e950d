"""A run's crashes, hangs and kernel faults, and their text."""

import collections
import itertools
import json
import os
import re
from collections.abc import Iterator
from typing import Any

from collector.analysis.cells import duration
from collector.analysis.dataset import Dataset
from collector.analysis.endings import unseen_deaths
from collector.analysis.job_line import Line, job_lines, stack_lines, traceback_lines

Report = dict[str, Any]

SHOWN_FRAMES = 8
MAX_TRACEBACK_LINES = 40
UNWINDING_NS = 2 * 10**9  # spans end as an exception leaves them, just before it is reported
_LIBRARY = re.compile(r"/lib(64)?/python3[.0-9t]*/|^<frozen ")
_WAITS = re.compile(r"/threading\.py:[0-9]+ in wait$")
_ENDINGS = ("crash", "exception")
_VERBS = {"crash": "died", "exception": "raised", "hang": "hung", "kernel": "had a fault"}


def fault_reports(dataset: Dataset) -> list[Report]:
    """In order of time. A hang has `recovered`: the text of its end, or None."""
    reports: list[Report] = []
    ended: set[int] = set()  # clients with a report of their crash or exception
    hangs: dict[tuple[int, int], Report] = {}
    resumed: dict[int, tuple[Report, int]] = {}  # each client's last hang that ended, and when
    rows = dataset.table("faults").sort_by([("time_ns", "ascending"), ("number", "ascending")])
    last = {row["client"]: row for row in rows.to_pylist()}
    for row in rows.to_pylist():
        details, client = json.loads(row["details"]), dataset.clients[row["process"]]
        if row["kind"] == "recovered":
            hang = hangs.pop((row["client"], details["hang"]), {})
            hang["recovered"], resumed[row["client"]] = row["cause"], (hang, row["time_ns"])
            continue
        if row["kind"] in _ENDINGS and row["client"] in resumed:
            hang, time_ns = resumed.pop(row["client"])
            if row["time_ns"] - time_ns < UNWINDING_NS and not details.get("worked_since_hang"):
                hang["recovered"] = None
        if details.get("lost") and (client.state != "cut" or row != last[row["client"]]):
            continue  # only its link was down
        report = {name: row[name] for name in ("kind", "cause", "rank", "step", "time_ns")}
        reports.append(report := report | {"pid": client.pid, "host": client.host, **details})
        report |= _place(report)
        if row["kind"] in _ENDINGS:
            ended.add(row["client"])
        if row["kind"] == "hang":
            hangs[row["client"], row["number"]] = report
            # An exception, as when a hung job is interrupted, also ends with a goodbye.
            is_well = client.state == "closed" and last[row["client"]]["kind"] not in _ENDINGS
            report["recovered"] = "it later ended normally" if is_well else None
    reports = [each for each in reports if not (each.get("may_be_slow") and each["recovered"])]
    reports.sort(key=_causes_first)
    return reports + [each | _place(each) for each in unseen_deaths(dataset, ended)]


def _causes_first(report: Report) -> int:
    """A worker's death is seen a moment after the exception that it causes in its parent."""
    is_workers_death = report["kind"] == "crash" and report.get("role")
    return int(report["time_ns"]) - (UNWINDING_NS if is_workers_death else 0)


def _place(report: Report) -> Report:
    """`where` is the job's own line, as `path:line`. `lines` has it with its text."""
    lines = job_lines(_frames(report))
    return {"where": lines[0].where if lines else None, "lines": [n._asdict() for n in lines]}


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


def headline(report: Report) -> str:
    who = f"rank {report['rank']} (pid {report['pid']})"
    if report.get("role"):
        who = f"a {report['role']} of {who}"
    if report.get("unseen"):
        return f"{who} {report['cause']}"
    step = "" if report["step"] is None else f" in step {report['step']}"
    if report.get("after_step") is not None:
        step = f" after step {report['after_step']}"
    if report.get("at_exit"):
        step = " at exit"
    cause, _, rest = report["cause"].partition("\n")
    if cause.rstrip().endswith(":"):  # its message starts on a later line
        cause += rest.lstrip().partition("\n")[0]
    cause = cause[:300]
    cause += f" in {report['kernel']}" if report["kind"] == "kernel" else ""
    recovered = f" (recovered: {report['recovered']})" if report.get("recovered") else ""
    verb = "died or was cut off" if "lost" in report else _VERBS.get(report["kind"], report["kind"])
    return f"{who} {verb}{step}: {cause}{recovered}"


def located(report: Report) -> str:
    """What to put after a headline that stands alone."""
    for line in report["lines"][-1:]:
        return f", at {os.path.basename(line['file'])}:{line['number']}"
    return ""


def detail_lines(report: Report) -> Iterator[str]:
    for start, line in zip(("At", "Called from"), report["lines"], strict=False):
        text = f": {line['text']}" if line["text"] else ""
        yield f"{start} {line['file']}:{line['number']} in {line['function']}{text}"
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
    yield from _stack_lines(report.get("stacks", []))
    yield from _traceback_end(report.get("traceback", ""))
    for core in report.get("cores", ()):
        yield from _core_lines(core)
    if records := report.get("exception_dump"):
        more = report["exception_records_left_out"]
        names = "; ".join(each["display_name"] for each in records) + f"; and {more} more" * bool(
            more
        )
        yield f"Exception dump, whole in --format json: {names}"
    yield from filter(None, [report.get("note")])


def _traceback_end(text: str) -> list[str]:
    """Its last frames, each whole."""
    lines = [line for line in text.splitlines() if line.strip(" ^~")]
    starts = [at for at, line in enumerate(lines) if line.lstrip(" |").startswith('File "')]
    if len(starts) <= SHOWN_FRAMES:
        return lines[-MAX_TRACEBACK_LINES:]
    end = lines[starts[-SHOWN_FRAMES] :][-MAX_TRACEBACK_LINES:]
    return ["The end of its traceback, which is whole in --format json:", *end]


def _stack_lines(stacks: list[Report]) -> Iterator[str]:
    waiting: collections.Counter[str] = collections.Counter()
    has_culprit = any(each.get("has_crashed") for each in stacks)
    for stack in sorted(stacks, key=lambda each: not each.get("has_crashed")):
        name, frames = stack["name"] or "a thread", stack["frames"]
        if stack.get("has_crashed"):
            name = "the thread that crashed"
        own = [at for at, frame in enumerate(frames) if not _LIBRARY.search(frame)]
        is_idle = not stack.get("has_crashed") if has_culprit else _WAITS.search(frames[-1])
        if len(stacks) > 1 and not own and is_idle and name != "MainThread":
            waiting[name] += 1
            continue
        yield f"Python stack of {name}, the innermost call last:"
        # The job's own lines matter most, however deep a library goes below them.
        shown = {*own[-SHOWN_FRAMES // 2 :], *range(len(frames))[-SHOWN_FRAMES:]}
        for is_shown, group in itertools.groupby(range(len(frames)), shown.__contains__):
            yield from (f"  {frames[at]}" for at in group) if is_shown else ["  ..."]
    if waiting:
        names = (name + f" ({count})" * (count > 1) for name, count in waiting.items())
        title = "Libraries' other threads" if has_culprit else "Libraries' threads that wait"
        yield f"{title}: {', '.join(names)}"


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
