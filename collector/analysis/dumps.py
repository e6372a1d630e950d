"""The list of a run's dumps."""

import collections

import pyarrow as pa

from collector.analysis.cells import INTEGER, REAL, TEXT, device_name, from_rows, instants
from collector.analysis.dataset import Dataset, numbers

_STATISTICS = dict.fromkeys(["min", "max", "mean", "norm"], REAL)
_STATISTICS |= {"nan_count": INTEGER, "inf_count": INTEGER, "checksum": TEXT}
_COLUMNS = {
    **dict.fromkeys(["rank", "pid", "step", "call"], INTEGER),
    **dict.fromkeys(["name", "tensor", "dtype"], TEXT),
    "shape": pa.list_(INTEGER),
    **_STATISTICS,
    **dict.fromkeys(["device", "physical_device", "path"], TEXT),
    "time_ns": INTEGER,
}


def list_dumps(dataset: Dataset) -> pa.Table:
    """One row for each tensor, in the order of the calls. A dump of no tensors has one row."""
    rows = []
    for folder in dataset.folders:
        own = Dataset([folder], dataset.selection)
        pids = {record.client: record.pid for record in own.clients}
        tensors = collections.defaultdict(list)
        for tensor in own.table("tensors").to_pylist():
            tensors[tensor["client"], tensor["call"]].append(tensor)
        for dump in own.table("dumps").to_pylist():
            dump["pid"] = pids[dump["client"]]
            dump["device"] = device_name(-1 if dump["device"] is None else dump["device"])
            dump["path"] = dump["path"] and str(folder.path / dump["path"])
            rows += [dump | tensor for tensor in tensors[dump["client"], dump["call"]] or [{}]]
    rows.sort(key=lambda row: row["time_ns"])
    table = from_rows(_COLUMNS, ([row.get(name) for name in _COLUMNS] for row in rows))
    return table.drop_columns("time_ns").append_column(
        "time(us)", instants(numbers(table["time_ns"]))
    )
