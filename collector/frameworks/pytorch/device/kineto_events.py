"""The device tasks of one Kineto window, as spans."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from collector.formats import kineto
from collector.vocabulary.kinds import NONE
from collector.vocabulary.labels import Meaning

_COLUMNS = ("start_ns", "duration_ns", "device", "stream", "task", "launch_ns")


class Tasks(NamedTuple):
    """Kernels and copies: a label for each, and the columns of their spans."""

    labels: list[Meaning]
    columns: dict[str, NDArray[np.int64]]

    @property
    def end_ns(self) -> int:
        return int((self.columns["start_ns"] + self.columns["duration_ns"]).max())


def device_tasks(events: Sequence[Any], step: int, epoch_offset_ns: int) -> Tasks | None:
    """A task has the correlation id of its launch call, and links to its operator's."""
    on_device, operators, launches = [], {}, {}
    for event in events:
        if event.device_type().name != "CPU":
            on_device.append(event)
        elif event.linked_correlation_id() or _category(event).endswith(("runtime", "driver")):
            launches[event.correlation_id()] = event
        else:
            operators[event.correlation_id()] = event
    labels, rows = [], []
    for event in on_device:
        meaning = kineto.meaning(_category(event), event.name())
        if meaning is None or not meaning.engine:
            continue
        operator = operators.get(event.linked_correlation_id() or None)
        if operator is not None:
            meaning = meaning.launched_by(_meaning_of(operator))
        launch = launches.get(event.correlation_id(), operator)
        labels.append(meaning)
        rows.append(
            (
                event.start_ns() - epoch_offset_ns,
                event.duration_ns(),
                event.device_index(),
                event.device_resource_id(),
                event.correlation_id(),
                NONE if launch is None else launch.start_ns() - epoch_offset_ns,
            )
        )
    if not rows:
        return None
    columns = dict(zip(_COLUMNS, np.array(rows, np.int64).T, strict=True))
    return Tasks(labels, columns | {"step": np.full(len(rows), step)})


def _category(event: Any) -> str:
    if hasattr(event, "activity_type"):
        return str(event.activity_type())
    if event.device_type().name == "CPU":
        return "cpu_op"
    if event.is_user_annotation():
        return "gpu_user_annotation"
    return {"Memcpy": "gpu_memcpy", "Memset": "gpu_memset"}.get(event.name()[:6], "kernel")


def _meaning_of(operator: Any) -> Meaning:
    shapes, dtypes = kineto.shapes_text(operator.shapes()), kineto.dtypes_text(operator.dtypes())
    return Meaning(operator.name(), "op", shapes=shapes, dtypes=dtypes)
