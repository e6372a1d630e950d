"""Chrome-format trace files of one process, whoever wrote them, as a `Trace`."""

import collections
import itertools
import json
import re
from collections.abc import Iterator, Sequence

import numpy as np

from collector.formats import kineto
from collector.importers.chrome import ascend_timeline, begin_end, exported, linking, series
from collector.importers.chrome.event_columns import END, Gatherer, Key
from collector.importers.registry import Importer, Sample, Source, importer
from collector.importers.text import times
from collector.importers.text.json_events import EventReader
from collector.importers.text.json_repair import BACKSLASHES
from collector.importers.text.text_file import Progress, TextFile
from collector.importers.trace import Columns, Trace
from collector.vocabulary.kinds import NONE
from collector.vocabulary.labels import Meaning
from collector.vocabulary.names import DEVICE_NAME, SETTINGS

TIMELINE = "timeline"
NO_TIME = "an event with no usable time was skipped"
# C:\temp\new is valid JSON, with a tab and a line break in it.
_WINDOWS_PATH = re.compile(r"(?<![A-Za-z])[A-Za-z]:[\t\n\r\x08\f]\w")
_AS_TYPED = str.maketrans({"\t": r"\t", "\n": r"\n", "\r": r"\r", "\b": r"\b", "\f": r"\f"})
_TRACE_KEY = re.compile(r'"(traceEvents|schemaVersion|ph)"\s*:', re.IGNORECASE)


@importer
class Chrome(Importer):
    """A JSON file of trace events is one process, unless it is an export of ours."""

    contents = (TIMELINE,)
    order = 90  # a format that is built on this one is asked before it

    def recognise(self, sample: Sample) -> str | None:
        return TIMELINE if sample.is_json and _TRACE_KEY.search(sample.text) else None

    def read(self, source: Source, progress: Progress) -> Iterator[Trace]:
        return read_chrome([TextFile(path, progress) for path in source.paths])


def read_chrome(files: Sequence[TextFile]) -> Iterator[Trace]:
    """One trace, or for a file that we exported, one for each of its processes."""
    gathered, trace, base_ns = Gatherer(), Trace(path=files[0].path), 0
    for file in files:
        reader = EventReader(file)
        blocks = filter(None, reader)
        first = next(blocks, [])
        if exported.is_exported(first):
            yield from exported.read_exported(file.path, itertools.chain([first], blocks), reader)
            return
        for events in itertools.chain([first], blocks):
            gathered.add(events)
        trace.notes += reader.notes()
        trace.rank = reader.facts.get("rank", trace.rank)
        if reader.device:
            trace.add(
                "facts", [{"name": SETTINGS, "value": json.dumps({DEVICE_NAME: reader.device})}]
            )
        base_ns = reader.facts.get("base_ns", 0) % 2**62
    ascend = ascend_timeline.Timeline(gathered, trace.path)
    if (spans := gathered.columns("spans")) is not None:
        _fill(trace, spans, gathered, ascend)
        trace.spans["start_ns"] += base_ns
    series.add_series(trace, gathered, ascend, base_ns)
    trace.note(gathered.defects)
    yield trace


def _fill(
    trace: Trace, spans: Columns, gathered: Gatherer, ascend: ascend_timeline.Timeline
) -> None:
    keys = [Key(*key) for key in gathered.keys]
    meanings = [_meaning(key, ascend, gathered.defects) for key in keys]
    trace.labels = [each or Meaning("", "range") for each in meanings]
    begin_end.pair(spans, gathered.defects)
    is_work = np.array([each is not None for each in meanings], bool)[spans["label"]]
    is_work &= (spans.pop("phase") != END) & ~ascend.is_part_of_collective(trace.labels, spans)
    is_timed = (spans["start_ns"] != times.NO_TIME) & (spans["duration_ns"] >= 0)
    gathered.defects[NO_TIME] += int(np.count_nonzero(is_work & ~is_timed))
    rows = np.flatnonzero(is_work & is_timed)
    if not len(rows):
        return
    rows = rows[np.lexsort((-spans["duration_ns"][rows], spans["start_ns"][rows]))]
    trace.spans = {name: spans.pop(name)[rows] for name in list(spans)}
    if gathered.arguments and not ascend:
        kept = np.flatnonzero(np.isin(rows, list(gathered.arguments)))
        for row, source in zip(kept.tolist(), rows[kept].tolist(), strict=True):
            if (text := gathered.arguments[source]).startswith(b"{"):
                trace.attributes[row] = text.decode()
    numbers = np.array([_step_number(key) for key in keys])
    linking.link(trace, gathered, ascend, numbers[trace.spans["label"]])


def _meaning(
    key: Key, ascend: ascend_timeline.Timeline, defects: collections.Counter[str]
) -> Meaning | None:
    name, facts = "" if key.name is None else str(key.name), dict(key.facts)
    if _WINDOWS_PATH.search(name):
        name = name.translate(_AS_TYPED)
        defects[BACKSLASHES] += 1
    if ascend.owns(key.pid):
        return ascend.meaning(key.pid, key.category, name, facts)
    if _step_number(key) != NONE and "step_num" in facts:  # JAX
        return Meaning("step", "step")
    if "hlo_op" in facts or (key.category == "Node" and "op_name" in facts):  # XLA, ONNX Runtime
        return Meaning(name, "op", op_type=facts.get("op_name", ""))
    meaning = kineto.meaning(key.category or "", name)
    if meaning is not None and key.dims:
        meaning = meaning._replace(shapes=kineto.shapes(key.dims), dtypes=kineto.dtypes(key.types))
        return meaning._replace(details=kineto.details(key.values)) if key.values else meaning
    return meaning


def _step_number(key: Key) -> int:
    found = kineto.STEP.fullmatch(str(key.name))
    text = found[1] if found else dict(key.facts).get("step_num", "")
    return int(text) if text.isdecimal() and len(text) < 19 else NONE
