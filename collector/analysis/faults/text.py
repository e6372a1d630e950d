"""A fault's report as text for a person."""

import collections
import itertools
import os
import re
from collections.abc import Iterator

from collector.analysis.faults.kernel_text import kernel_lines
from collector.analysis.faults.reports import Report
from collector.analysis.faults.streams import stream_lines
from collector.analysis.memory.words import autopsy_lines
from collector.text.units import duration

SHOWN_FRAMES = 8
MAX_TRACEBACK_LINES = 40
_LIBRARY = re.compile(r"/lib(64)?/python3[.0-9t]*/|^<frozen ")
_WAITS = re.compile(r"/threading\.py:[0-9]+ in wait$")
_VERBS = {"crash": "died", "exception": "raised", "hang": "hung", "kernel": "had a fault"}


def headline(report: Report) -> str:
    who = f"rank {report['rank']} (pid {report['pid']})"
    if report.get("job"):
        who += f" of job {report['job']}"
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
    if report.get("met_by_collector"):
        verb = "had a device error, which collector's own wait met"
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
    yield from report.get("causes", ())
    if "ended_for" in report:
        yield f"It only followed the failure of rank {report['ended_for']}."
    autopsy = report.get("autopsy")
    may_be_memory = autopsy and (
        autopsy["ran_out"] or "SIGKILL" in report["cause"] or report.get("unseen")
    )
    if autopsy and may_be_memory:
        yield from autopsy_lines(autopsy, is_brief=False)
    if "threads" in report and not report["threads"]:
        yield "No span was open."
    for thread in report.get("threads", ()):
        yield f"Open on thread {thread['thread']}:"
        for depth, span in enumerate(thread["spans"]):
            yield f"{'  ' * min(depth + 1, 12)}{_span(span)}"
    yield from stream_lines(report)
    if report.get("launched"):
        yield from _launched_lines(report)
    elif operators := report.get("last_operators"):
        yield "Last operators to finish, the latest last:"
        yield from (f"  {_span(span)}" for span in operators)
    if memory := report.get("memory"):
        places = (
            "host" if each["device"] is None else f"device {each['device']}" for each in memory
        )
        sizes = (f"{(each['size_bytes'] or 0) / 2**20:,.0f} MiB" for each in memory)
        text = "Last memory sample: " + ", ".join(map("{} on {}".format, sizes, places))
        has_parts = autopsy and autopsy["untracked_bytes"] is not None
        yield text + " (with the pages of mapped files, unlike the other figures)" * bool(has_parts)
    if autopsy and autopsy["live_bytes"] and not may_be_memory:
        yield from autopsy_lines(autopsy, is_brief=True)
    yield from _stack_lines(report.get("stacks", []))
    yield from _traceback_end(report.get("traceback", ""))
    yield from kernel_lines(report)
    yield from filter(None, [report.get("note")])


def _launched_lines(report: Report) -> Iterator[str]:
    if report["launched_since_a_wait"]:
        yield "Launched since the last wait for the device that was seen, the latest last:"
    else:
        yield "Launched of late, the latest last. No wait for the device was seen before them:"
    if report["launched_before"]:
        yield f"  {report['launched_before']:,} other operators, and then"
    for each in report["launched"]:
        shapes = f" [{each['shapes']}]" if each["shapes"] else ""
        times = f", {each['count']:,} times" if each["count"] > 1 else ""
        yield f"  {each['name']}{shapes}{times}"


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
        names = (name + (f" ({count})" if count > 1 else "") for name, count in waiting.items())
        title = "Libraries' other threads" if has_culprit else "Libraries' threads that wait"
        yield f"{title}: {', '.join(names)}"


def _span(span: Report) -> str:
    shapes = f" [{span['shapes']}]" if span["shapes"] else ""
    return f"{span['name']}{shapes}  ({span['kind']}, {duration(span['duration_ns'])})"
