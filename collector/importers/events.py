"""Makes a trace from a list of events, for a format that says only what ran, where and when.

A reader adds each event under a key of its own, and says at the end what each key means. So it need
not have met a file's names before its events.
"""

import collections
import struct
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from collector.formats import annotations
from collector.formats.launch_config import LaunchConfig
from collector.importers.infer import launches, nesting
from collector.importers.trace import Columns, Numbering, Trace
from collector.ordering import order_by
from collector.vocabulary.kinds import NONE, UNFINISHED
from collector.vocabulary.labels import Meaning
from collector.vocabulary.names import EVALUATION

NO_TIME = "an event with no usable time was skipped"
STILL_OPEN = -2  # as an event's end
MAX_TIME_NS = 2**61
LEAST_STEP_SHARE = 0.5

_COLUMNS = ("label", "start_ns", "end_ns", "thread", "stream", "link", "task", "blocks")
_pack = struct.Struct(f"{len(_COLUMNS)}q").pack


class Role(NamedTuple):
    """What the events of one key are. A range with a `step` may turn out to be that step."""

    meaning: Meaning
    device: int = NONE
    step: int = NONE


def annotation(text: str) -> Role:
    """For an NVTX range or the like, `without_counters`."""
    return Role(annotations.meaning(text), step=annotations.step_in(text))


def unread(category: str) -> str:
    """The words for a warning that counts such events."""
    return f"an event in {category[:200]} was skipped, as that kind is not read"


class Events:
    """The timed events of one process. If links count up, they place a task that has no launch."""

    def __init__(self, *, links_count_up: bool = True) -> None:
        self._links_count_up = links_count_up
        self._keys = Numbering()
        self._rows = bytearray()
        self._unusable = 0
        self.span_of: NDArray[np.int64] = np.zeros(0, np.int64)  # each event's row, or NONE

    def __len__(self) -> int:
        return len(self._rows) // (8 * len(_COLUMNS))

    def add(
        self,
        key: Hashable,
        start_ns: int,
        end_ns: int,
        *,
        thread: int = NONE,
        stream: int = NONE,
        link: int = NONE,
        task: int = NONE,
        blocks: int = NONE,
    ) -> None:
        """A task has the same `link` as the call that launched it."""
        try:
            self._rows += _pack(
                self._keys[key], start_ns, end_ns, thread, stream, link, task, blocks
            )
        except struct.error:
            self._unusable += 1

    def trace(self, path: Path, role_of: Callable[[Any], Role | None], base_ns: int = 0) -> Trace:
        """Once. `role_of` gives None for a key whose events are no work."""
        table = np.frombuffer(self._rows, np.int64).reshape(-1, len(_COLUMNS))
        columns = dict(zip(_COLUMNS, table.T, strict=True))
        start, end = columns["start_ns"], columns.pop("end_ns")
        is_open = end == STILL_OPEN
        end = np.where(is_open, max(start.max(initial=0), end.max(initial=0)), end)
        is_timed = (start >= 0) & (end >= start) & (end < MAX_TIME_NS)
        columns["duration_ns"] = np.where(is_timed, end - start, NONE)
        columns["start_ns"] = start + (base_ns if 0 < base_ns < MAX_TIME_NS else 0)
        columns["flags"] = np.where(is_open, UNFINISHED, 0).astype(np.uint8)
        trace = Trace(path=path)
        trace.note({NO_TIME: self._unusable})
        self.span_of = np.full(len(table), NONE)
        roles = [role_of(key) for key in self._keys]
        kept = assemble(trace, columns, roles, links_count_up=self._links_count_up)
        self.span_of[kept] = np.arange(len(kept))
        self._rows = bytearray()
        return trace


def assemble(
    trace: Trace, events: Columns, roles: Sequence[Role | None], *, links_count_up: bool = True
) -> NDArray[np.int64]:
    """Fills in the trace's spans. Returns the row of `events` that each one was."""
    is_work = np.array([each is not None for each in roles], bool)[events["label"]]
    is_timed = events["duration_ns"] >= 0
    trace.note({NO_TIME: int(np.count_nonzero(is_work & ~is_timed))})
    rows = np.flatnonzero(is_work & is_timed)
    if not len(rows):
        return rows
    rows = rows[order_by(events["start_ns"][rows], -events["duration_ns"][rows])]
    known = [each or Role(Meaning("", "range")) for each in roles]
    trace.labels = [each.meaning for each in known]
    spans = trace.spans = {name: column[rows] for name, column in events.items()}
    spans["device"] = np.array([min(each.device, 2**31 - 1) for each in known])[spans["label"]]
    numbers = np.array([each.step for each in known])[spans["label"]]
    link, on_device = spans.pop("link"), spans["device"] != NONE
    for name in ("stream", "task", "blocks"):
        spans[name] = np.where(on_device, np.maximum(spans[name], NONE), NONE)
    spans["thread"] = np.where(on_device, NONE, np.maximum(spans["thread"], 0))

    nesting.nest(trace)
    spans["parent"] = np.where(on_device, launches.match(link, ~on_device), spans["parent"])
    steps = _make_steps(trace, numbers)
    start, end = spans["start_ns"][steps], (spans["start_ns"] + spans["duration_ns"])[steps]
    launched = launches.launch_times(trace, np.where(links_count_up, link, NONE), on_device)
    spans["step"] = nesting.step_at(launched, start, end, numbers[steps])
    spans["step"][steps] = numbers[steps]
    launches.name_origins(trace, on_device & ~trace.where(_is_described))
    return rows


def _is_described(task: Meaning) -> bool:
    """Whether its vendor has given it a type and shapes of its own."""
    return bool(task.details) and not any(LaunchConfig.parse(task.details))


def _make_steps(trace: Trace, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
    """Chooses the steps among the numbered ranges, and returns their rows.

    Those that a profiler calls steps come first. Ranges that are only named like steps must fill
    the time: else they are a part of each, such as the optimizer's.
    """
    _keep_one_sort_of_step(trace)
    spans, is_stated = trace.spans, trace.is_kind("step")
    rows = np.flatnonzero((numbers != NONE) & (is_stated if is_stated.any() else True))
    if not len(rows):
        return rows
    start, duration = spans["start_ns"][rows], spans["duration_ns"][rows]
    reach = np.maximum.accumulate(start + duration)
    is_outermost = np.append(True, (start + duration // 2)[1:] >= reach[:-1])
    covered_ns = duration[is_outermost].sum()
    if not is_stated.any() and covered_ns < LEAST_STEP_SHARE * (reach[-1] - start[0]):
        return rows[:0]
    steps: NDArray[np.int64] = rows[is_outermost]
    if (np.diff(numbers[steps]) <= 0).any():  # they start again with each epoch
        numbers[steps] = np.arange(len(steps))
        trace.notes.append("its steps' numbers do not count up, so they are numbered from 0.")
    # What a loop does between two steps, such as loading, counts for the next.
    start, duration = spans["start_ns"], spans["duration_ns"]
    before, after = (each[np.diff(numbers[steps]) == 1] for each in (steps[:-1], steps[1:]))
    gap_ns = np.maximum(start[after] - start[before] - duration[before], 0)
    start[after], duration[after] = start[after] - gap_ns, duration[after] + gap_ns
    spans["label"][is_stated] = len(trace.labels)
    spans["label"][steps] = len(trace.labels) + 1
    trace.labels += [Meaning("step", "range"), Meaning("step", "step")]
    return steps


def _keep_one_sort_of_step(trace: Trace) -> None:
    """Of annotations such as `train` and `eval`, the steps are those that take longest in all."""
    spent = np.bincount(trace.spans["label"], trace.spans["duration_ns"], len(trace.labels))
    by_name: collections.Counter[str] = collections.Counter()
    for label, ns in zip(trace.labels, spent.tolist(), strict=True):
        if label.kind == "step":
            by_name[label.name] += ns
    for name, _ in by_name.most_common()[1:]:
        other = Meaning(EVALUATION if name.lower().startswith(("eval", "val")) else name, "range")
        trace.labels = [other if each[:2] == (name, "step") else each for each in trace.labels]
