"""Tables with one row for each task."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from collector.analysis.data.cells import INTEGER, TEXT, device_names, instants, texts_at
from collector.analysis.data.columns import Columns, nullable, numbers, pick
from collector.analysis.tables.registry import Inputs, Needs, assembler
from collector.vocabulary.kinds import DEVICE_KINDS


@assembler(
    Needs(
        columns=(
            "device",
            "stream",
            "task",
            "start_ns",
            "duration_ns",
            "self_ns",
            "blocks",
            "id",
            "step",
        ),
        tables=("counters",),
    ),
    fed_by='operators or device tasks: span(name, kind="op"), or add_spans',
)
def op_summary(data: Inputs) -> pa.Table:
    labels, on_device = data.labels, data.has_device_tasks
    tasks = data.all_spans(labels.is_kind(*(("kernel", "communication") if on_device else ("op",))))
    order = np.lexsort([tasks[name] for name in ("id", "start_ns", "device", "rank")])
    tasks = pick(tasks, order[(tasks["device"][order] >= 0) == on_device])
    start, label = tasks["start_ns"], tasks["label"]
    follows = (np.diff(tasks["device"]) == 0) & (np.diff(tasks["rank"]) == 0)
    wait = np.zeros(len(start), np.int64)
    wait[1:] = np.maximum(start[1:] - start[:-1] - tasks["duration_ns"][:-1], 0) * follows
    details = [_details(text) for text in labels["details"].to_pylist()]

    usual = pa.array(["COMMUNICATION"] * len(labels), TEXT, mask=~labels.is_kind("communication"))
    engines = pc.coalesce(labels["engine"], usual) if on_device else pa.repeat("CPU", len(labels))

    def detail(key: str, kind: type = str) -> pa.ChunkedArray:
        values = [each.get(key) if type(each.get(key)) is kind else None for each in details]
        if kind is str:
            return texts_at(pa.array(values, TEXT), label)
        return pa.array(values, INTEGER).take(label)

    columns = {
        "Device_id": device_names(tasks["device"]),
        "Model ID": detail("model", int),
        "Task ID": nullable(tasks["task"]),
        "Stream ID": nullable(tasks["stream"]),
        "Op Name": texts_at(labels["name"], label),
        "OP Type": texts_at(labels.first_of("op_type", "name"), label),
        "OP State": detail("state"),
        "Task Type": texts_at(engines, label),
        "Task Start Time(us)": instants(start),
        "Task Duration(us)": tasks["duration_ns"] / 1000,
        "Task Wait Time(us)": wait / 1000,
        "Block Num": nullable(tasks["blocks"]),
        "Mix Block Num": detail("mix_blocks", int),
        "HF32 Eligible": detail("hf32"),
        "Input Shapes": texts_at(labels["shapes"], label),
        "Input Data Types": texts_at(labels["dtypes"], label),
        "Input Formats": detail("input_formats"),
        "Output Shapes": detail("output_shapes"),
        "Output Data Types": detail("output_dtypes"),
        "Output Formats": detail("output_formats"),
        "Context ID": detail("context", int),
    }
    ours = {
        "Rank": tasks["rank"],
        "Step": nullable(tasks["step"]),
        "Self Time(us)": tasks["self_ns"] / 1000,
    }
    for name, values in _counters(data.table("counters"), tasks):
        columns[f"{name} (counter)" if name in columns or name in ours else name] = values
    return pa.table(columns | ours)


def _details(text: str | None) -> dict[str, Any]:
    try:
        return dict(json.loads(text or "{}"))
    except (ValueError, TypeError):
        return {}


def _counters(readings: pa.Table, tasks: Columns) -> Iterator[tuple[str, pa.Array]]:
    """A column for each counter, in the order they were first recorded."""
    if len(readings):
        own = pa.table(
            {"process": tasks["client"], "id": tasks["id"], "row": np.arange(len(tasks["id"]))}
        )
        found = readings.select(["process", "id", "name", "value"]).join(
            own, ["process", "id"], join_type="inner"
        )
        for name in pc.unique(readings["name"]).drop_null().to_pylist():
            some = found.filter(pc.equal(found["name"], name))
            values = np.full(len(own), np.nan)
            values[numbers(some["row"])] = numbers(some["value"], np.nan)
            yield name, pa.array(values, mask=np.isnan(values))


@assembler(
    Needs(columns=("device", "stream", "task", "start_ns", "duration_ns")),
    fed_by="device tasks: a trace with GPU activity, or add_spans",
)
def task_time(data: Inputs) -> pa.Table:
    labels = data.labels
    tasks = data.all_spans(labels.is_kind(*DEVICE_KINDS, "communication"))
    order = np.lexsort([tasks[name] for name in ("task", "stream", "device", "rank", "start_ns")])
    tasks = pick(tasks, order[tasks["device"][order] >= 0])
    types = pc.coalesce(labels["engine"], pc.utf8_upper(labels["kind"]))
    return pa.table(
        {
            "Device_id": device_names(tasks["device"]),
            "kernel_name": texts_at(labels["name"], tasks["label"]),
            "kernel_type": texts_at(types, tasks["label"]),
            "stream_id": nullable(tasks["stream"]),
            "task_id": nullable(tasks["task"]),
            "task_time(us)": tasks["duration_ns"] / 1000,
            "task_start(us)": instants(tasks["start_ns"]),
            "task_stop(us)": instants(tasks["start_ns"] + tasks["duration_ns"]),
            "Rank": tasks["rank"],
        }
    )
