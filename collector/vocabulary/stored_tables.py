"""The stored tables. Each is declared here once, and all else is derived from that.

That is its Arrow schema, whether a client may send its rows, what a flight recorder does with old
ones, and its view in SQL and in exports. `docs/run-folder.md` describes them for users. A node may
store tables of its own besides.
"""

import enum
from collections.abc import Mapping

import attrs

from collector.vocabulary.clients import ClientRecord

# The types of columns, by Arrow's names. A list of values is written as one in brackets.
INT, SMALL_INT, FLOAT, BOOL, TEXT = "int64", "int32", "float64", "bool", "string"
INTS, TEXTS = f"[{INT}]", f"[{TEXT}]"


class WhenOld(enum.Enum):
    """What `--keep-last` does with the rows that are older than its window."""

    REMOVED = enum.auto()
    KEPT = enum.auto()
    REDUCED = enum.auto()  # to fewer rows, by code of their own in `store/flight_recorder/`


@attrs.frozen(kw_only=True)
class Table:
    """One stored table. Readers narrow its rows by any `client`, `step` and `time_ns`."""

    columns: Mapping[str, str]
    private_columns: Mapping[str, str] = {}  # stored, but no part of what users are promised
    is_sent_as_rows: bool = False  # by clients, in `Rows` packets
    when_old: WhenOld = WhenOld.REMOVED
    is_an_alarm: bool = False  # a flight recorder keeps all the detail around its rows


_FROM_PYTHON: dict[object, str] = {int: INT, str: TEXT, bool: BOOL}

TABLES: dict[str, Table] = {
    "clients": Table(
        columns={field.name: _FROM_PYTHON[field.type] for field in attrs.fields(ClientRecord)},
        when_old=WhenOld.KEPT,
    ),
    "labels": Table(
        columns={
            "label": INT,
            "name": TEXT,
            "name_hash": INT,
            "kind": TEXT,
            "op_type": TEXT,
            "type_hash": INT,
            "engine": TEXT,
            "level": TEXT,
            "origin": TEXT,
            "shapes": TEXT,
            "dtypes": TEXT,
            "details": TEXT,
        },
        when_old=WhenOld.KEPT,
    ),
    "spans": Table(
        columns={
            "client": INT,
            "label": INT,
            "start_ns": INT,
            "duration_ns": INT,
            "self_ns": INT,
            "id": INT,
            "parent": INT,
            "step": INT,
            "thread": INT,
            "device": SMALL_INT,
            "stream": INT,
            "task": INT,
            "blocks": INT,
            "unfinished": BOOL,
            "site": SMALL_INT,
        },
        when_old=WhenOld.REDUCED,
    ),
    "attributes": Table(columns={"client": INT, "id": INT, "attributes": TEXT}),
    "dumps": Table(
        columns={
            "client": INT,
            "call": INT,
            "name": TEXT,
            "step": INT,
            "device": SMALL_INT,
            "physical_device": TEXT,
            "time_ns": INT,
            "size_bytes": INT,
            "path": TEXT,
            "role": TEXT,
            "module": TEXT,
            "node": TEXT,
            "arguments": TEXT,
        }
    ),
    "tensors": Table(
        columns={
            "client": INT,
            "call": INT,
            "tensor": TEXT,
            "dtype": TEXT,
            "shape": INTS,
            "min": FLOAT,
            "max": FLOAT,
            "mean": FLOAT,
            "norm": FLOAT,
            "nan_count": INT,
            "inf_count": INT,
            "checksum": TEXT,
        }
    ),
    "facts": Table(
        columns={"client": INT, "name": TEXT, "value": TEXT},
        is_sent_as_rows=True,
        when_old=WhenOld.KEPT,
    ),
    "marks": Table(
        columns={
            "client": INT,
            "time_ns": INT,
            "step": INT,
            "device": SMALL_INT,
            "name": TEXT,
            "model": INT,
        },
        is_sent_as_rows=True,
    ),
    "memory": Table(
        columns={
            "client": INT,
            "time_ns": INT,
            "step": INT,
            "device": SMALL_INT,
            "component": TEXT,
            "size_bytes": INT,
        },
        is_sent_as_rows=True,
        when_old=WhenOld.REDUCED,
    ),
    "memory_room": Table(
        columns={
            "client": INT,
            "time_ns": INT,
            "step": INT,
            "device": SMALL_INT,
            "used_bytes": INT,
            "share_bytes": INT,
            "limit": TEXT,
            "limit_bytes": INT,
            "room_bytes": INT,
        },
        is_sent_as_rows=True,
    ),
    "memory_moments": Table(
        columns={
            "client": INT,
            "moment": INT,
            "kind": TEXT,
            "time_ns": INT,
            "step": INT,
            "device": SMALL_INT,
            "live_bytes": INT,
            "peak_bytes": INT,
            "reserved_bytes": INT,
            "batch_bytes": INT,
            "batch_shapes": TEXT,
            "gap": TEXT,
            "previous": INT,
            "totals": TEXT,
            "requested_bytes": INT,
            "free_bytes": INT,
            "site": SMALL_INT,
            "operator": TEXT,
            "shapes": TEXT,
        }
    ),
    "memory_totals": Table(
        columns={
            "client": INT,
            "moment": INT,
            "device": SMALL_INT,
            "site": SMALL_INT,
            "owner": SMALL_INT,
            "category": TEXT,
            "size_bytes": INT,
            "blocks": INT,
        }
    ),
    "memory_blocks": Table(
        columns={
            "client": INT,
            "moment": INT,
            "kind": TEXT,
            "device": SMALL_INT,
            "site": SMALL_INT,
            "owner": SMALL_INT,
            "category": TEXT,
            "size_bytes": INT,
            "blocks": INT,
            "address": INT,
            "made_ns": INT,
            "made_in_step": INT,
            "span": INT,
            "operator": TEXT,
            "tensor": TEXT,
            "shapes": TEXT,
        }
    ),
    "machine": Table(
        columns={
            "client": INT,
            "time_ns": INT,
            "duration_ns": INT,
            "used_ns": INT,
            "queued_ns": INT,
            "throttled_ns": INT,
            "stolen_ns": INT,
            "stopped_ns": INT,
            "disk_ns": INT,
            "major_faults": INT,
            "minor_faults": INT,
            "read_bytes": INT,
            "written_bytes": INT,
            "cores": INT,
            "others_ns": INT,
            "first_core": INT,
            "quota_millicores": INT,
        },
        is_sent_as_rows=True,
    ),
    "padding": Table(
        columns={
            "client": INT,
            "time_ns": INT,
            "step": INT,
            "source": TEXT,
            "sequences": INT,
            "width": INT,
            "longest": INT,
            "tokens": INT,
        },
        is_sent_as_rows=True,
        when_old=WhenOld.KEPT,
    ),
    "gpu_counters": Table(
        columns={
            "client": INT,
            "time_ns": INT,
            "duration_ns": INT,
            "uuid": TEXT,
            "gpu": SMALL_INT,
            "device": SMALL_INT,
            "name": TEXT,
            "utilisation_percent": INT,
            "memory_busy_percent": INT,
            "used_bytes": INT,
            "total_bytes": INT,
            "clock_mhz": INT,
            "max_clock_mhz": INT,
            "memory_clock_mhz": INT,
            "clock_reasons": INT,
            "power_watts": FLOAT,
            "limit_watts": FLOAT,
            "default_limit_watts": FLOAT,
            "celsius": INT,
            "ecc_errors": INT,
            "reports_xids": BOOL,
            "other_processes": INT,
            "other_bytes": INT,
            "other_percent": FLOAT,
            "other_pid": INT,
        },
        is_sent_as_rows=True,
    ),
    "gpu_errors": Table(
        columns={
            "client": INT,
            "time_ns": INT,
            "uuid": TEXT,
            "gpu": SMALL_INT,
            "device": SMALL_INT,
            "kind": TEXT,
            "xid": INT,
            "count": INT,
        },
        is_sent_as_rows=True,
        when_old=WhenOld.KEPT,
    ),
    "windows": Table(
        columns={"client": INT, "time_ns": INT, "step": INT, "duration_ns": INT},
        is_sent_as_rows=True,
    ),
    "traced": Table(
        columns={"client": INT, "time_ns": INT, "duration_ns": INT, "tracer": TEXT},
        is_sent_as_rows=True,
    ),
    "observed": Table(
        columns={"client": INT, "time_ns": INT, "duration_ns": INT, "device": SMALL_INT},
        is_sent_as_rows=True,
        when_old=WhenOld.KEPT,
    ),
    "recorded": Table(
        columns={"client": INT, "time_ns": INT, "step": INT, "duration_ns": INT, "reason": TEXT},
        is_sent_as_rows=True,
    ),
    "counters": Table(
        columns={"client": INT, "id": INT, "name": TEXT, "value": FLOAT}, is_sent_as_rows=True
    ),
    "samples": Table(
        columns={"client": INT, "time_ns": INT, "device": SMALL_INT, "name": TEXT, "value": FLOAT},
        is_sent_as_rows=True,
    ),
    "threads": Table(
        columns={"client": INT, "thread": INT, "name": TEXT},
        is_sent_as_rows=True,
        when_old=WhenOld.KEPT,
    ),
    "python_frames": Table(
        columns={
            "client": INT,
            "frame": INT,
            "file": TEXT,
            "line": INT,
            "function": TEXT,
            "class": TEXT,
        },
        is_sent_as_rows=True,
        when_old=WhenOld.KEPT,
    ),
    "python_stacks": Table(
        columns={"client": INT, "stack": INT, "caller": INT, "frame": INT},
        is_sent_as_rows=True,
        when_old=WhenOld.KEPT,
    ),
    "span_sites": Table(
        columns={"client": INT, "site": INT, "stack": INT, "modules": INT, "backward": BOOL},
        is_sent_as_rows=True,
        when_old=WhenOld.KEPT,
    ),
    "source_lines": Table(
        columns={"client": INT, "file": TEXT, "line": INT, "text": TEXT},
        is_sent_as_rows=True,
        when_old=WhenOld.KEPT,
    ),
    "python_samples": Table(
        columns={
            "client": INT,
            "time_ns": INT,
            "duration_ns": INT,
            "step": INT,
            "thread": INT,
            "stack": INT,
            "running": BOOL,
            "native": BOOL,
        },
        is_sent_as_rows=True,
    ),
    "torch_compiles": Table(
        columns={
            "client": INT,
            "time_ns": INT,
            "duration_ns": INT,
            "step": INT,
            "event": TEXT,
            "function": TEXT,
            "file": TEXT,
            "line": INT,
            "reason": TEXT,
        },
        is_sent_as_rows=True,
        when_old=WhenOld.KEPT,
    ),
    "fusions": Table(
        columns={
            "client": INT,
            "device": SMALL_INT,
            "model_name": TEXT,
            "model": INT,
            "name": TEXT,
            "originals": TEXTS,
            "input_bytes": INT,
            "output_bytes": INT,
            "weight_bytes": INT,
            "workspace_bytes": INT,
        },
        is_sent_as_rows=True,
        when_old=WhenOld.KEPT,
    ),
    "findings": Table(
        columns={
            "client": INT,
            "time_ns": INT,
            "step": INT,
            "value": TEXT,
            "cause": TEXT,
            "operator": TEXT,
            "module": TEXT,
            "node": TEXT,
            "forward_operator": TEXT,
            "source": TEXT,
            "detail": TEXT,
            "call": INT,
        },
        is_sent_as_rows=True,
        when_old=WhenOld.KEPT,
        is_an_alarm=True,
    ),
    "nan_origins": Table(
        columns={
            "client": INT,
            "time_ns": INT,
            "step": INT,
            "fate": TEXT,
            "value": TEXT,
            "cause": TEXT,
            "operator": TEXT,
            "module": TEXT,
            "node": TEXT,
            "source": TEXT,
            "own_source": TEXT,
            "reached": TEXT,
            "tensor": TEXT,
            "optimizer": TEXT,
            "reason": TEXT,
            "weight_growth": FLOAT,
            "batch": TEXT,
            "command": TEXT,
            "call": INT,
        },
        is_sent_as_rows=True,
        when_old=WhenOld.KEPT,
    ),
    "step_losses": Table(
        columns={"client": INT, "time_ns": INT, "step": INT, "loss": FLOAT, "rate": FLOAT},
        is_sent_as_rows=True,
    ),
    "gradient_norms": Table(
        columns={"client": INT, "time_ns": INT, "step": INT, "module": TEXT, "norm": FLOAT},
        is_sent_as_rows=True,
    ),
    "faults": Table(
        columns={
            "client": INT,
            "number": INT,
            "time_ns": INT,
            "step": INT,
            "kind": TEXT,
            "cause": TEXT,
            "details": TEXT,
        },
        when_old=WhenOld.KEPT,
        is_an_alarm=True,
    ),
    "folded": Table(
        columns={
            "rank": INT,
            "device": SMALL_INT,
            "label": INT,
            "measure": TEXT,
            "bucket": INT,
            "count": INT,
            "total_ns": INT,
            "self_ns": INT,
            "squares": FLOAT,
            "least_ns": INT,
            "most_ns": INT,
        },
        when_old=WhenOld.REDUCED,
    ),
    "warnings": Table(
        columns={"text": TEXT}, private_columns={"kind": TEXT}, when_old=WhenOld.KEPT
    ),
}

ROW_TABLES = tuple(name for name, table in TABLES.items() if table.is_sent_as_rows)
KEPT_TABLES = tuple(name for name, table in TABLES.items() if table.when_old is WhenOld.KEPT)
ALARM_TABLES = tuple(name for name, table in TABLES.items() if table.is_an_alarm)

# The numbers that a span may lack.
OPTIONAL_SPAN_COLUMNS = tuple(
    name
    for name in TABLES["spans"].columns
    if name not in ("client", "label", "start_ns", "duration_ns", "unfinished")
)

# After this many, each label is stored again when it is next used. So a flight recorder may forget
# those that were stored long before, and readers allow a row to repeat.
MAX_REMEMBERED_LABELS = 200_000
