"""The tables that every run has. Nodes may add others."""

import collections
import operator
import re
from typing import Any

import attrs
import pyarrow as pa

from collector.protocol.packets import Counts

TABLE_NAME = re.compile(r"[a-z][a-z0-9_]{0,63}")

_INT, _TEXT, _FLOAT = pa.int64(), pa.string(), pa.float64()


@attrs.define(kw_only=True)
class ClientRecord:
    """A client, and what has become of its data. The highest revision is the current one."""

    client: int
    revision: int = 0
    rank: int = 0
    pid: int = 0
    host: str = ""
    command: str = ""
    imported: bool = False
    epoch_offset_ns: int = 0
    clock_offset_ns: int = 0  # of that, how far its host's clock was behind the service's
    capture: str = "{}"
    # open; closed (it said goodbye); ended (its process is gone, and its memory was read to the
    # end); or cut (its connection ended first, so what it recorded after that is unknown)
    state: str = "open"
    spans_recorded: int = 0
    spans_stored: int = 0
    spans_filtered: int = 0
    spans_dropped: int = 0
    spans_unfinished: int = 0
    dumps_recorded: int = 0
    dumps_stored: int = 0
    dumps_filtered: int = 0
    dumps_dropped: int = 0
    attributes_dropped: int = 0
    rows_dropped: int = 0
    resume: str = "{}"  # cursors, with which a restarted service carries on

    @property
    def spans(self) -> Counts:
        return Counts(
            recorded=self.spans_recorded,
            stored=self.spans_stored,
            filtered=self.spans_filtered,
            dropped=self.spans_dropped,
        )

    def lose_all(self) -> None:
        """Counts what was stored as dropped: the run has been deleted."""
        self.spans_dropped += self.spans_stored
        self.dumps_dropped += self.dumps_stored
        self.spans_stored = self.dumps_stored = self.spans_unfinished = 0

    def counters(self) -> collections.Counter[str]:
        return collections.Counter({name: getattr(self, name) for name in COUNTERS})

    def row(self) -> dict[str, Any]:
        return dict(zip(_CLIENT_FIELDS, _client_values(self), strict=True))


_CLIENT_FIELDS = tuple(attrs.fields_dict(ClientRecord))
COUNTERS = tuple(
    n for n in _CLIENT_FIELDS if n.startswith(("spans", "dumps", "attributes", "rows"))
)
_client_values = operator.attrgetter(*_CLIENT_FIELDS)


def _schema(**columns: pa.DataType) -> pa.Schema:
    return pa.schema(columns)


_TYPES: dict[object, pa.DataType] = {int: _INT, str: _TEXT, bool: pa.bool_()}

SCHEMAS: dict[str, pa.Schema] = {
    "clients": pa.schema({field.name: _TYPES[field.type] for field in attrs.fields(ClientRecord)}),
    "labels": _schema(
        label=_INT,
        name=_TEXT,
        name_hash=_INT,
        kind=_TEXT,
        op_type=_TEXT,
        type_hash=_INT,
        engine=_TEXT,
        level=_TEXT,
        origin=_TEXT,
        shapes=_TEXT,
        dtypes=_TEXT,
        details=_TEXT,
    ),
    "spans": _schema(
        client=_INT,
        label=_INT,
        start_ns=_INT,
        duration_ns=_INT,
        self_ns=_INT,
        id=_INT,
        parent=_INT,
        step=_INT,
        thread=_INT,
        device=pa.int32(),
        stream=_INT,
        task=_INT,
        blocks=_INT,
        unfinished=pa.bool_(),
    ),
    "attributes": _schema(client=_INT, id=_INT, attributes=_TEXT),
    "dumps": _schema(
        client=_INT,
        call=_INT,
        name=_TEXT,
        step=_INT,
        device=pa.int32(),
        physical_device=_TEXT,
        time_ns=_INT,
        size_bytes=_INT,
        path=_TEXT,
        role=_TEXT,
        module=_TEXT,
        node=_TEXT,
        arguments=_TEXT,
    ),
    "tensors": _schema(
        client=_INT,
        call=_INT,
        tensor=_TEXT,
        dtype=_TEXT,
        shape=pa.list_(_INT),
        min=_FLOAT,
        max=_FLOAT,
        mean=_FLOAT,
        norm=_FLOAT,
        nan_count=_INT,
        inf_count=_INT,
        checksum=_TEXT,
    ),
    "facts": _schema(client=_INT, name=_TEXT, value=_TEXT),
    "marks": _schema(
        client=_INT, time_ns=_INT, step=_INT, device=pa.int32(), name=_TEXT, model=_INT
    ),
    "memory": _schema(
        client=_INT, time_ns=_INT, step=_INT, device=pa.int32(), component=_TEXT, size_bytes=_INT
    ),
    "windows": _schema(client=_INT, time_ns=_INT, step=_INT, duration_ns=_INT),
    "counters": _schema(client=_INT, id=_INT, name=_TEXT, value=_FLOAT),
    "samples": _schema(client=_INT, time_ns=_INT, device=pa.int32(), name=_TEXT, value=_FLOAT),
    "threads": _schema(client=_INT, thread=_INT, name=_TEXT),
    "fusions": _schema(
        client=_INT,
        device=pa.int32(),
        model_name=_TEXT,
        model=_INT,
        name=_TEXT,
        originals=pa.list_(_TEXT),
        input_bytes=_INT,
        output_bytes=_INT,
        weight_bytes=_INT,
        workspace_bytes=_INT,
    ),
    "findings": _schema(
        client=_INT,
        time_ns=_INT,
        step=_INT,
        value=_TEXT,
        cause=_TEXT,
        operator=_TEXT,
        module=_TEXT,
        node=_TEXT,
        forward_operator=_TEXT,
        source=_TEXT,
        detail=_TEXT,
        call=_INT,
    ),
    "faults": _schema(
        client=_INT, number=_INT, time_ns=_INT, step=_INT, kind=_TEXT, cause=_TEXT, details=_TEXT
    ),
    "folded": _schema(
        rank=_INT,
        device=pa.int32(),
        label=_INT,
        measure=_TEXT,
        bucket=_INT,
        count=_INT,
        total_ns=_INT,
        self_ns=_INT,
        squares=_FLOAT,
        least_ns=_INT,
        most_ns=_INT,
    ),
    "warnings": _schema(text=_TEXT),
}


def conform(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """`rows` with every column of `schema`; those that it lacks are null."""
    present = set(rows.column_names)
    columns = [
        rows[field.name] if field.name in present else pa.nulls(len(rows), field.type)
        for field in schema
    ]
    return pa.Table.from_arrays(columns, schema=schema)
