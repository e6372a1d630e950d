"""A trace's counters, memory samples and step marks."""

import numpy as np

from collector.importers.chrome.allocations import allocation_records
from collector.importers.chrome.ascend_timeline import Timeline
from collector.importers.chrome.event_columns import Gatherer
from collector.importers.text.times import NO_TIME
from collector.importers.trace import Columns, Trace
from collector.vocabulary.kinds import NONE
from collector.vocabulary.names import ACCELERATOR

UNTIMED = "a counter with no usable time was skipped"
_OWNERS = {"APP": "process", "Device": "device"}


def add_series(trace: Trace, gathered: Gatherer, ascend: Timeline, base_ns: int) -> None:
    if ascend:
        trace.add("facts", [{"name": ACCELERATOR, "value": "npu"}])
        trace.add("marks", ascend.marks())
    for what, add in (("memory", _add_memory), ("samples", _add_samples)):
        if (columns := gathered.columns(what)) is not None:
            rows = np.flatnonzero(columns["time_ns"] != NO_TIME)
            gathered.defects[UNTIMED] += len(columns["time_ns"]) - len(rows)
            rows = rows[np.argsort(columns["time_ns"][rows], kind="stable")]
            columns = {name: column[rows] for name, column in columns.items()}
            columns["time_ns"] += base_ns
            add(trace, columns, gathered, ascend)


def _add_memory(trace: Trace, memory: Columns, _: Gatherer, __: Timeline) -> None:
    """PyTorch reports both totals at every allocation. Only the changes are kept."""
    trace.allocations = allocation_records(trace, memory)
    for device in np.unique(memory["device"]).tolist():
        for component in ("process", "tensors"):
            rows = np.flatnonzero((memory["device"] == device) & (memory[component] != NONE))
            rows = rows[np.diff(memory[component][rows], prepend=NONE) != 0]
            if len(rows):
                sizes = {"time_ns": memory["time_ns"][rows], "size_bytes": memory[component][rows]}
                trace.tables.append(("memory", sizes | {"device": device, "component": component}))


def _add_samples(trace: Trace, samples: Columns, gathered: Gatherer, ascend: Timeline) -> None:
    order = np.argsort(samples["series"], kind="stable")
    bounds = np.searchsorted(samples["series"][order], np.arange(len(gathered.series) + 1))
    for number, (pid, name, key) in enumerate(gathered.series):
        rows = order[bounds[number] : bounds[number + 1]]
        time_ns, values = samples["time_ns"][rows], samples["value"][rows]
        device = ascend.device(pid) if ascend else NONE
        owner, _, place = str(name).partition("/")
        if ascend and owner in _OWNERS and key == "KB":
            if place in ("DDR", "HBM"):
                sizes = {"time_ns": time_ns, "size_bytes": (values * 1024).astype(np.int64)}
                where = {"device": device if place == "HBM" else NONE, "component": _OWNERS[owner]}
                trace.tables.append(("memory", sizes | where))
        else:
            series = {"device": device, "name": str(name) if key == "value" else f"{name} {key}"}
            trace.tables.append(("samples", {"time_ns": time_ns, "value": values} | series))
