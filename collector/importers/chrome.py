"""A Chrome-format trace file, such as Kineto writes, as a `Trace`."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from collector.importers import kineto, nesting, times
from collector.importers.files import TextFile
from collector.importers.json_events import Event, EventReader
from collector.importers.trace import Columns, Meaning, Numbering, Trace, nearest
from collector.protocol.kinds import NONE

NO_TIME = "an event with no usable time was skipped"

_decode_arguments = msgspec.json.Decoder(list[kineto.Arguments | None]).decode
_NO_ARGUMENTS = kineto.Arguments()


def read_chrome(file: TextFile) -> Trace:
    reader = EventReader(file)
    builder = _Builder()
    for events in reader:
        builder.add([event for event in events if event.ph == "X"])
    spans = builder.columns()
    is_timed = (spans["start_ns"] != times.NO_TIME) & (spans["duration_ns"] >= 0)
    meanings = builder.meanings()
    is_work = np.array([each is not None for each in meanings], bool)[spans["label"]]
    reader.faults[NO_TIME] += int(np.count_nonzero(is_work & ~is_timed))
    rows = np.flatnonzero(is_work & is_timed)
    rows = rows[np.lexsort((-spans["duration_ns"][rows], spans["start_ns"][rows]))]
    spans = {name: spans.pop(name)[rows] for name in list(spans)}
    spans["start_ns"] += reader.facts.get("base_ns", 0) % 2**62
    notes = [f"{fault} ({count:,})." for fault, count in reader.faults.items() if count]
    if reader.is_cut:
        notes.append("the file is cut off; the events before the cut were kept.")
    trace = Trace(
        path=file.path,
        labels=[each or Meaning("", "range") for each in meanings],
        spans=spans,
        rank=reader.facts.get("rank"),
        notes=notes,
    )
    _link(trace, builder)
    return trace


class _Builder:
    """Gathers events into columns, with one number for each distinct text."""

    def __init__(self) -> None:
        self.keys = Numbering()
        self.tracks = Numbering()
        self._blocks: list[Columns] = []

    def add(self, events: Sequence[Event]) -> None:
        count = len(events)
        arguments = _arguments(events)
        keys = [
            (event.cat, event.name, bytes(each.dims or each.old_dims), bytes(each.types))
            for event, each in zip(events, arguments, strict=True)
        ]
        self._blocks.append(
            {
                "label": self.keys.of(keys, count),
                "track": self.tracks.of([(event.pid, event.tid) for event in events], count),
                "start_ns": times.from_json([event.ts for event in events]),
                "duration_ns": times.from_json([event.dur for event in events]),
                "device": _numbers([each.device for each in arguments], 2**31),
                "stream": _numbers([each.stream for each in arguments]),
                "task": _numbers([each.correlation for each in arguments]),
                "external": _numbers([each.external for each in arguments]),
                "blocks": _numbers([each.grid and kineto.blocks(each.grid) for each in arguments]),
            }
        )

    def columns(self) -> Columns:
        blocks, self._blocks = self._blocks, []
        return {name: np.concatenate([b.pop(name) for b in blocks]) for name in list(blocks[0])}

    def meanings(self) -> list[Meaning | None]:
        found = []
        for category, name, dims, types in self.keys:
            meaning = kineto.meaning(category or "", "" if name is None else str(name))
            if meaning is not None and dims:
                meaning = meaning._replace(shapes=kineto.shapes(dims), dtypes=kineto.dtypes(types))
            found.append(meaning)
        return found


def _arguments(events: Sequence[Event]) -> list[kineto.Arguments]:
    raws = [event.args for event in events]
    try:
        decoded = _decode_arguments(b"[%b]" % b",".join(raws))
    except (msgspec.MsgspecError, RecursionError):
        if len(events) == 1:
            return [_NO_ARGUMENTS]
        half = len(events) // 2
        return _arguments(events[:half]) + _arguments(events[half:])
    return [each or _NO_ARGUMENTS for each in decoded]


def _numbers(values: Iterable[Any], limit: int = 2**62) -> NDArray[np.int64]:
    return np.array([v if type(v) is int and 0 <= v < limit else NONE for v in values], np.int64)


def _number_in(text: object) -> int:
    """The number in an id such as 7, "7" or "stream 7"."""
    found = re.search(r"([0-9]{1,18})\s*$", str(text))
    return int(found[1]) if found else NONE


def _link(trace: Trace, builder: _Builder) -> None:
    """Fills in parents, self times and steps, and ties each device task to its operator."""
    spans = trace.spans
    track, external = spans.pop("track"), spans.pop("external")
    start, end = spans["start_ns"], spans["start_ns"] + spans["duration_ns"]
    on_device = np.array([bool(label.engine) for label in trace.labels])[spans["label"]]
    process, thread = (np.array([_number_in(ids[i]) for ids in builder.tracks]) for i in (0, 1))

    parent = nesting.parents(np.where(on_device, NONE, track), start, end)
    spans["self_ns"] = nesting.self_times(spans["duration_ns"], parent)
    is_op = trace.is_kind("op")
    launcher = _match(spans["task"], trace.is_kind("api"))
    launcher = np.where(launcher == NONE, _match(external, is_op), launcher)
    parent = np.where(on_device, launcher, parent)

    steps = np.flatnonzero(trace.is_kind("step"))
    names = [key[1] for key in builder.keys]
    numbers = np.array([_number_in(names[label]) for label in spans["label"][steps]], np.int64)
    # A task belongs to the step that launched it, however late it runs.
    launched = np.where(on_device & (parent != NONE), start[parent], start)
    spans["step"] = nesting.step_at(launched, start[steps], end[steps], numbers)
    spans["step"][steps] = numbers

    _name_origins(trace, np.where(on_device, nearest(is_op, parent), NONE))
    spans["id"] = np.arange(1, len(start) + 1)
    spans["parent"] = np.where(parent == NONE, NONE, parent + 1)
    unnamed = 2**40 + np.arange(len(thread))  # a thread with a name and no number
    spans["thread"] = np.where(on_device, NONE, np.where(thread < 0, unnamed, thread)[track])
    for name, fallback in (("device", np.clip(process, 0, 2**31 - 1)), ("stream", thread)):
        given = np.where(spans[name] == NONE, fallback[track], spans[name])
        spans[name] = np.where(on_device, given, NONE)
    spans["task"] = np.where(on_device, spans["task"], NONE)


def _match(ids: NDArray[np.int64], among: NDArray[np.bool_]) -> NDArray[np.int64]:
    """For each row, the first row `among` the chosen that has the same id."""
    rows = np.flatnonzero(among & (ids > 0))
    if not len(rows):
        return np.full(len(ids), NONE)
    rows = rows[np.argsort(ids[rows], kind="stable")]
    found = rows[np.minimum(np.searchsorted(ids[rows], ids), len(rows) - 1)]
    return np.where(ids[found] == ids, found, NONE)


def _name_origins(trace: Trace, operator: NDArray[np.int64]) -> None:
    label = trace.spans["label"]
    rows = np.flatnonzero(operator != NONE)
    pairs, which = np.unique(label[rows] << 32 | label[operator[rows]], return_inverse=True)
    label[rows] = len(trace.labels) + which
    for pair in pairs.tolist():
        task, op = trace.labels[pair >> 32], trace.labels[pair & 0xFFFFFFFF]
        trace.labels.append(task.launched_by(op))
