"""A run's dumps, as calls with their tensors' statistics."""

import collections
from collections.abc import Iterable
from typing import Any

import attrs
import pyarrow as pa
from numpy.typing import NDArray

from collector.analysis.reading.cells import (
    INSTANT,
    INTEGER,
    REAL,
    TEXT,
    device_name,
    from_rows,
    instant,
)
from collector.analysis.reading.dataset import Dataset
from collector.errors import InputError
from collector.formats.safetensors import load_checked, load_dump

CONTEXT_ROLES = ("weights", "batch")  # kept for comparisons, whatever was asked to be dumped
_COLUMNS = {
    **dict.fromkeys(["rank", "pid", "step", "call"], INTEGER),
    **dict.fromkeys(["name", "module", "node", "tensor", "dtype"], TEXT),
    "shape": pa.list_(INTEGER),
    **dict.fromkeys(["min", "max", "mean", "norm"], REAL),
    **dict.fromkeys(["nan_count", "inf_count"], INTEGER),
    **dict.fromkeys(["checksum", "role", "device", "physical_device", "path"], TEXT),
    "time(us)": INSTANT,
}


@attrs.frozen(kw_only=True, eq=False)
class Dumped:
    """One dumped call.

    `tensors` has each tensor's row of statistics. With no `path`, that is all that was kept.
    """

    client: int
    rank: int
    pid: int
    step: int | None
    call: int
    name: str
    role: str
    module: str | None
    node: str | None
    arguments: str | None
    device: int | None
    physical_device: str | None
    time_ns: int
    path: str | None
    tensors: dict[str, dict[str, Any]]

    def side(self, side: str) -> dict[str, dict[str, Any]]:
        return {name: row for name, row in self.tensors.items() if name.startswith(f"{side}.")}

    def load(self) -> dict[str, NDArray[Any]]:
        """Raises InputError."""
        if self.path is None:
            raise InputError(f"only statistics of {self.name} were kept. Use --dump tensors.")
        return load_checked(
            self.path, {name: row["checksum"] for name, row in self.tensors.items()}
        )


def dumped_calls(dataset: Dataset) -> list[Dumped]:
    """In the order they were made."""
    calls, fields = [], attrs.fields_dict(Dumped)
    for folder in dataset.folders:
        own = Dataset([folder], dataset.selection, dataset.job)
        tensors: dict[tuple[int, int], dict[str, Any]] = collections.defaultdict(dict)
        for row in own.table("tensors").to_pylist():
            tensors[row["client"], row["call"]][row["tensor"]] = row
        for row in own.table("dumps").to_pylist():
            row["pid"], row["tensors"] = (
                own.clients[row["process"]].pid,
                tensors[row["client"], row["call"]],
            )
            row["path"], row["role"] = (
                row["path"] and str(folder.path / row["path"]),
                row["role"] or "call",
            )
            calls.append(Dumped(**{name: row[name] for name in fields}))
    return sorted(calls, key=lambda each: (each.time_ns, each.call))


def damage(calls: Iterable[Dumped]) -> list[str]:
    """Files that are missing or cut. Their data is not read."""
    problems = []
    for each in calls:
        try:
            if each.path is not None:
                load_dump(each.path)
        except InputError as error:
            problems.append(str(error))
    return problems


def as_table(calls: Iterable[Dumped]) -> pa.Table:
    """One row for each tensor. A dump of no tensors has one row."""
    rows = []
    for each in calls:
        own = attrs.asdict(each, recurse=False) | {"time(us)": instant(each.time_ns)}
        own["device"] = device_name(-1 if each.device is None else each.device)
        rows += [[(t | own).get(name) for name in _COLUMNS] for t in each.tensors.values() or [{}]]
    return from_rows(_COLUMNS, rows)
