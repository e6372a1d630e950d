"""Gathers a Chrome trace's events into columns, a block at a time."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from collector.formats import kineto, xla
from collector.formats.launch_config import LaunchConfigs
from collector.importers.chrome import likeness
from collector.importers.text import times
from collector.importers.text.event import Event
from collector.importers.text.repeats import FoldedEvents, Occurrences
from collector.importers.trace import Columns, Numbering
from collector.vocabulary.kinds import NONE

T = TypeVar("T")

UNKNOWN_PHASE = "an event of unknown phase was skipped"
MAX_KEPT_ARGUMENTS = 200_000  # as attributes, each of up to 2 KiB
COMPLETE, BEGIN, END = range(3)
_PHASES = {"X": COMPLETE, "B": BEGIN, "E": END, "b": BEGIN, "e": END, "S": BEGIN, "F": END}
_TO_BACKWARD = ("fwdbwd", "forward_backward")
_TIMELESS = frozenset("iInstfpTPNODVvRc()=")  # instants, flows, samples and objects


class Extras(msgspec.Struct, gc=False):
    """The `args` that are read where the category is not one of PyTorch's."""

    task_type: Any = msgspec.field(default=None, name="Task Type")
    model: Any = msgspec.field(default=None, name="Model Id")
    stream: Any = msgspec.field(default=None, name="Physic Stream Id")
    task: Any = msgspec.field(default=None, name="Task Id")
    plane_stream: Any = msgspec.field(default=None, name="stream id")
    connection_id: Any = None
    level: Any = None
    op_name: Any = None
    hlo_op: Any = None
    hlo_category: Any = None
    step_num: Any = None
    tf_op: Any = None
    kernel_details: Any = None
    correlation_id: Any = None


_FACTS = ("task_type", "model", "plane_stream", "level", "op_name", *xla.STATS)


class Key(NamedTuple):
    """All that decides an event's label."""

    category: str | None
    name: str | int | None
    dims: bytes
    types: bytes
    pid: str | int | None = None
    facts: tuple[tuple[str, str], ...] = ()
    values: bytes = b""
    collective: str = ""
    has_stream: bool = False
    launch: str = ""  # the `details` of a kernel


class Gatherer:
    """The events of a trace so far, as columns of numbers and tables of their texts."""

    def __init__(self) -> None:
        self.keys = Numbering()
        self.tracks = Numbering()  # (pid, tid), and for an async event its category and id
        self.names: dict[tuple[Any, ...], str] = {}  # by (what, pid) and (what, pid, tid)
        self.arguments: dict[int, bytes] = {}  # by row
        self.special: list[Event] = []  # few: msprof's step marks
        self.defects: collections.Counter[str] = collections.Counter()
        self.count = 0  # of spans
        self._blocks: dict[str, list[Columns]] = collections.defaultdict(list)
        self._configs = LaunchConfigs()
        self.series = Numbering()
        self.flow_ids = Numbering()
        self.file_number = 0  # the ids of arrows start again in each file
        self.shift_ns = 0  # from the times in this file to those in the first

    def add(self, events: Sequence[Event]) -> None:
        by_phase = collections.defaultdict(list)
        for event in events:
            by_phase[event.ph].append(event)
        if any(phase and phase != phase.strip() for phase in by_phase):
            for event in events:
                event.ph = event.ph and event.ph.strip()
            return self.add(events)
        known = _PHASES.keys() | _TIMELESS | {"M", "C"}
        for phase in by_phase.keys() - known:  # some writers end the list with {}
            self.defects[UNKNOWN_PHASE] += sum(event != Event() for event in by_phase[phase])
        is_plain = by_phase.keys() & _PHASES.keys() == {"X"}
        spans = by_phase["X"] if is_plain else [e for e in events if e.ph in _PHASES]
        memory = [e for e in by_phase["i"] if e.name == kineto.MEMORY_EVENT]
        folded = events if isinstance(events, FoldedEvents) else None
        self._add_spans(spans, is_plain, folded.occurrences(spans) if folded else None)
        self._add_names(by_phase["M"])
        self._add_samples(by_phase["C"])
        self._add_memory(memory, folded.occurrences(memory) if folded else None)
        flows = by_phase["s"] + by_phase["f"]
        self._add_flows("flows", [e for e in flows if e.cat == "async_npu"])
        self._add_flows("backward flows", [e for e in flows if e.cat in _TO_BACKWARD])
        self.special += [_detached(e) for e in by_phase["t"] if e.cat == "Data_aug Bound"]

    def columns(self, what: str) -> Columns | None:
        """`spans`, `samples`, `memory`, `flows` or `backward flows`, once."""
        blocks = self._blocks.pop(what, None)
        if not blocks:
            return None
        return {name: np.concatenate([b.pop(name) for b in blocks]) for name in list(blocks[0])}

    def _times(self, events: list[Event]) -> NDArray[np.int64]:
        return self._shifted(times.from_json([event.ts for event in events]))

    def _shifted(self, found: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.where(found == times.NO_TIME, found, found + self.shift_ns)

    def _add_spans(
        self, events: list[Event], are_complete: bool, all_of_them: Occurrences | None
    ) -> None:
        if not (count := len(events)):
            return
        arguments = decode_arguments(events, kineto.Arguments)
        keys: list[tuple[Any, ...]] = [
            (event.cat, event.name, bytes(dims), bytes(each.types))
            if (dims := each.dims or each.old_dims)
            else (event.cat, event.name, b"", b"")
            for event, each in zip(events, arguments, strict=True)
        ]
        block: Columns = {
            "phase": np.full(count, COMPLETE, np.int8),
            "start_ns": self._times(events),
            "duration_ns": times.from_json([event.dur for event in events]),
            "task": numbers([each.correlation for each in arguments]),
            "external": numbers([each.external or each.old_external for each in arguments]),
        }
        block |= {name: np.full(count, NONE) for name in ("device", "stream", "blocks")}
        rows = [
            row for row, a in enumerate(arguments) if a.device is not None or a.stream is not None
        ]
        tasks = [arguments[row] for row in rows]
        block["device"][rows] = numbers([each.device for each in tasks], 2**31)
        block["stream"][rows] = numbers([each.stream for each in tasks])
        block["blocks"][rows] = numbers([each.grid and kineto.blocks(each.grid) for each in tasks])
        tracks: list[tuple[Any, ...]] = [(event.pid, event.tid) for event in events]
        for row, event in enumerate(() if are_complete else events):
            block["phase"][row] = _PHASES[str(event.ph)]
            if event.ph not in ("X", "B", "E"):
                tracks[row] = (event.pid, None, event.cat, bytes(event.id), bytes(event.id2))
        for row, each in zip(rows, tasks, strict=True):
            if each.grid:
                launch = self._configs.details(keys[row][1], each.grid, each.block, each.registers)
                keys[row] = Key(*keys[row])._replace(launch=launch)
            if isinstance(each.collective, str):
                keys[row] = Key(*keys[row])._replace(collective=each.collective)
        if others := {c for c in {event.cat for event in events} if not kineto.is_own_category(c)}:
            rows = [row for row, event in enumerate(events) if event.cat in others]
            places = np.flatnonzero(~all_of_them.is_a_repeat) if all_of_them else np.arange(count)
            self._add_extras(events, rows, keys, block, self.count + places)
        if names := {n for n in {key[1] for key in keys} if kineto.has_details(str(n))}:
            for row in (row for row, key in enumerate(keys) if key[1] in names):
                keys[row] = Key(*keys[row])._replace(
                    values=kineto.raw_details(keys[row][1], arguments[row])
                )
        block["label"] = self.keys.of(keys, count).astype(np.int32)
        block["track"] = self.tracks.of(tracks, count).astype(np.int32)
        if all_of_them:
            own = likeness.span_columns(all_of_them)
            own["start_ns"] = self._shifted(all_of_them.numbers["ts"])
            own["duration_ns"] = all_of_them.numbers["dur"]
            block = likeness.with_repeats(block, all_of_them, own)
        self._blocks["spans"].append(block)
        self.count += len(block["label"])

    def _add_extras(
        self,
        events: list[Event],
        rows: list[int],
        keys: list[tuple[Any, ...]],
        block: Columns,
        places: NDArray[np.int64],
    ) -> None:
        """`places` has each event's row among all of the trace's spans."""
        extras = decode_arguments([events[row] for row in rows], Extras)
        for row, each in zip(rows, extras, strict=True):
            event = events[row]
            facts = tuple((n, str(v)) for n in _FACTS if (v := getattr(each, n)) is not None)
            if each.correlation_id is not None:
                facts += ((xla.LAUNCH, ""),)
                block["task"][row] = xla.number_in(str(each.correlation_id))
            has_stream = bool(block["stream"][row] != NONE)
            keys[row] = Key(*keys[row])._replace(pid=event.pid, facts=facts, has_stream=has_stream)
            if event.cat in ("Iteration Time", "Reduce"):
                self.special.append(_detached(event))
            elif 4 < len(event.args) <= 2048 and len(self.arguments) < MAX_KEPT_ARGUMENTS:
                self.arguments[int(places[row])] = bytes(event.args)
        for name, field in (("stream", "stream"), ("task", "task"), ("external", "connection_id")):
            found = numbers([getattr(each, field) for each in extras])
            block[name][rows] = np.where(found == NONE, block[name][rows], found)

    def _add_names(self, events: list[Event]) -> None:
        for event, given in zip(events, decode_arguments(events, dict), strict=True):
            if (text := given.get("name", given.get("labels"))) is not None:
                thread = (event.tid,) if event.name == "thread_name" else ()
                self.names[event.name, event.pid, *thread] = str(text)

    def _add_samples(self, events: list[Event]) -> None:
        found = [
            (event, key, value)
            for event, given in zip(events, decode_arguments(events, dict), strict=True)
            for key, value in given.items()
            if type(value) in (int, float) and abs(value) < 1e300
        ]
        if found:
            series = ((event.pid, event.name, key) for event, key, _ in found)
            self._blocks["samples"].append(
                {
                    "series": self.series.of(series, len(found)),
                    "time_ns": self._times([event for event, _, _ in found]),
                    "value": np.array([value for _, _, value in found], np.float64),
                }
            )

    def _add_memory(self, events: list[Event], all_of_them: Occurrences | None) -> None:
        if not events:
            return
        found = decode_arguments(events, kineto.Memory)
        changes = [each.change if type(each.change) is int else 0 for each in found]
        block: Columns = {
            "time_ns": self._times(events),
            "device": numbers([m.device if m.device_type else None for m in found], 2**31),
            "tensors": numbers([each.allocated for each in found]),
            "process": numbers([each.reserved or None for each in found]),
            "address": numbers([each.address for each in found], likeness.MAX_ADDRESS),
            "size_bytes": numbers(map(abs, changes), likeness.MAX_ADDRESS),
            "is_free": np.array([each < 0 for each in changes]),
            "thread": numbers([event.tid for event in events]),
        }
        if all_of_them:
            own = likeness.memory_columns(all_of_them)
            own["time_ns"] = self._shifted(all_of_them.numbers["ts"])
            block = likeness.with_repeats(block, all_of_them, own)
        self._blocks["memory"].append(block)

    def _add_flows(self, what: str, events: list[Event]) -> None:
        if count := len(events):
            ids = ((self.file_number, bytes(event.id)) for event in events)
            self._blocks[what].append(
                {
                    "flow": self.flow_ids.of(ids, count),
                    "is_start": np.array([event.ph == "s" for event in events]),
                    "track": self.tracks.of(((event.pid, event.tid) for event in events), count),
                    "time_ns": self._times(events),
                }
            )


def _detached(event: Event) -> Event:
    """A copy that does not keep its whole block of text alive."""
    raws = {name: getattr(event, name).copy() for name in ("ts", "dur", "id", "id2", "args")}
    return msgspec.structs.replace(event, **raws)


def decode_arguments(events: Sequence[Event], cls: type[T]) -> list[T]:
    """Each event's `args`; for those that are missing or do not fit, an empty one."""
    empty = cls()
    try:
        text = b"[%b]" % b",".join([event.args for event in events])
        decoded = msgspec.json.decode(text, type=list[cls | None])  # type: ignore[valid-type]
    except (msgspec.MsgspecError, RecursionError):
        if len(events) == 1:
            return [empty]
        half = len(events) // 2
        return decode_arguments(events[:half], cls) + decode_arguments(events[half:], cls)
    return [each or empty for each in decoded]


def numbers(values: Iterable[Any], limit: int = likeness.MAX_NUMBER) -> NDArray[np.int64]:
    """NONE for each that is not a whole number from 0 up to the limit."""
    whole = [v if v is None or type(v) is int else _saved_again(v) for v in values]
    return np.array([v if v is not None and 0 <= v < limit else NONE for v in whole], np.int64)


def _saved_again(value: object) -> int | None:
    """A whole number that another tool has written as `7.0` or as `"7"`."""
    if isinstance(value, str):
        return int(value) if value.isdecimal() and len(value) < 19 else None
    return int(value) if isinstance(value, float) and value.is_integer() else None
