"""Reads the events of one Kineto window: each task, with the operator that launched it.

A task has the correlation id of its launch call, and links to that of its operator.
"""

import collections
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from collector.formats import kineto
from collector.frameworks.pytorch.operators.observer import Logged
from collector.vocabulary.kinds import IN_RANGE, NONE
from collector.vocabulary.labels import Meaning
from collector.vocabulary.names import FULL_QUEUE

_COLUMNS = (
    "start_ns",
    "duration_ns",
    "device",
    "stream",
    "task",
    "launch_ns",
    "parent",
    "flags",
    "site",
)
_LAUNCHES_A_KERNEL = re.compile(r"Launch\w*Kernel|GraphLaunch")
_RUNTIME_CALL = re.compile(r"(cuda|cu|hip)[A-Z]\w+$")

# Given torch's number for a thread, an operator's name, which of its calls it is and how many there
# were: its span, or None if that is not known.
SpanFinder = Callable[[int, str, int, int], Logged | None]


class Tasks(NamedTuple):
    """Kernels and copies: a label for each, and the columns of their spans."""

    labels: list[Meaning]
    columns: dict[str, NDArray[np.int64]]

    def select(self, is_kept: NDArray[np.bool_]) -> "Tasks":
        labels = [label for label, keep in zip(self.labels, is_kept, strict=True) if keep]
        return Tasks(labels, {name: column[is_kept] for name, column in self.columns.items()})


class Seen(NamedTuple):
    """What a window has seen. Times are on the clock of spans."""

    tasks: Tasks
    lost_ns: NDArray[np.int64]  # when each kernel was launched that has no record
    queue_waits: list[tuple[int, int]]  # the start and the length of each wait for a full queue


class _Operators:
    """The host's operators by their correlation ids, and the span that each was recorded as."""

    def __init__(self, events: list[Any], find_span: SpanFinder) -> None:
        self._find_span = find_span
        self._by_id: dict[int, tuple[Any, int]] = {}
        self._calls: collections.Counter[tuple[int, str]] = collections.Counter()
        for event in sorted(events, key=lambda each: each.start_ns()):
            # An overhead event takes the id of the operator around it, which began before it.
            if event.correlation_id() not in self._by_id:
                key = event.start_thread_id(), event.name()
                self._by_id[event.correlation_id()] = event, self._calls[key]
                self._calls[key] += 1

    def of(self, task: Any) -> tuple[Any, Logged | None]:
        """The event and the span of a task's operator. Either may be None."""
        event, number = self._by_id.get(task.linked_correlation_id() or NONE, (None, 0))
        if event is None:
            return None, None
        key = event.start_thread_id(), event.name()
        return event, self._find_span(*key, number, self._calls[key])


def read_events(events: Sequence[Any], epoch_offset_ns: int, find_span: SpanFinder) -> Seen:
    by_role = collections.defaultdict(list)
    for event in events:
        by_role[_role(event)].append(event)
    operators = _Operators(by_role["operator"], find_span)
    calls = {event.correlation_id(): event for event in by_role["call"]}
    labels, rows = [], []
    for event in by_role["task"]:
        meaning = kineto.meaning(_device_category(event), event.name())
        if meaning is None or not meaning.engine:
            continue
        operator, span = operators.of(event)
        labels.append(meaning if operator is None else meaning.launched_by(_meaning_of(operator)))
        launch = calls.get(event.correlation_id(), operator)
        parent, is_in_range, site = span or Logged()
        rows.append(
            (
                event.start_ns() - epoch_offset_ns,
                event.duration_ns(),
                event.device_index(),
                event.device_resource_id(),
                event.correlation_id(),
                NONE if launch is None else launch.start_ns() - epoch_offset_ns,
                parent,
                IN_RANGE if is_in_range else 0,
                site,
            )
        )
    values = np.array(rows, np.int64).reshape(-1, len(_COLUMNS)).T
    columns = dict(zip(_COLUMNS, values, strict=True))
    recorded = set(columns["task"].tolist())
    lost_ns = [
        call.start_ns() - epoch_offset_ns
        for number, call in calls.items()
        if number not in recorded and _LAUNCHES_A_KERNEL.search(call.name())
    ]
    waits = [(each.start_ns() - epoch_offset_ns, each.duration_ns()) for each in by_role["wait"]]
    return Seen(Tasks(labels, columns), np.array(lost_ns, np.int64), waits)


def _role(event: Any) -> str:
    """task, operator, call (of the runtime or the driver), wait or other."""
    name = event.name()
    if name == FULL_QUEUE:
        return "wait"
    if event.device_type().name != "CPU":
        return "task"
    if not hasattr(event, "activity_type"):  # torch 2.11 and earlier
        is_call = event.linked_correlation_id() or _RUNTIME_CALL.match(name)
        return "call" if is_call else "operator"
    category = str(event.activity_type())
    if category.endswith(("runtime", "driver")):
        return "call"
    return "operator" if category == "cpu_op" else "other"


def _device_category(event: Any) -> str:
    if hasattr(event, "activity_type"):
        return str(event.activity_type())
    if event.is_user_annotation():
        return "gpu_user_annotation"
    return {"Memcpy": "gpu_memcpy", "Memset": "gpu_memset"}.get(event.name()[:6], "kernel")


def _meaning_of(operator: Any) -> Meaning:
    shapes, dtypes = kineto.shapes_text(operator.shapes()), kineto.dtypes_text(operator.dtypes())
    return Meaning(operator.name(), "op", shapes=shapes, dtypes=dtypes)
