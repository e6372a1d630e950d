"""Tables with one row for each task."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from collector.analysis.cells import device_names, instants, texts_at
from collector.analysis.dataset import nullable, pick
from collector.analysis.registry import Inputs, Needs, assembler
from collector.protocol.kinds import DEVICE_KINDS


@assembler(
    Needs(columns=("device", "stream", "task", "start_ns", "duration_ns")),
    fed_by="device tasks: a trace with GPU activity, or add_spans",
)
def task_time(data: Inputs) -> pa.Table:
    labels = data.labels
    tasks = data.all_spans(labels.is_kind(*DEVICE_KINDS, "communication"))
    order = np.argsort(tasks["start_ns"], kind="stable")
    tasks = pick(tasks, order[tasks["device"][order] >= 0])
    types = pc.coalesce(labels["engine"], pc.utf8_upper(labels["kind"]))
    return pa.table(
        {
            "Device_id": device_names(tasks["device"]),
            "kernel_name": texts_at(labels["name"], tasks["label"]),
            "kernel_type": texts_at(types, tasks["label"]),
            "stream_id": nullable(tasks["stream"]),
            "task_id": nullable(tasks["task"]),
            "task_time(us)": tasks["duration_ns"] / 1000,
            "task_start(us)": instants(tasks["start_ns"]),
            "task_stop(us)": instants(tasks["start_ns"] + tasks["duration_ns"]),
            "Rank": tasks["rank"],
        }
    )
