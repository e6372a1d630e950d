"""The roofline: each operator against what the hardware can do, and the same by line and module."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from collector.analysis.memory.words import short
from collector.analysis.model.roofline.calls import Calls, sampled_calls
from collector.analysis.model.roofline.traffic import ARITHMETIC
from collector.analysis.tables.registry import ASSEMBLERS
from collector.report.figures import Chart, Figure
from collector.report.subject import Subject
from collector.text.printable import printable, shortened
from collector.text.units import counted, duration, flop_rate, rate

PLOT, BY_OPERATOR = "roofline-plot", "roofline-operators"
MAX_POINTS, MAX_ROWS = 200, 200
LEAST_ROOF_SHARE = 0.005  # of the time, for a dtype to get a roof
_MAX_TEXT_CHARS = 300
_FIGURES = ["Count", "Time(us)", "Share(%)", "Bound", "Of Bound(%)", "TFLOP/s", "GB/s"]

Row = dict[str, Any]


def roofline(subject: Subject) -> Iterator[Figure]:
    for calls in subject.model.once(sampled_calls)[:1]:
        scope, operators = _scope(subject, calls), _table(subject, "roofline")
        yield from _plot(calls, operators.to_pylist(), scope)
        scope += " Of Bound is the least possible time, as a share of the time taken." * bool(
            calls.limits
        )
        columns = ["Operator", "Shapes", "Line", "Dtype", *_FIGURES, "Grid", "Block", "Registers"]
        lines, modules = (_table(subject, f"roofline_{each}") for each in ("lines", "modules"))
        for key, title, table in (
            (BY_OPERATOR, "Bounds by operator", operators.select(columns)),
            ("roofline-lines", "Bounds by line", lines.select(["Line", *_FIGURES, "Source"])),
            ("roofline-modules", "Bounds by module", modules.select(["Module", "Type", *_FIGURES])),
        ):
            cut = f" Only the first {MAX_ROWS} rows are shown." * (
                len(table) > MAX_ROWS <= subject.max_rows
            )
            yield from subject.table(key, title, scope + cut, table[:MAX_ROWS])


def _table(subject: Subject, name: str) -> pa.Table:
    """A line has only its file's name, as its whole path would push the figures out of sight."""
    table = ASSEMBLERS[name](subject.dataset)
    if "Line" not in table.column_names:
        return table
    lines = pa.array([each and short(each) for each in table["Line"].to_pylist()], pa.string())
    return table.set_column(table.column_names.index("Line"), "Line", lines)


def _scope(subject: Subject, calls: Calls) -> str:
    steps = calls.steps
    text = "Totals"
    if steps.loop.has_steps:
        text = f"{'The mean of' if steps.size > 1 else 'Of'} {subject.which_steps(steps.numbers)}"
    text += f"{subject.which_ranks('of', [steps.loop.rank])}."
    return text + " An operator's time is that of its kernels." * calls.is_on_a_device


def _plot(calls: Calls, operators: list[Row], scope: str) -> Iterator[Chart]:
    drawn = [row for row in operators if row["FLOPs/Byte"] and row["TFLOP/s"]][:MAX_POINTS]
    if not drawn:
        return
    share = sum(row["Share(%)"] for row in drawn)
    scope += f" A circle's area is its time. These {counted(len(drawn), 'operator')} have"
    scope += f" {share:.0f}% of all time. Copies, and others without FLOPs or bytes, are only"
    scope += " in the table."
    if calls.limits:
        scope += f" The roofs are those of {calls.limits.name}."
    else:
        scope += " There are no roofs, as this hardware's peaks are not known."
    data = {"type": "roofline", "points": list(map(_point, drawn))}
    data |= {"roofs": _roofs(calls), "slopes": _slopes(calls)}
    yield Chart(key=PLOT, title="Roofline plot", scope=scope, data=data)


def _point(row: Row) -> Row:
    bound = row["Bound"] and f"{row['Bound']}, and it reaches {row['Of Bound(%)']:.0f}% of that"
    about = {
        "operator": row["Operator"],
        "shapes": " ".join(filter(None, [row["Shapes"], row["Dtype"]])),
        "line": row["Line"],
        "time": f"{duration(1000 * row['Time(us)'])}, {row['Share(%)']:.1f}%",
        "rate": f"{flop_rate(row['TFLOP/s'])}, {rate(row['GB/s'])} GB/s",
        "bound by": bound,
    }
    texts = [[key, printable(shortened(n, _MAX_TEXT_CHARS))] for key, n in about.items() if n]
    place = {"x": row["FLOPs/Byte"], "y": 1e12 * row["TFLOP/s"], "time": row["Time(us)"]}
    return place | {"bound": row["Bound"], "about": texts}


def _roofs(calls: Calls) -> list[Row]:
    """One for each peak of the dtypes that products are computed in."""
    if (limits := calls.limits) is None:
        return []
    is_arithmetic, by_peak = calls.is_in(*ARITHMETIC), dict[float, list[str]]()
    used = np.unique(calls.dtypes[is_arithmetic]).tolist()
    shares = {each: calls.share_of(is_arithmetic & (calls.dtypes == each)) for each in used if each}
    for dtype in [n for n, share in shares.items() if share >= LEAST_ROOF_SHARE] or ["float32"]:
        by_peak.setdefault(limits.tflops_for(dtype), []).append(printable(dtype))
    return [
        {"text": f"{', '.join(dtypes)}: {flop_rate(tflops)}", "flops": 1e12 * tflops}
        for tflops, dtypes in sorted(by_peak.items(), reverse=True)
    ]


def _slopes(calls: Calls) -> list[Row]:
    """The memory's bandwidth, after that of a CPU's caches."""
    if (limits := calls.limits) is None:
        return []
    memory, most = limits.gbps[max(limits.gbps)], max(limits.gbps.values())
    named = {"caches": most, "memory": memory} if most > memory else {"memory": memory}
    return [{"text": f"{name}: {rate(n)} GB/s", "bytes": 1e9 * n} for name, n in named.items()]
