"""Reads a run folder, whether it is closed, still growing or left by a crash."""

from collections.abc import Iterator, Sequence, Set
from pathlib import Path

import attrs
import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from collector.protocol.capture import Intervals
from collector.store import layout, log, seal
from collector.store.history import History, read_history
from collector.store.schema import SCHEMAS, ClientRecord, conform


@attrs.define
class _Segment:
    part: int
    is_live: bool
    files: dict[str, Path] = attrs.field(factory=dict)
    tables: dict[str, pa.Table] = attrs.field(factory=dict)
    clients: frozenset[int] = frozenset()  # those with rows in it; empty if that is unknown


class RunFolder:
    """The run as it was when it was opened. Damage is listed in `problems`, never raised."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = str(layout.read_manifest(path).get("name", path.name))
        self.problems: list[str] = []
        self.part_states: list[str] = []
        self.histories: list[History] = []  # of a flight recorder's parts
        self._segments: list[_Segment] = []
        for part in layout.part_folders(path):
            self._add_part(part)
        self.clients = self._newest_records()

    def _add_part(self, part: Path) -> None:
        state = seal.part_state(part)
        index = len(self.part_states)
        self.part_states.append(state)
        is_live = state == "live"
        segments: dict[int, _Segment] = {}
        history = self._read_history(part)
        if history.generation:
            self.histories.append(history)
            segments[-1] = _Segment(index, is_live, files=history.files(part.absolute()))
        # Logs first: one that vanishes meanwhile has been sealed, and is then found below.
        logs = layout.numbered(part, f"{layout.LOG}/*.log")
        for number, path in logs:
            try:
                data = seal.read_log(path)
            except FileNotFoundError:
                continue
            contents = log.decode(data)
            segments[number] = _Segment(index, is_live, tables=contents.tables)
            if not is_live:
                self._note_torn(path, len(data) - contents.valid_bytes)
        from_logs = set(segments)
        for number, path in layout.numbered(part, f"{layout.TABLES}/*/*.parquet"):
            is_newer = is_live and logs and number > logs[-1][0]
            if not (number in from_logs or is_newer or history.has_folded(number)):
                segment = segments.setdefault(number, _Segment(index, is_live))
                segment.files[path.parent.name] = path.absolute()
        for number, path in layout.numbered(part, f"{layout.LOG}/*.torn"):
            if number not in from_logs:
                self._note_torn(path, path.stat().st_size)
        self._segments += [segments[number] for number in sorted(segments)]

    def _read_history(self, part: Path) -> History:
        try:
            return read_history(part)
        except ValueError:
            self._note(f"{part / layout.HISTORY} is damaged, so the folded spans are missing.")
            return History()

    def load(self) -> None:
        """Reads it all into memory, for a process that cannot see its files."""
        for segment in self._segments:
            segment.tables |= {name: seal.read_table(path) for name, path in segment.files.items()}
            segment.files = {}

    def unseen_file(self) -> Path | None:
        """For a process that was sent this object: one of its files, if that is not there."""
        paths = (path for segment in reversed(self._segments) for path in segment.files.values())
        return None if (path := next(paths, None)) is None or path.exists() else path

    def first_parts(self) -> dict[int, int]:
        """For each client, the number of the part in which it began."""
        return {client: each.part for each in reversed(self._segments) for client in each.clients}

    def _note_torn(self, path: Path, size_bytes: int) -> None:
        if size_bytes:
            self._note(
                f"the last {size_bytes:,} bytes of {path} are torn; what they held is unknown."
            )

    def _note(self, problem: str) -> None:
        if problem not in self.problems:
            self.problems.append(problem)

    def table_names(self) -> list[str]:
        return sorted({name for each in self._segments for name in (*each.files, *each.tables)})

    def chunks(
        self,
        name: str,
        columns: Sequence[str] | None = None,
        *,
        clients: Set[int] | None = None,
        steps: Intervals | None = None,
    ) -> Iterator[pa.Table]:
        """A table's rows in the order they were stored, one log file's worth at a time.

        Chunks that surely have no row of these `clients` or `steps` are not read.
        """
        for segment in self._segments:
            if clients is not None and segment.clients and segment.clients.isdisjoint(clients):
                continue
            if steps is not None and not self._may_have(segment, name, steps):
                continue
            if (chunk := self._read(segment, name, columns)) is not None:
                yield chunk

    def _may_have(self, segment: _Segment, name: str, steps: Intervals) -> bool:
        chunk = self._read(segment, name, ["step"])
        if chunk is None or chunk["step"].null_count == len(chunk):
            return False
        low, high = pc.min_max(chunk["step"]).as_py().values()
        return any(first <= high and low <= last for first, last in steps)

    def table(self, name: str) -> pa.Table:
        chunks = list(self.chunks(name))
        if not chunks:
            return SCHEMAS[name].empty_table()
        return pa.concat_tables(chunks, promote_options="permissive")

    def _newest_records(self) -> list[ClientRecord]:
        newest: dict[int, tuple[ClientRecord, bool]] = {}
        for segment in self._segments:
            chunk = self._read(segment, "clients", None)
            rows = [] if chunk is None else chunk.to_pylist()
            segment.clients = frozenset(row["client"] for row in rows)
            for row in rows:
                record = msgspec.convert(
                    {k: v for k, v in row.items() if v is not None}, ClientRecord
                )
                if (
                    record.client not in newest
                    or newest[record.client][0].revision < record.revision
                ):
                    newest[record.client] = record, segment.is_live
        for record, is_live in newest.values():
            if record.state == "open" and not is_live:
                record.state = "cut"
                record.dumps_dropped = (
                    record.dumps_recorded - record.dumps_stored - record.dumps_filtered
                )
        return [record for record, _ in newest.values()]

    def _read(self, segment: _Segment, name: str, columns: Sequence[str] | None) -> pa.Table | None:
        if name in segment.tables:
            table = segment.tables[name]
        elif name in segment.files:
            path = segment.files[name]
            try:
                table = seal.read_table(path, columns)
            except (OSError, pa.ArrowException) as error:
                self._note(f"{path} cannot be read, so its rows are missing ({error!s:.100}).")
                return None
        else:
            return None
        if name not in SCHEMAS:
            return table
        schema = SCHEMAS[name]
        return conform(table, schema if columns is None else pa.schema(map(schema.field, columns)))


def run_folders(path: Path) -> list[RunFolder]:
    """A run, or the folders of one name inside `path`, as its hosts wrote them."""
    inside = [] if (path / layout.MANIFEST).exists() else sorted(path.glob(f"*/{layout.MANIFEST}"))
    names = {str(layout.read_manifest(each.parent).get("name")) for each in inside}
    is_one_job = len(inside) > 1 and len(names) == 1
    return [RunFolder(each.parent) for each in inside] if is_one_job else [RunFolder(path)]
