"""Turns finished log files into Parquet, also those that a killed service left.

A log file is the truth for as long as it exists. It is removed only once its Parquet files are
synced, so sealing can be cut off anywhere and done again.
"""

import fcntl
import json
import os
import shutil
from pathlib import Path

import pyarrow as pa

from collector.store import layout, log

# Measured on real traces: about 6 bytes a span, at a fraction of dictionary encoding's time.
_SPAN_ENCODINGS = {
    "client": "DELTA_BINARY_PACKED",
    "label": "PLAIN",
    "start_ns": "DELTA_BINARY_PACKED",
    "duration_ns": "BYTE_STREAM_SPLIT",
    "self_ns": "BYTE_STREAM_SPLIT",
    "id": "DELTA_BINARY_PACKED",
    "parent": "DELTA_BINARY_PACKED",
    "step": "DELTA_BINARY_PACKED",
    "thread": "DELTA_BINARY_PACKED",
    "device": "DELTA_BINARY_PACKED",
    "stream": "DELTA_BINARY_PACKED",
    "task": "DELTA_BINARY_PACKED",
    "blocks": "DELTA_BINARY_PACKED",
}
_SPAN_OPTIONS = {
    "use_dictionary": False,
    "column_encoding": _SPAN_ENCODINGS,
    "write_statistics": ["start_ns", "step"],
    "write_batch_size": 16_384,
}


def read_log(path: Path) -> pa.Buffer:
    with pa.OSFile(os.fsencode(path)) as file:
        return file.read_buffer()


def _texts(table: pa.Table) -> list[str]:
    return [field.name for field in table.schema if pa.types.is_string(field.type)]


def seal(part: Path, segment: int) -> int:
    """Seals one log file. Returns the change in the part's size."""
    import pyarrow.parquet as pq  # only here: a trace that is read once needs none

    source = layout.log_path(part, segment)
    data = read_log(source)
    contents = log.decode(data)
    written = 0
    for name, table in contents.tables.items():
        target = layout.table_path(part, name, segment)
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary = part / layout.PARTIAL / f"{name}-{target.name}"
        options = _SPAN_OPTIONS if name == "spans" else {"use_dictionary": _texts(table)}
        with pa.OSFile(os.fsencode(temporary), "wb") as file:
            pq.write_table(table, file, compression="zstd", compression_level=1, **options)
        written += temporary.stat().st_size
        layout.sync_path(temporary)
        temporary.replace(target)
        layout.sync_path(target.parent)
    layout.sync_path(part / layout.TABLES)
    if contents.valid_bytes < len(data):
        # What cannot be read is set aside, never thrown away.
        torn = source.with_suffix(".torn")
        written += torn.write_bytes(data[contents.valid_bytes :])
    source.unlink()
    return written - len(data)


def finish(part: Path, state: str) -> None:
    """Seals every log of a part that its writer has left, and marks it closed or recovered."""
    for path in sorted((part / layout.LOG).glob("*.log")):
        seal(part, int(path.stem))
    shutil.rmtree(part / layout.PARTIAL, ignore_errors=True)
    set_state(part, state)


def set_state(part: Path, state: str) -> None:
    info = json.loads((part / layout.PART_INFO).read_bytes())
    layout.write_json(part / layout.PART_INFO, {**info, "state": state})


def recover(run: Path) -> int:
    """Finishes the parts of a run whose service died. Returns how many there were."""
    layout.read_manifest(run)
    recovered = 0
    for part in layout.part_folders(run):
        if part_state(part) != "crashed":
            continue
        with open(part / layout.LOCK, "ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                continue  # another service is recovering it
            (part / layout.PARTIAL).mkdir(exist_ok=True)
            finish(part, "recovered")
            recovered += 1
    return recovered


def part_state(part: Path) -> str:
    """live, closed, crashed or recovered. A part is live while its service holds the lock."""
    try:
        with open(part / layout.LOCK, "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        is_locked = True
    except OSError:
        is_locked = False  # copied without its empty lock file, or on a file system with no locks
    else:
        is_locked = False
    try:
        state = str(json.loads((part / layout.PART_INFO).read_bytes())["state"])
    except (ValueError, TypeError, KeyError):
        return "recovered"  # readable as it is, and nothing should write to it
    return state if state != "open" else "live" if is_locked else "crashed"
