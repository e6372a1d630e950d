"""Chrome-format trace files of one process, whoever wrote them, as a `Trace`."""

import collections
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from collector.formats import kineto
from collector.importers.chrome import (
    ascend_timeline,
    begin_end,
    exported,
    linking,
    series,
    windows,
    xla_timeline,
)
from collector.importers.chrome.event_columns import END, Gatherer, Key
from collector.importers.chrome.likeness import LIKENESS
from collector.importers.events import NO_TIME
from collector.importers.infer import jax_calls
from collector.importers.infer.repeats import drop_repeated_collectives
from collector.importers.registry import Importer, Sample, Source, importer
from collector.importers.text import times
from collector.importers.text.json_events import EventReader
from collector.importers.text.json_repair import BACKSLASHES
from collector.importers.text.repeats import unfolded
from collector.importers.text.text_file import Progress, TextFile
from collector.importers.trace import Columns, Trace
from collector.ordering import order_by
from collector.vocabulary.kinds import NONE
from collector.vocabulary.labels import Meaning

TIMELINE = "timeline"
BLOCK_BYTES = 2 << 20  # the longer a block, the more of its events repeat another
# C:\temp\new is valid JSON, with a tab and a line break in it.
_WINDOWS_PATH = re.compile(r"(?<![A-Za-z])[A-Za-z]:[\t\n\r\x08\f]\w")
_AS_TYPED = str.maketrans({"\t": r"\t", "\n": r"\n", "\r": r"\r", "\b": r"\b", "\f": r"\f"})
_TRACE_KEY = re.compile(r'"(traceEvents|schemaVersion|ph)"\s*:', re.IGNORECASE)


@importer
class Chrome(Importer):
    """A JSON file of trace events is one process, a window of one, or an export of ours."""

    contents = (TIMELINE,)
    order = 90  # a format that is built on this one is asked before it

    def recognise(self, sample: Sample) -> str | None:
        return TIMELINE if sample.is_json and _TRACE_KEY.search(sample.text) else None

    def take(self, found: dict[Path, str]) -> Iterator[Source]:
        paths = [each.paths[0] for each in super().take(found)]
        return (Source({TIMELINE: own}) for own in windows.by_process(paths))

    def read(self, source: Source, progress: Progress) -> Iterator[Trace]:
        return read_chrome([TextFile(path, progress, BLOCK_BYTES) for path in source.paths])


def read_chrome(files: Sequence[TextFile]) -> Iterator[Trace]:
    """One trace, or for a file that we exported, one for each of its processes."""
    gathered, trace, base_ns = Gatherer(), Trace(path=files[0].path), 0
    spans_before = []  # each file
    for gathered.file_number, file in enumerate(files):
        spans_before.append(gathered.count)
        reader = EventReader(file, LIKENESS)
        blocks = filter(None, reader)
        first = next(blocks, [])
        if gathered.file_number:
            gathered.shift_ns = windows.base_of(file.path) - base_ns
        if exported.is_exported(first):
            reader.likeness = None
            first = unfolded(first)
            yield from exported.read_exported(file.path, itertools.chain([first], blocks), reader)
            return
        for events in itertools.chain([first], blocks):
            gathered.add(events)
        where = f"in {file.path.name}, of the same process, " if gathered.file_number else ""
        trace.notes += [where + note for note in reader.notes()]
        trace.rank = reader.facts.get("rank", trace.rank)
        if not gathered.file_number:
            trace.name_device(reader.device)
            base_ns = reader.facts.get("base_ns", 0) % 2**62
    ascend = ascend_timeline.Timeline(gathered, trace.path)
    if (spans := gathered.columns("spans")) is not None:
        begin_end.pair(spans, gathered.defects)
        if is_xla := xla_timeline.is_xla(gathered):
            rows = xla_timeline.fill(trace, spans, gathered)
        else:
            rows = _fill(trace, spans, gathered, ascend)
        if not ascend:
            _keep_arguments(trace, rows, gathered.arguments)
        trace.spans["start_ns"] += base_ns
        if len(files) > 1 and not ascend:
            windows.set_apart(trace, np.searchsorted(spans_before, rows, "right"))
        if is_xla:
            jax_calls.finish(trace)
        if ascend:
            drop_repeated_collectives(trace)
    series.add_series(trace, gathered, ascend, base_ns)
    trace.note(gathered.defects)
    yield trace


def _fill(
    trace: Trace, spans: Columns, gathered: Gatherer, ascend: ascend_timeline.Timeline
) -> NDArray[np.int64]:
    """Returns the row of `spans` that each of the trace's was."""
    keys = [Key(*key) for key in gathered.keys]
    is_kinetos = any(kineto.is_on_the_host(key.category) for key in keys) or any(
        key.category == "kernel" for key in keys
    )
    host_pids = _host_pids(spans, keys, gathered) if is_kinetos else None
    meanings = [_meaning(key, ascend, host_pids, gathered.defects) for key in keys]
    trace.labels = [each or Meaning("", "range") for each in meanings]
    is_work = np.array([each is not None for each in meanings], bool)[spans["label"]]
    is_work &= ~ascend.is_part_of_collective(trace.labels, spans)
    is_work &= spans.pop("phase") != END
    is_timed = (spans["start_ns"] != times.NO_TIME) & (spans["duration_ns"] >= 0)
    gathered.defects[NO_TIME] += int(np.count_nonzero(is_work & ~is_timed))
    rows = np.flatnonzero(is_work & is_timed)
    if not len(rows):
        return rows
    rows = rows[order_by(spans["start_ns"][rows], -spans["duration_ns"][rows])]
    trace.spans = {name: spans.pop(name)[rows] for name in list(spans)}
    numbers = np.array([_step_number(key) for key in keys])
    linking.link(trace, gathered, ascend, numbers[trace.spans["label"]])
    return rows


def _keep_arguments(trace: Trace, rows: NDArray[np.int64], arguments: dict[int, bytes]) -> None:
    kept = np.flatnonzero(np.isin(rows, list(arguments)))
    for row, source in zip(kept.tolist(), rows[kept].tolist(), strict=True):
        if (text := arguments[source]).startswith(b"{"):
            trace.attributes[row] = text.decode()


def _host_pids(spans: Columns, keys: list[Key], gathered: Gatherer) -> set[object]:
    is_hosts = np.array([kineto.is_on_the_host(key.category) for key in keys])[spans["label"]]
    tracks = list(gathered.tracks)
    return {tracks[each][0] for each in np.unique(spans["track"][is_hosts]).tolist()}


def _meaning(
    key: Key,
    ascend: ascend_timeline.Timeline,
    host_pids: set[object] | None,
    defects: collections.Counter[str],
) -> Meaning | None:
    """None for an event that is not work. `host_pids` is None unless the trace is PyTorch's."""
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
    category = key.category or ""
    if host_pids is None and kineto.is_profilers_own(category):  # words that any tool may use
        return Meaning(name, "range")
    if host_pids is not None and key.has_stream and key.pid not in host_pids:
        return kineto.unknown_task_meaning(category, name)
    meaning = kineto.meaning(category, name, key.collective)
    if meaning is not None and key.launch:
        return meaning._replace(details=key.launch)
    if meaning is not None and key.dims:
        meaning = meaning._replace(shapes=kineto.shapes(key.dims), dtypes=kineto.dtypes(key.types))
        if key.values:
            return meaning._replace(details=kineto.details(name, key.dims, key.values))
    return meaning


def _step_number(key: Key) -> int:
    found = kineto.STEP.fullmatch(str(key.name))
    text = found[1] if found else dict(key.facts).get("step_num", "")
    return int(text) if text.isdecimal() and len(text) < 19 else NONE
