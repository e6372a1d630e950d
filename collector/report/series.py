"""The data of the line and bar charts, thinned to a size that does not grow with the run."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from collector.analysis.data.columns import Columns, grouped, numbers, pick
from collector.analysis.memory.series import memory_lines
from collector.analysis.timing.step_time import StepTime, on_device_us
from collector.vocabulary.kinds import NONE

MAX_POINTS = 1000
MAX_BARS = 100
MAX_LINES = 8

Chart = dict[str, Any]


def step_chart(steps: Columns) -> Chart | None:
    if len(np.unique(steps["step"])) < 2:
        return None
    ranks = dict(grouped(steps, "rank"))
    if len(ranks) <= MAX_LINES:
        lines = [_line(f"rank {r}", own["step"], own["duration_ns"]) for (r,), own in ranks.items()]
    else:
        ordered = pick(steps, np.lexsort((steps["duration_ns"], steps["step"])))
        found, first, count = np.unique(ordered["step"], return_index=True, return_counts=True)
        rows = {"slowest rank": first + count - 1, "median rank": first + count // 2}
        lines = [_line(name, found, ordered["duration_ns"][at]) for name, at in rows.items()]
    return {"type": "lines", "title": "Step time", "x": "step", "unit": "time", "series": lines}


def breakdown_charts(times: list[StepTime], breakdown: pa.Table | None) -> Iterator[Chart]:
    if breakdown is not None and len(breakdown):
        spent = {name: 1000 * us for name, us in on_device_us(breakdown).items()}
        yield _stacked("On the device", numbers(breakdown["Step"]), spent)
    if times:
        spent = {n: np.concatenate([t.spent_ns[n] for t in times]) for n in times[0].spent_ns}
        yield _stacked("On the host", np.concatenate([each.steps for each in times]), spent)


def memory_chart(memory: pa.Table, first_ns: int) -> Chart | None:
    series = [each for each in memory_lines(memory) if len(each[1]["time_ns"]) > 1]
    lines = [
        _line(name, np.round((own["time_ns"] - first_ns) / 1e9, 6), own["size_bytes"])
        for name, own in series[:MAX_LINES]
    ]
    title = "Memory" + (
        f": the largest {MAX_LINES} of {len(series):,}" if len(series) > MAX_LINES else ""
    )
    chart = {"type": "lines", "title": title, "x": "seconds", "unit": "bytes", "series": lines}
    return chart if lines else None


def _line(name: str, x: NDArray[Any], y: NDArray[Any]) -> dict[str, Any]:
    """Of each stretch it keeps the lowest and the highest point, so that no spike is lost."""
    if len(x) > MAX_POINTS:
        pieces = np.array_split(np.arange(len(x)), MAX_POINTS // 2)
        rows = np.unique([(at[y[at].argmin()], at[y[at].argmax()]) for at in pieces])
        x, y = x[rows], y[rows]
    return {"name": name, "x": x.tolist(), "y": y.tolist()}


def _stacked(title: str, step: NDArray[Any], spent: dict[str, NDArray[Any]]) -> Chart:
    found, which = np.unique(step, return_inverse=True)
    each_bar = -(-len(found) // MAX_BARS)
    bar = which // each_bar
    means = {name: np.bincount(bar, ns) / np.bincount(bar) for name, ns in spent.items()}
    x = ["the whole run" if first == NONE else str(first) for first in found[::each_bar].tolist()]
    series = [
        {"name": name, "x": x, "y": np.rint(ns).tolist()}
        for name, ns in sorted(means.items(), key=lambda each: -each[1].sum())
        if ns.any()
    ]
    axis = "step" if each_bar == 1 else f"step (a bar is the mean of {each_bar:,})"
    axis = "" if found[0] == NONE else axis
    return {"type": "stack", "title": title, "x": axis, "unit": "time", "series": series}
