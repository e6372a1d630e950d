"""A client's labels, and arrays that answer a question for all of them at once."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from collector.errors import ProtocolError
from collector.formats import kineto
from collector.formats.launch_config import LaunchConfig
from collector.protocol.packets import Column, Label, Labels
from collector.vocabulary.labels import Meaning

MAX_LABEL_BYTES = 128 << 20
_OVERHEAD_BYTES = 300  # the objects around a label's text


class LabelTable:
    """The labels that a client has sent, by id."""

    def __init__(self) -> None:
        self._by_id: dict[int, Label] = {}
        self._in_order: list[Label] = []
        self._size_bytes = 0

    def __getitem__(self, label_id: int) -> Label:
        return self._by_id[label_id]

    def __contains__(self, label_id: int) -> bool:
        return label_id in self._by_id

    def derive(self, function: Callable[[Label], Any], dtype: DTypeLike) -> "LabelColumn":
        """`function`'s result for each label, to be looked up by a batch's `label` column."""
        return LabelColumn(self._in_order, function, dtype)


class GrowingLabelTable(LabelTable):
    """A label table as the dispatcher holds it. Nodes only read theirs."""

    def add(self, labels: Iterable[Label]) -> None:
        for label in labels:
            if label.id in self._by_id:
                continue
            texts = (label.name, label.op_type, label.engine, label.level, label.origin)
            self._size_bytes += _OVERHEAD_BYTES + sum(
                map(len, (*texts, label.shapes, label.dtypes, label.details))
            )
            if self._size_bytes > MAX_LABEL_BYTES:
                raise ProtocolError(
                    f"this client's labels are over the limit of {MAX_LABEL_BYTES >> 20} MiB; "
                    "put what varies in attributes, not in names"
                )
            self._by_id[label.id] = label
            self._in_order.append(label)


def task_labels(packet: Labels, known: LabelTable) -> Iterator[Label]:
    """The labels that the `tasks` of a `Labels` packet stand for. Raises ProtocolError."""
    configs = {n[0]: LaunchConfig.of(n[1:4], n[4:7], n[7]).details for n in packet.configs}
    for number, named, launcher in packet.tasks:
        if named not in known:
            raise ProtocolError("a task's label names another that was not sent before it")
        meaning = _task_meaning(known[named].kind, known[named].name)
        if launcher in known:
            meaning = meaning.launched_by(Meaning.of(known[launcher]))
        yield Label(id=number, **meaning._replace(details=configs.get(number, ""))._asdict())


_task_meaning = functools.lru_cache(maxsize=4096)(kineto.task_meaning)


class LabelColumn:
    """A value for each label, to be looked up for a whole batch of spans.

    It calls its function once for each label, so that no Python code runs for each span.
    """

    def __init__(
        self, labels: list[Label], function: Callable[[Label], Any], dtype: DTypeLike
    ) -> None:
        self._labels = labels
        self._function = function
        self._done = 0
        self._is_all_zero = np.dtype(dtype).kind in "biu"
        self._values = np.zeros(1, dtype)

    def __getitem__(self, label_ids: Column) -> Column:
        """The value for each id. An id that no label has gives zero."""
        for label in self._labels[self._done :]:
            if label.id >= len(self._values) - 1:
                grown = np.zeros(2 * label.id + 2, self._values.dtype)
                grown[: len(self._values)] = self._values
                self._values = grown
            self._values[label.id] = self._function(label)
            self._is_all_zero = self._is_all_zero and not self._values[label.id]
            self._done += 1
        if self._is_all_zero:  # as in a job that has no label of the sort that is asked for
            return np.zeros(np.shape(label_ids), self._values.dtype)[()]
        values: Column = self._values.take(label_ids, mode="clip")  # the last entry is never used
        return values
