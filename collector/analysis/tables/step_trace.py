"""Each step's marks, and the times between them."""

import collections
from typing import Any

import pyarrow as pa

from collector.analysis.data.cells import (
    INSTANT,
    INTEGER,
    REAL,
    TEXT,
    device_name,
    from_rows,
    instant,
)
from collector.analysis.tables.registry import Inputs, Needs, assembler
from collector.vocabulary.kinds import NONE

_COLUMNS = {
    "Device_id": TEXT,
    "Iteration ID": INTEGER,
    **dict.fromkeys(["FP Start(us)", "BP End(us)", "Iteration End(us)"], INSTANT),
    **dict.fromkeys(["Iteration Time(us)", "FP to BP Time(us)", "Iteration Refresh(us)"], REAL),
    "Data Aug Bound(us)": REAL,
    "Model ID": INTEGER,
}
_ALL_REDUCE = "(?i)all_?reduce"
Key = tuple[int, int, int, int]  # rank, client, device and step


@assembler(
    Needs(columns=("device", "step", "start_ns", "duration_ns"), tables=("marks",)),
    fed_by="steps: an optimizer, collector.step(), or client.mark(...)",
)
def step_trace(data: Inputs) -> pa.Table:
    marks: dict[Key, dict[str, list[int]]] = collections.defaultdict(
        lambda: collections.defaultdict(list)
    )
    models: dict[Key, int | None] = {}
    for mark in data.table("marks").sort_by("time_ns").to_pylist():
        if mark["step"] is not None:
            device = NONE if mark["device"] is None else mark["device"]
            key = (mark["rank"], mark["process"], device, mark["step"])
            marks[key][mark["name"]].append(mark["time_ns"])
            models[key] = models.get(key) if mark["model"] is None else mark["model"]
    devices = collections.defaultdict(set)
    for _, client, device, _ in marks:
        devices[client].add(device)
    for (rank, client, _, step), begun, length in _spans(data, data.labels.is_kind("step")):
        for device in devices[client] or [NONE]:
            if device == NONE or (rank, client, device, step) in marks:
                marks[rank, client, device, step].setdefault("step_start", [begun])
                marks[rank, client, device, step].setdefault("step_end", [begun + length])
    reduces = collections.defaultdict(list)
    is_reduce = data.labels.matching(_ALL_REDUCE) | data.labels.matching(_ALL_REDUCE, "op_type")
    is_reduce &= data.labels.is_kind("communication")
    for key, begun, length in sorted(_spans(data, is_reduce), key=lambda each: each[1]):
        reduces[key].append((begun, length))

    rows, pairs = [], 0
    for key in sorted(marks):
        own, (rank, client, device, step) = marks[key], key
        if not own["step_end"]:
            continue  # it never ended
        start, forward = (min(own[name], default=None) for name in ("step_start", "forward_start"))
        backward, end = (max(own[name], default=None) for name in ("backward_end", "step_end"))
        before = (
            marks.get((rank, client, device, step - 1), {}).get("step_end") or own["previous_end"]
        )
        between = [
            (start, end),
            (forward, backward),
            (backward, end),
            (max(before, default=None), forward),
        ]
        marked = [(a, b - a) for a, b in zip(own["reduce_start"], own["reduce_end"], strict=False)]
        cells = [cell for a, b in marked or reduces[key] for cell in (instant(a), b / 1000)]
        row: list[Any] = [device_name(device), step, *map(instant, (forward, backward, end))]
        row += [None if a is None or b is None else (b - a) / 1000 for a, b in between]
        rows.append(([*row, models.get(key)], cells, rank))
        pairs = max(pairs, len(cells) // 2)
    columns = dict(_COLUMNS)
    for number in range(1, pairs + 1):  # numbered, since names must differ
        ending = f" {number}" if number > 1 else ""
        columns |= {f"Reduce Start{ending}(us)": INSTANT, f"Reduce Duration{ending}(us)": REAL}
    padded = ([*row, *cells, *[None] * (2 * pairs - len(cells)), rank] for row, cells, rank in rows)
    return from_rows(columns | {"Rank": INTEGER}, padded)


def _spans(data: Inputs, labels: Any) -> list[tuple[Key, int, int]]:
    spans = data.all_spans(labels)
    keys = zip(
        *(spans[name].tolist() for name in ("rank", "client", "device", "step")), strict=True
    )
    return list(zip(keys, spans["start_ns"].tolist(), spans["duration_ns"].tolist(), strict=True))
