"""The log's records, with no I/O.

A record is one transaction: rows for any tables, and the counters of the client that they came
from. So after a crash the counters match the rows exactly.
"""

import collections
import struct
from collections.abc import Sequence
from typing import Any

import attrs
import msgpack
import msgspec
import pyarrow as pa
import xxhash

from collector.store.schema import SCHEMAS, TABLE_NAME, ClientRecord, conform

Rows = tuple[str, pa.RecordBatch]

# The length of the rest, its xxh3-64, and the length of its msgpack part.
_HEADER = struct.Struct("<QQQ")
_MAX_PIECES = 256  # a quiet job's records are tiny, and each costs kilobytes until it is merged
_ALIGNMENT = 8  # Arrow reads its buffers in place


def encode(rows: Sequence[Rows], client: dict[str, Any] | None) -> list[memoryview]:
    """A record, in pieces to be written in order."""
    blobs = [memoryview(_serialize(batch)).cast("B") for _, batch in rows]
    tables = [(name, len(blob)) for (name, _), blob in zip(rows, blobs, strict=True)]
    index: bytes = msgpack.packb({"tables": tables, "client": client})
    pieces = [memoryview(index + bytes(-len(index) % _ALIGNMENT)), *blobs]
    checksum = xxhash.xxh3_64()
    for piece in pieces:
        checksum.update(piece)
    header = _HEADER.pack(sum(map(len, pieces)), checksum.intdigest(), len(index))
    return [memoryview(header), *pieces]


def _serialize(batch: pa.RecordBatch) -> pa.Buffer:
    if batch.get_total_buffer_size() < 4096:  # measuring it first would double the time
        small = pa.BufferOutputStream()
        with pa.ipc.new_stream(small, batch.schema) as writer:
            writer.write_batch(batch)
        return small.getvalue()
    buffer = pa.allocate_buffer(
        2 * len(batch.schema.serialize()) + pa.ipc.get_record_batch_size(batch) + 64
    )
    sink = pa.FixedSizeBufferWriter(buffer)
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return buffer[: sink.tell()]


@attrs.frozen
class Contents:
    """The whole records at the start of a log file."""

    tables: dict[str, pa.Table]
    valid_bytes: int


def decode(data: pa.Buffer) -> Contents:
    """Reads up to the first record that is torn or fails its checksum."""
    view = memoryview(data).cast("B")
    found: dict[str, list[pa.Table]] = {}
    clients: dict[int, dict[str, Any]] = {}
    counts: collections.Counter[str] = collections.Counter()
    at = 0
    while at + _HEADER.size <= len(view):
        length, checksum, index_length = _HEADER.unpack_from(view, at)
        start = at + _HEADER.size
        body = view[start : start + length]
        if len(body) < length or xxhash.xxh3_64_intdigest(body) != checksum:
            break
        try:
            rows, client = _record(data.slice(start, length), index_length)
        except (
            ValueError,
            TypeError,
            LookupError,
            OverflowError,
            OSError,
            msgpack.UnpackException,
            msgspec.ValidationError,
        ):
            break
        at = start + length
        for name, table in rows:
            pieces = found.setdefault(name, [])
            pieces.append(table)
            counts[name] += 1
            if counts[name] % _MAX_PIECES == 0:
                pieces[-_MAX_PIECES:] = [_joined(name, pieces[-_MAX_PIECES:]).combine_chunks()]
        if client is not None:
            clients[client["client"]] = client
    tables = {name: _joined(name, pieces) for name, pieces in found.items()}
    if clients:
        tables["clients"] = pa.Table.from_pylist(list(clients.values()), SCHEMAS["clients"])
    return Contents(tables, at)


def _record(
    body: pa.Buffer, index_length: int
) -> tuple[list[tuple[str, pa.Table]], dict[str, Any] | None]:
    index = msgpack.unpackb(body.slice(0, index_length))
    at, rows = index_length + -index_length % _ALIGNMENT, []
    for name, size in index["tables"]:
        table = pa.ipc.open_stream(body.slice(at, size)).read_all()
        if not TABLE_NAME.fullmatch(name) or name == "clients":
            raise ValueError("no writer names a table so")
        rows.append((name, table))
        at += size
    if index["client"] is None:
        return rows, None
    client = msgspec.convert(index["client"], ClientRecord).row()
    if any(type(value) is int and value >= 2**63 for value in client.values()):
        raise OverflowError
    return rows, client


def _joined(name: str, pieces: list[pa.Table]) -> pa.Table:
    table = pa.concat_tables(pieces, promote_options="permissive")
    return conform(table, SCHEMAS[name]) if name in SCHEMAS else table
