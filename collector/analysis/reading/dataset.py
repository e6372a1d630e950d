"""One or more run folders, narrowed to what was asked for, as the tables' input."""

import collections
import copy
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import attrs
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from collector.analysis.reading.columns import Columns, joined, numbers, only, pick, within
from collector.analysis.reading.labels import Labels
from collector.capture.values import Ranges
from collector.errors import InputError
from collector.intervals import Mask
from collector.store.arrow_schemas import SCHEMAS
from collector.store.digests.files import HISTOGRAMS, RARE, TOTALS
from collector.store.digests.histograms import BOTH
from collector.store.reader import MAX_REMEMBERED_BYTES, RunFolder
from collector.store.segments import Stretch
from collector.vocabulary.clients import ClientRecord
from collector.vocabulary.kinds import DEVICE_KINDS, NONE
from collector.vocabulary.stored_tables import TABLES

T = TypeVar("T")

CHUNK_SPANS = 1 << 18  # a flood's files have more, and what is made of a chunk takes memory
_CACHED = ("pieces", "with_all_steps", "_partitions")  # which are not sent to a worker


@attrs.frozen(kw_only=True)
class Selection:
    """The part of a run that a reader has asked for.

    Times are nanoseconds after the run's first span. A span counts if it starts in them.
    """

    steps: Ranges | None = None
    ranks: Ranges | None = None
    since_ns: int | None = None
    until_ns: int | None = None


@attrs.frozen(kw_only=True, eq=False)
class Job:
    """One of the jobs that have recorded into a run. `jobs.py` tells them apart."""

    number: int  # from 1
    attempts: dict[int, int]  # by the id of each of its clients. They count from 0
    first: ClientRecord
    started_by: set[str]  # the ids of the `collector run`s above it
    steps: int  # counted only where the run has several jobs


class Piece(NamedTuple):
    """Some segments of one folder, which may have a digest."""

    folder: RunFolder
    stretch: Stretch
    key: tuple[int, int]  # the places of the two


class Dataset:
    """The chosen part of one or more run folders, which every analysis reads.

    Any thread may read it. In what it returns, times count from the epoch and NONE is null.
    With a `job`, it has only that job's processes, however its selection is widened.
    """

    def __init__(
        self,
        folders: Sequence[RunFolder],
        selection: Selection | None = None,
        job: Job | None = None,
    ) -> None:
        self.folders = folders
        self.job = job
        self.selection = selection or Selection()
        everyone = [record for each in folders for record in each.clients]
        if len({record.client for record in everyone}) < len(everyone):
            raise InputError("two of the sources hold the same process. Give each run once.")
        everyone = [each for each in everyone if job is None or each.client in job.attempts]
        is_chosen = within(self.selection.ranks, np.array([record.rank for record in everyone]))
        self.clients: list[ClientRecord] = list(itertools.compress(everyone, is_chosen))
        self.runner: Runner = _run_here
        self.peak_tflops: float | None = None  # of one device, as the user has given it
        self._results = _Results()
        self._digested: dict[object, Columns] = {}  # small tables, which take long to open
        self._of_whole_run = _Results()  # shared with every narrowing of it

    def __getstate__(self) -> dict[str, Any]:
        """For a worker, which has a working folder of its own and runs what it gets by itself."""
        folders = [copy.copy(folder) for folder in self.folders]
        for folder in folders:
            folder.path, folder.problems = folder.path.absolute(), []
        state = {name: value for name, value in vars(self).items() if name not in _CACHED}
        fresh = {"runner": _run_here, "_results": _Results(), "_digested": {}}
        return state | fresh | {"folders": folders}

    def apply(self, compute: Callable[["Dataset"], T]) -> T:
        """`compute(self)`, on the cluster if there is one."""
        result: T = self.runner(compute, [self])[0]
        return result

    def gather(self, compute: Callable[["Dataset"], T]) -> list[T]:
        """`compute` of each partition: the ranks that began in one part, so on one host."""
        return self.runner(compute, self._partitions)

    @functools.cached_property
    def _partitions(self) -> list["Dataset"]:
        places: dict[int, tuple[int, int]] = {}
        for number, folder in enumerate(self.folders):
            parts = folder.first_parts()
            for record in folder.clients:
                places.setdefault(record.rank, (number, parts[record.client]))
        ranks = collections.defaultdict(list)
        for rank in sorted({record.rank for record in self.clients}):
            ranks[places[rank]].append(rank)
        if len(ranks) < 2:
            return [self]
        return [self.narrowed(ranks=only(each)) for each in ranks.values()]

    def once(self, compute: Callable[["Dataset"], T]) -> T:
        """`compute(self)`, worked out once however many tables ask."""
        return self._results.get(compute, lambda: compute(self))

    def once_for_run(self, compute: Callable[["Dataset"], T]) -> T:
        """`compute` of all the run's jobs, ranks and steps, worked out once for every narrowing."""
        return self._of_whole_run.get(compute, lambda: compute(self._like(Selection(), None)))

    def selecting(self, selection: Selection) -> "Dataset":
        return self._like(selection, self.job)

    def of_job(self, job: Job | None) -> "Dataset":
        """The same selection of another job, or with None of all."""
        return self._like(self.selection, job)

    def _like(self, selection: Selection, job: Job | None) -> "Dataset":
        other = Dataset(self.folders, selection, job)
        other.runner, other._of_whole_run = self.runner, self._of_whole_run
        other.peak_tflops = self.peak_tflops
        return other

    def narrowed(self, **changes: Any) -> "Dataset":
        """The same, with some fields of its selection replaced."""
        return self.selecting(attrs.evolve(self.selection, **changes))

    @functools.cached_property
    def with_all_steps(self) -> "Dataset":
        """The chosen ranks, whatever steps and times are chosen."""
        wider = Selection(ranks=self.selection.ranks)
        return self if self.selection == wider else self.selecting(wider)

    @property
    def name(self) -> str:
        return ", ".join(dict.fromkeys(folder.name for folder in self.folders))

    @property
    def is_imported(self) -> bool:
        """Whether all of the run came from other tools' files."""
        return all(client.imported for folder in self.folders for client in folder.clients)

    def count_spans_read(self) -> int:
        """Those that this process has read from the folders, in all passes so far."""
        return sum(folder.spans_read for folder in self.folders)

    @property
    def labels(self) -> Labels:
        return self.once_for_run(_labels)

    @functools.cached_property
    def pieces(self) -> list[Piece]:
        """Those that may have rows of the chosen ranks, in the order they were stored."""
        ids = {record.client for record in self.clients}
        return [
            Piece(folder, stretch, (first, second))
            for first, folder in enumerate(self.folders)
            for second, stretch in enumerate(folder.stretches)
            if stretch.may_have(ids)
        ]

    def spans(
        self,
        columns: Sequence[str],
        labels: Mask | None = None,
        *,
        unfinished: bool = False,
        near: Ranges | None = None,
        pieces: Iterable[Piece] | None = None,
    ) -> Iterator[Columns]:
        """The chosen spans a chunk at a time, with `columns`, `label`, `client` and `rank`.

        `label` and `client` are rows of `labels` and `clients`. Only these columns are read.
        With `near`, spans of other steps may be left out.

        Unless all `labels` are rare, this reads the whole run. `totals` and `outline` do not.
        """
        if labels is not None and not labels[:-1].any():
            return
        wanted = dict.fromkeys(["client", "label", "unfinished", *columns])
        wanted |= {"step": None} if self.selection.steps is not None else {}
        wanted |= {"duration_ns": None} if "self_ns" in wanted else {}
        wanted |= {"start_ns": None} if self._has_window else {}
        for piece in self.pieces if pieces is None else pieces:
            for table in self._span_tables(
                piece, list(wanted), labels, near or self.selection.steps
            ):
                chunk = self._columns_of(table, wanted)
                if "self_ns" in chunk and table["self_ns"].null_count:
                    # A span that was timed elsewhere has no children.
                    own = chunk["self_ns"]
                    chunk["self_ns"] = np.where(own == NONE, chunk["duration_ns"], own)
                keep = self._place(table, chunk, "start_ns")
                if labels is not None:
                    keep &= labels[chunk["label"]]
                if not unfinished:
                    keep &= ~chunk["unfinished"]
                if keep.any():
                    yield chunk if keep.all() else pick(chunk, keep)

    def _span_tables(
        self, piece: Piece, columns: list[str], labels: Mask | None, steps: Ranges | None
    ) -> Iterable[pa.Table]:
        folder, stretch, _ = piece
        if labels is not None and stretch.digest is not None:
            every, common = self._of_whole_run.get(piece.key, lambda: self._labels_in(piece))
            if not labels[every].any():
                return []
            if not labels[common].any() and (rare := folder.digested(stretch, RARE, columns)):
                return [rare]
        ids = {record.client for record in self.clients}
        files = folder.chunks_of(stretch, "spans", columns, clients=ids, steps=steps)
        return (
            each[at : at + CHUNK_SPANS] for each in files for at in range(0, len(each), CHUNK_SPANS)
        )

    def _labels_in(self, piece: Piece) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Those of its spans, and those whose spans its digest has no copy of."""
        summed = piece.folder.digested(piece.stretch, TOTALS, ["label", "is_rare"])
        if summed is None:
            return np.arange(len(self.labels)), np.arange(len(self.labels))
        rows = self.labels.rows(summed["label"])
        return np.unique(rows), np.unique(rows[~numbers(summed["is_rare"])])

    def _columns_of(self, table: pa.Table, names: Iterable[str]) -> Columns:
        """These columns as numbers, except `client`, which `_place` looks up."""
        chunk: Columns = {}
        for name in names:
            if name == "label":
                chunk[name] = self.labels.rows(table[name])
            elif name != "client":
                chunk[name] = numbers(table[name], False if name == "unfinished" else NONE)
        return chunk

    def digested(self, piece: Piece, name: str) -> Columns | None:
        """The chosen ranks' rows in a table of the piece's digest.

        None if there is none. A digest cannot be narrowed by steps or times, so then it is none.
        """
        key = piece.key, name
        if (rows := self._digested.get(key)) is None and (rows := self._read_digested(piece, name)):
            size_bytes = sum(column.nbytes for column in rows.values())
            if size_bytes <= MAX_REMEMBERED_BYTES // len(self.pieces):
                self._digested[key] = rows
        return rows and dict(rows)

    def _read_digested(self, piece: Piece, name: str) -> Columns | None:
        if self._is_narrowed or (table := piece.folder.digested(piece.stretch, name)) is None:
            return None
        chunk = self._columns_of(table, table.column_names)
        if "outlined" in chunk:
            is_outlined = numbers(table["outlined"].is_valid())
            chunk["outlined"] = np.where(is_outlined, self.labels.rows(table["outlined"]), NONE)
        keep = self._place(table, chunk, "start_ns")
        for each in chunk.keys() & {"last_start_ns", "end_ns"}:
            chunk[each] = chunk[each] + self._client_columns[2][chunk["client"]]
        return chunk if keep.all() else pick(chunk, keep)

    @property
    def counts_folded(self) -> bool:
        """Whether statistics by name include folded spans, which have no job, step or time."""
        return self._takes_sums_by_rank and any(folder.histories for folder in self.folders)

    @property
    def _takes_sums_by_rank(self) -> bool:
        return not self._is_narrowed and self.job is None

    def durations(self, labels: Mask, measure: str) -> Iterator[Columns]:
        """For `summaries`: chunks of spans, and of buckets of `measure` in the place of others."""
        for piece in self.pieces if labels[:-1].any() else ():
            names = (HISTOGRAMS[measure], HISTOGRAMS[BOTH]) if self._takes_sums_by_rank else ()
            tables = [self._histograms(piece, name, labels) for name in names]
            if not tables or any(each is None for each in tables):
                yield from self.spans(["device", "duration_ns", "self_ns"], labels, pieces=[piece])
            else:
                yield from (chunk for table in tables for chunk in self._buckets(table, labels))
        for folder in self.folders if self.counts_folded else ():
            for table in folder.chunks("folded"):
                own = table.filter(pc.equal(table["measure"], measure)).drop_columns("measure")
                yield from self._buckets(own, labels)

    def _histograms(self, piece: Piece, name: str, labels: Mask) -> pa.Table | None:
        """Without their figures if none is wanted."""
        table = piece.folder.digested(piece.stretch, name, ["label", "rank"])
        if table is not None and labels[self.labels.rows(pc.unique(table["label"]))].any():
            return piece.folder.digested(piece.stretch, name)
        return table if table is None else table.slice(0, 0)

    def _buckets(self, table: pa.Table, labels: Mask) -> Iterator[Columns]:
        chunk = self._columns_of(table, table.column_names)
        if (keep := labels[chunk["label"]] & within(self.selection.ranks, chunk["rank"])).any():
            yield pick(chunk, keep)

    def all_spans(
        self, columns: Sequence[str], labels: Mask | None = None, **options: Any
    ) -> Columns:
        """`spans` in one piece: for those that are few, or that each make a row of the result."""
        return joined(
            self.spans(columns, labels, **options),
            ["label", "client", "rank", "unfinished", *columns],
        )

    def stored(self, name: str) -> pa.Table:
        """A table as the folders have it, whatever is chosen."""
        own = (each for each in self.folders if name in SCHEMAS or name in each.table_names())
        tables = [each.table(name) for each in own] or [SCHEMAS[name].empty_table()]
        table = pa.concat_tables(tables, promote_options="permissive")
        return table.drop_columns(list(TABLES[name].private_columns)) if name in TABLES else table

    def table(self, name: str) -> pa.Table:
        """A stored table, whole. Rows of clients are narrowed like spans, and gain a `rank`
        and a `process`, their row of `clients`.
        """
        return self._chosen_rows(name, self.stored(name))

    def chunks(self, name: str) -> Iterator[pa.Table]:
        """The same for one of `SCHEMAS`, a chunk at a time. The first chunk is empty."""
        stored = (chunk for folder in self.folders for chunk in folder.chunks(name))
        private = list(TABLES[name].private_columns) if name in TABLES else []
        for chunk in itertools.chain([SCHEMAS[name].empty_table()], stored):
            yield self._chosen_rows(name, chunk.drop_columns(private))

    def _chosen_rows(self, name: str, table: pa.Table) -> pa.Table:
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
        senders = numbers(table["client"])
        # Most tables are of one client, which is then looked up once.
        is_of_one = (senders == senders[:1]).all()
        client = numbers(pc.index_in(table["client"][: 1 if is_of_one else None], ids), len(ids))
        chunk["client"] = np.full(len(table), client)
        chunk["rank"] = np.full(len(table), ranks[client])
        keep: Mask = chunk["client"] < len(ids)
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
    def _is_narrowed(self) -> bool:
        return self.selection.steps is not None or self._has_window

    @property
    def first_ns(self) -> int:
        """When the run's first span started."""
        return self.once_for_run(_first_ns)

    @property
    def has_device_tasks(self) -> bool:
        """Whether the run has any, chosen or not: narrowing never changes a table's kind."""
        return bool(self.labels.is_kind(*DEVICE_KINDS).any()) or self.has_device_collectives

    @property
    def has_device_collectives(self) -> bool:
        return self.once_for_run(_has_device_collectives)

    def with_following_steps(self) -> "Dataset":
        """The same, with the step after each chosen one."""
        steps = self.selection.steps
        return self.narrowed(steps=tuple((n, last + 1) for n, last in steps)) if steps else self


Runner = Callable[[Callable[[Dataset], Any], list[Dataset]], list[Any]]


def _run_here(compute: Callable[[Dataset], T], datasets: list[Dataset]) -> list[T]:
    return [compute(each) for each in datasets]


class _Results:
    """Results that are each worked out once, however many threads ask."""

    def __init__(self, values: dict[object, Any] | None = None) -> None:
        self._locks: dict[object, threading.Lock] = {}
        self._values = values or {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Results, (self._values.copy(),)

    def get(self, key: object, compute: Callable[[], T]) -> T:
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._values:
                self._values[key] = compute()
            value: T = self._values[key]
            return value


def _labels(dataset: Dataset) -> Labels:
    return Labels(dataset.table("labels"))


def _first_ns(dataset: Dataset) -> int:
    return min((each for each in dataset.gather(_earliest) if each is not None), default=0)


def _earliest(dataset: Dataset) -> int | None:
    starts = []
    for piece in dataset.pieces:
        summed = dataset.digested(piece, TOTALS)
        chunks = (
            [summed] if summed else dataset.spans(["start_ns"], unfinished=True, pieces=[piece])
        )
        starts += [int(chunk["start_ns"].min()) for chunk in chunks if len(chunk["start_ns"])]
    first_ns = min(starts, default=None)
    if first_ns is None:  # a job that has only lines
        first_ns = pc.min(dataset.table("python_samples")["time_ns"]).as_py()
    return first_ns


def _has_device_collectives(dataset: Dataset) -> bool:
    has_any = bool(dataset.labels.is_kind("communication").any())
    return has_any and any(dataset.gather(_has_a_device_collective))


def _has_a_device_collective(dataset: Dataset) -> bool:
    chunks = dataset.spans(["device"], dataset.labels.is_kind("communication"))
    return any((chunk["device"] != NONE).any() for chunk in chunks)
