"""One or more run folders, narrowed to what was asked for, as the tables' input."""

import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import attrs
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from collector.errors import InputError
from collector.protocol.capture import Intervals
from collector.protocol.kinds import DEVICE_KINDS, NONE
from collector.store.reader import RunFolder
from collector.store.schema import SCHEMAS, ClientRecord

Columns = dict[str, NDArray[Any]]
Mask = NDArray[np.bool_]
T = TypeVar("T")

UNKNOWN = "<unknown>"  # the name of a span whose label was lost with a damaged file


@attrs.frozen(kw_only=True)
class Selection:
    """Times are nanoseconds after the run's first span. A span counts if it starts in them."""

    steps: Intervals | None = None
    ranks: Intervals | None = None
    since_ns: int | None = None
    until_ns: int | None = None


class Labels:
    """A run's labels. Spans refer to them by row, and the last row stands for any that is lost."""

    def __init__(self, table: pa.Table) -> None:
        self._hashes, first = np.unique(numbers(table["label"]), return_index=True)
        unknown = pa.Table.from_pylist([{"name": UNKNOWN, "kind": "range"}], SCHEMAS["labels"])
        self.table = pa.concat_tables([table.take(first), unknown]).combine_chunks()

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, field: str) -> pa.Array:
        return self.table[field].chunk(0)

    def rows(self, hashes: pa.ChunkedArray) -> NDArray[np.int64]:
        return numbers(pc.index_in(hashes, pa.array(self._hashes)), len(self._hashes))

    def is_kind(self, *kinds: str) -> Mask:
        return self.is_in("kind", *kinds)

    def is_frame(self) -> Mask:
        """Python's calls, in a trace that has them. They would bury the modules and operators."""
        return self.is_in("level", "python") & ~self.is_kind("module")

    def is_in(self, field: str, *values: str) -> Mask:
        found: Mask = pc.is_in(self[field], pa.array(values)).to_numpy(zero_copy_only=False)
        return found

    def matching(self, pattern: str, field: str = "name") -> Mask:
        """By a regular expression, which may match anywhere."""
        return numbers(pc.match_substring_regex(self[field], pattern), False)

    def first_of(self, *fields: str) -> pa.Array:
        """For each label, the first of these fields that it has."""
        return pc.coalesce(*map(self.__getitem__, fields))

    def groups(self, *texts: pa.Array) -> tuple[NDArray[np.int64], list[tuple[Any, ...]]]:
        """Numbers the labels so that those with the same texts share one, and lists the texts."""
        found: dict[tuple[Any, ...], int] = {}
        keys = zip(*(each.to_pylist() for each in texts), strict=True)
        return np.array([found.setdefault(key, len(found)) for key in keys], np.int64), list(found)


class Dataset:
    """Any thread may read it. In what it returns, times count from the epoch and NONE is null."""

    def __init__(self, folders: Sequence[RunFolder], selection: Selection | None = None) -> None:
        self.folders = folders
        self.selection = selection or Selection()
        everyone = [record for each in folders for record in each.clients]
        if len({record.client for record in everyone}) < len(everyone):
            raise InputError("two of the sources hold the same process. Give each run once.")
        is_chosen = within(self.selection.ranks, np.array([record.rank for record in everyone]))
        self.clients: list[ClientRecord] = list(itertools.compress(everyone, is_chosen))
        self._results = _Results()
        self._of_whole_run = _Results()  # shared with every narrowing of it

    def once(self, compute: Callable[["Dataset"], T]) -> T:
        """`compute(self)`, worked out once however many tables ask."""
        return self._results.get(compute, lambda: compute(self))

    def _once_for_run(self, compute: Callable[["Dataset"], T]) -> T:
        return self._of_whole_run.get(compute, lambda: compute(self.selecting(Selection())))

    def selecting(self, selection: Selection) -> "Dataset":
        other = Dataset(self.folders, selection)
        other._of_whole_run = self._of_whole_run
        return other

    def narrowed(self, **changes: Any) -> "Dataset":
        """The same, with some fields of its selection replaced."""
        return self.selecting(attrs.evolve(self.selection, **changes))

    @property
    def name(self) -> str:
        return ", ".join(dict.fromkeys(folder.name for folder in self.folders))

    @property
    def labels(self) -> Labels:
        return self._once_for_run(_labels)

    def spans(
        self, columns: Sequence[str], labels: Mask | None = None, *, unfinished: bool = False
    ) -> Iterator[Columns]:
        """The chosen spans a chunk at a time, with `columns`, `label`, `client` and `rank`.

        `label` and `client` are rows of `labels` and `clients`. Only these columns are read.
        """
        if labels is not None and not labels[:-1].any():
            return
        wanted = dict.fromkeys(["client", "label", "unfinished", *columns])
        wanted |= {"step": None} if self.selection.steps is not None else {}
        wanted |= {"start_ns": None} if self._has_window else {}
        ids = {record.client for record in self.clients}
        for folder in self.folders:
            for table in folder.chunks(
                "spans", list(wanted), clients=ids, steps=self.selection.steps
            ):
                chunk: Columns = {"label": self.labels.rows(table["label"])}
                chunk["unfinished"] = numbers(table["unfinished"], False)
                chunk |= {
                    name: numbers(table[name])
                    for name in wanted
                    if name not in chunk and name != "client"
                }
                if "self_ns" in chunk and table["self_ns"].null_count:
                    # A span that was timed elsewhere has no children.
                    own = chunk["self_ns"]
                    chunk["self_ns"] = np.where(own == NONE, chunk["duration_ns"], own)
                keep = self._place(table, chunk, "start_ns")
                if labels is not None:
                    keep &= labels[chunk["label"]]
                if not unfinished:
                    keep &= ~chunk["unfinished"]
                if keep.all():
                    yield chunk
                elif keep.any():
                    yield pick(chunk, keep)

    def all_spans(
        self, columns: Sequence[str], labels: Mask | None = None, **options: bool
    ) -> Columns:
        """`spans` in one piece: for those that are few, or that each make a row of the result."""
        return joined(
            self.spans(columns, labels, **options),
            ["label", "client", "rank", "unfinished", *columns],
        )

    def table(self, name: str) -> pa.Table:
        """A stored table, whole. Rows of clients are narrowed like spans, and gain a `rank`
        and a `process`, their row of `clients`.
        """
        tables = [
            each.table(name)
            for each in self.folders
            if name in SCHEMAS or name in each.table_names()
        ]
        table = pa.concat_tables(tables, promote_options="permissive")
        if name not in SCHEMAS or "client" not in table.column_names or name == "clients":
            return table
        chunk = {
            key: numbers(table[key]) for key in ("step", "time_ns") if key in table.column_names
        }
        keep = self._place(table, chunk, "time_ns")
        if "time_ns" in chunk:
            at = table.column_names.index("time_ns")
            table = table.set_column(at, "time_ns", pa.array(chunk["time_ns"]))
        table = table.append_column("rank", pa.array(chunk["rank"]))
        return table.append_column("process", pa.array(chunk["client"])).filter(keep)

    def _place(self, table: pa.Table, chunk: Columns, time: str) -> Mask:
        """Adds each row's client and rank, and moves its time to the epoch. Says if it is kept."""
        ids, ranks, offsets = self._client_columns
        chunk["client"] = client = numbers(pc.index_in(table["client"], ids), len(ids))
        chunk["rank"] = ranks[client]
        keep: Mask = client < len(ids)
        if time in chunk:
            chunk[time] = chunk[time] + offsets[client]
            if self.selection.since_ns is not None:
                keep &= chunk[time] >= self.first_ns + self.selection.since_ns
            if self.selection.until_ns is not None:
                keep &= chunk[time] <= self.first_ns + self.selection.until_ns
        if "step" in chunk and self.selection.steps is not None:
            keep &= within(self.selection.steps, chunk["step"])
        return keep

    @functools.cached_property
    def _client_columns(self) -> tuple[pa.Array, NDArray[np.int64], NDArray[np.int64]]:
        ids = pa.array([record.client for record in self.clients], pa.int64())
        ranks = np.array([record.rank for record in self.clients] + [0])
        return ids, ranks, np.array([record.epoch_offset_ns for record in self.clients] + [0])

    @property
    def _has_window(self) -> bool:
        return self.selection.since_ns is not None or self.selection.until_ns is not None

    @property
    def first_ns(self) -> int:
        """When the run's first span started."""
        return self._once_for_run(_first_ns)

    @property
    def has_device_tasks(self) -> bool:
        """Whether the run has any, chosen or not: narrowing never changes a table's kind."""
        return bool(self.labels.is_kind(*DEVICE_KINDS).any()) or self.has_device_collectives

    @property
    def has_device_collectives(self) -> bool:
        return self._once_for_run(_has_device_collectives)

    def with_following_steps(self) -> "Dataset":
        """The same, with the step after each chosen one."""
        steps = self.selection.steps
        if steps is None:
            return self
        return self.narrowed(steps=tuple((first, last + 1) for first, last in steps))


class _Results:
    def __init__(self) -> None:
        self._locks: dict[object, threading.Lock] = {}
        self._values: dict[object, Any] = {}

    def get(self, key: object, compute: Callable[[], T]) -> T:
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._values:
                self._values[key] = compute()
            value: T = self._values[key]
            return value


def _labels(dataset: Dataset) -> Labels:
    return Labels(dataset.table("labels"))


def _first_ns(dataset: Dataset) -> int:
    chunks = dataset.spans(["start_ns"], unfinished=True)
    return min((int(chunk["start_ns"].min()) for chunk in chunks), default=0)


def _has_device_collectives(dataset: Dataset) -> bool:
    chunks = dataset.spans(["device"], dataset.labels.is_kind("communication"))
    return any((chunk["device"] != NONE).any() for chunk in chunks)


def numbers(column: pa.Array | pa.ChunkedArray, missing: Any = NONE) -> NDArray[Any]:
    filled = column.fill_null(missing) if column.null_count else column
    values: NDArray[Any] = np.asarray(filled.to_numpy(zero_copy_only=False))
    return values.astype(np.int64, copy=False) if values.dtype.kind == "i" else values


def nullable(values: NDArray[Any]) -> pa.Array:
    return pa.array(values, mask=values == NONE)


def within(intervals: Intervals | None, values: NDArray[Any]) -> Mask:
    if not intervals:
        return np.full(len(values), intervals is None)
    first, last = np.array(sorted(intervals)).T
    begun = np.searchsorted(first, values, side="right")
    return np.asarray((begun > 0) & (values <= np.maximum.accumulate(last)[begun - 1]))


def only(chosen: Iterable[int]) -> Intervals:
    return tuple((int(number), int(number)) for number in chosen)


def pick(chunk: Columns, rows: NDArray[Any]) -> Columns:
    return {name: column[rows] for name, column in chunk.items()}


def grouped(chunk: Columns, *keys: str) -> Iterator[tuple[tuple[int, ...], Columns]]:
    """The rows that agree in `keys`, in the keys' order and otherwise in their own."""
    if not len(chunk[keys[0]]):
        return
    if all(chunk[key].min() == chunk[key].max() for key in keys):
        yield tuple(int(chunk[key][0]) for key in keys), chunk
        return
    order = np.lexsort([chunk[key] for key in reversed(keys)])
    changes = np.any([np.diff(chunk[key][order]) != 0 for key in keys], axis=0)
    for rows in np.split(order, np.flatnonzero(changes) + 1):
        yield tuple(int(chunk[key][rows[0]]) for key in keys), pick(chunk, rows)


def joined(chunks: Iterator[Columns], names: Sequence[str]) -> Columns:
    pieces = list(chunks)
    empty = np.empty(0, np.int64)
    return {name: np.concatenate([each[name] for each in pieces] or [empty]) for name in names}
