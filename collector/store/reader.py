"""Reads a run folder, whether it is closed, still growing or left by a crash."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import attrs
import msgspec
import pyarrow as pa

from collector.store import layout, log, seal
from collector.store.schema import SCHEMAS, ClientRecord, conform


@attrs.frozen
class _Segment:
    files: dict[str, Path] = attrs.field(factory=dict)
    tables: dict[str, pa.Table] = attrs.field(factory=dict)
    is_live: bool = False


class RunFolder:
    """The run as it was when it was opened. Damage is listed in `problems`, never raised."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = str(layout.read_manifest(path).get("name", path.name))
        self.problems: list[str] = []
        self.part_states: list[str] = []
        self._segments: list[_Segment] = []
        for part in layout.part_folders(path):
            self._add_part(part)

    def _add_part(self, part: Path) -> None:
        state = seal.part_state(part)
        self.part_states.append(state)
        is_live = state == "live"
        segments: dict[int, _Segment] = {}
        # Logs first: one that vanishes meanwhile has been sealed, and is then found below.
        logs = _numbered(part, f"{layout.LOG}/*.log")
        for number, path in logs:
            try:
                data = seal.read_log(path)
            except FileNotFoundError:
                continue
            contents = log.decode(data)
            segments[number] = _Segment(tables=contents.tables, is_live=is_live)
            if not is_live:
                self._note_torn(path, len(data) - contents.valid_bytes)
        from_logs = set(segments)
        for number, path in _numbered(part, f"{layout.TABLES}/*/*.parquet"):
            if number not in from_logs and not (is_live and logs and number > logs[-1][0]):
                segment = segments.setdefault(number, _Segment(is_live=is_live))
                segment.files[path.parent.name] = path
        for number, path in _numbered(part, f"{layout.LOG}/*.torn"):
            if number not in from_logs:
                self._note_torn(path, path.stat().st_size)
        self._segments += [segments[number] for number in sorted(segments)]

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

    def chunks(self, name: str, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """A table's rows in the order they were stored, one log file's worth at a time."""
        for segment in self._segments:
            if (chunk := self._read(segment, name, columns)) is not None:
                yield chunk

    def table(self, name: str) -> pa.Table:
        chunks = list(self.chunks(name))
        if not chunks:
            return SCHEMAS[name].empty_table()
        return pa.concat_tables(chunks, promote_options="permissive")

    def clients(self) -> list[ClientRecord]:
        """Each client's newest record."""
        newest: dict[int, tuple[ClientRecord, bool]] = {}
        for segment in self._segments:
            chunk = self._read(segment, "clients", None)
            for row in chunk.to_pylist() if chunk is not None else ():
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
            import pyarrow.parquet as pq  # only here: a trace that is read once needs none

            path = segment.files[name]
            try:
                with pa.OSFile(os.fsencode(path)) as file:
                    table = pq.ParquetFile(file).read(columns)
            except (OSError, pa.ArrowException) as error:
                self._note(f"{path} cannot be read, so its rows are missing ({error!s:.100}).")
                return None
        else:
            return None
        if name not in SCHEMAS:
            return table
        schema = SCHEMAS[name]
        return conform(table, schema if columns is None else pa.schema(map(schema.field, columns)))


def _numbered(part: Path, pattern: str) -> list[tuple[int, Path]]:
    return sorted((int(path.stem), path) for path in part.glob(pattern) if path.stem.isdecimal())
