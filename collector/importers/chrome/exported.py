"""Reads back a timeline that `collector export` wrote, which says all that a run does."""

import collections
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from collector.errors import InputError
from collector.importers.chrome.event_columns import decode_arguments, numbers
from collector.importers.text import times
from collector.importers.text.json_events import Event, EventReader
from collector.importers.trace import Numbering, Trace
from collector.vocabulary.kinds import KINDS, NONE, UNFINISHED
from collector.vocabulary.labels import Meaning
from collector.vocabulary.stored_tables import OPTIONAL_SPAN_COLUMNS, ROW_TABLES
from collector.vocabulary.warnings import with_kind

DAMAGED = "an event that is not as it was exported was skipped"


class _Arguments(msgspec.Struct, gc=False):
    """The `args` of an exported span."""

    process: int = NONE
    id: int | None = None
    parent: int | None = None
    step: int | None = None
    self_ns: int | None = None
    thread: int | None = None
    device: int | None = None
    stream: int | None = None
    task: int | None = None
    blocks: int | None = None
    site: int | None = None
    unfinished: bool = False
    op_type: str = ""
    engine: str = ""
    level: str = ""
    origin: str = ""
    shapes: str = ""
    dtypes: str = ""
    details: str = ""
    attributes: dict[str, Any] | None = None


class _Header(msgspec.Struct):
    """The `args` of an export's first event."""

    format: int = 0
    base_ns: int = 0
    ranks: list[int] = []
    warnings: list[str] = []
    warning_kinds: list[str] = []


class _Rows(msgspec.Struct):
    """The `args` of an event that holds a stored table's rows."""

    process: int = NONE
    table: str = ""
    columns: dict[str, list[Any]] = {}


def is_exported(events: Sequence[Event]) -> bool:
    return bool(events) and (events[0].ph, events[0].name) == ("M", "collector_run")


def read_exported(
    path: Path, blocks: Iterable[list[Event]], reader: EventReader
) -> Iterator[Trace]:
    traces: list[Trace] = []
    labels, header = Numbering(), _Header()
    pieces = collections.defaultdict(list)
    for events in blocks:
        if not traces:
            [header] = decode_arguments(events[:1], _Header)
            if header.format != 1 or not header.ranks:
                raise InputError(f"{path} is damaged, or from a newer release. Export it again.")
            traces = [Trace(path=path, rank=rank, is_complete=True) for rank in header.ranks]
        for rows in decode_arguments([e for e in events if e.name == "collector_rows"], _Rows):
            if rows.table in ROW_TABLES and rows.process in range(len(traces)):
                traces[rows.process].tables.append((rows.table, rows.columns))
        spans = [event for event in events if event.ph == "X"]
        found = decode_arguments(spans, _Arguments)
        columns = {
            name: numbers(getattr(each, name) for each in found) for name in OPTIONAL_SPAN_COLUMNS
        }
        columns["start_ns"] = times.from_json([event.ts for event in spans])
        columns["duration_ns"] = times.from_json([event.dur for event in spans])
        columns["flags"] = np.array([UNFINISHED * each.unfinished for each in found], np.uint8)
        meanings = (
            (str(event.name), event.cat, *(getattr(each, name) for name in Meaning._fields[2:]))
            for event, each in zip(spans, found, strict=True)
        )
        columns["label"] = labels.of(meanings, len(spans))
        process = numbers((each.process for each in found), len(traces))
        is_whole = (columns["start_ns"] != times.NO_TIME) & (columns["duration_ns"] >= 0)
        process[~(is_whole & np.array([event.cat in KINDS for event in spans], bool))] = NONE
        for number in np.unique(process).tolist():
            pieces[number].append({name: c[process == number] for name, c in columns.items()})
        for number, each in zip(process.tolist(), found, strict=True):
            if each.attributes is not None and each.id is not None and number != NONE:
                traces[number].attributes[each.id] = json.dumps(each.attributes)
    kinds = itertools.chain(header.warning_kinds, itertools.repeat(""))
    traces[0].notes += [*map(with_kind, header.warnings, kinds), *reader.notes()]
    traces[0].note({DAMAGED: sum(len(each["label"]) for each in pieces[NONE])})
    for number, trace in enumerate(traces):
        if own := pieces.pop(number, None):
            trace.labels = [Meaning(*key) for key in labels]
            trace.spans = {name: np.concatenate([each[name] for each in own]) for name in own[0]}
            trace.spans["start_ns"] += header.base_ns
        yield trace
