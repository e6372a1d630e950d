"""The device tasks of one Kineto window, as spans."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from collector.client.recorder import Recorder
from collector.importers import kineto
from collector.importers.trace import Meaning
from collector.protocol.kinds import NONE
from collector.protocol.packets import SPAN_COLUMNS, Spans

_COLUMNS = ("label", "start_ns", "duration_ns", "device", "stream", "task", "launch_ns")


def device_tasks(
    events: Sequence[Any], recorder: Recorder, step: int, epoch_offset_ns: int
) -> Spans | None:
    """A task has the correlation id of its launch call, and links to its operator's."""
    on_device, operators, launches = [], {}, {}
    for event in events:
        if event.device_type().name != "CPU":
            on_device.append(event)
        elif event.linked_correlation_id() or _category(event).endswith(("runtime", "driver")):
            launches[event.correlation_id()] = event
        else:
            operators[event.correlation_id()] = event
    rows = []
    for event in on_device:
        meaning = kineto.meaning(_category(event), event.name())
        if meaning is None or not meaning.engine:
            continue
        operator = operators.get(event.linked_correlation_id() or None)
        if operator is not None:
            meaning = meaning.launched_by(_meaning_of(operator))
        launch = launches.get(event.correlation_id(), operator)
        rows.append(
            (
                recorder.writer.label(*meaning),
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
    values = np.array(rows, np.int64).T
    columns: dict[str, Any] = {
        name: column.astype(SPAN_COLUMNS[name])
        for name, column in zip(_COLUMNS, values, strict=True)
    }
    return Spans(**columns, step=np.full(len(rows), step))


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
