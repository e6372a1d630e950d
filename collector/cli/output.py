"""Writes results to stdout or a file, and messages to stderr."""

import contextlib
import csv
import decimal
import json
import math
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from collector.errors import InputError
from collector.text.messages import say, screen_width
from collector.text.printable import spreadsheet_text

if TYPE_CHECKING:
    import pyarrow as pa

_BATCH_ROWS = 8192


def report_failures(failures: Mapping[str, object]) -> int:
    """Returns the exit status."""
    for name, error in failures.items():
        say(f"the table {name} failed: {error!r:.300}. The run may be damaged.")
    return 3 if failures else 0


@contextlib.contextmanager
def whole_or_absent(path: Path) -> Iterator[Path]:
    """A name to write under, which becomes `path` once the block has succeeded."""
    if path.exists() and not path.is_file() and not path.is_dir():
        yield path  # a pipe or a device
        return
    path = path.resolve()
    partial = path.with_name(f".{path.name[:200]}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make {path.parent}: {error.strerror}. Check the path.") from None
    try:
        yield partial
        partial.replace(path)
    finally:
        if partial.is_dir():
            shutil.rmtree(partial)
        partial.unlink(missing_ok=True)


def write_table(table: "pa.Table", output_format: str, stream: TextIO) -> None:
    if output_format == "text":
        from collector.analysis.text import table_lines

        stream.writelines(f"{line}\n" for line in table_lines(table, screen_width(stream)))
    elif output_format == "csv":
        writer = csv.writer(stream, lineterminator="\n")
        writer.writerow(map(_csv_cell, table.column_names))
        writer.writerows(map(_csv_cell, row) for row in _rows(table))
    else:
        stream.writelines(json_pieces(table))
        stream.write("\n")


def write_records(cls: type, records: Iterable[Any], output_format: str) -> None:
    """Instances of an attrs class, as a table on stdout."""
    from collector.analysis.data.cells import records_table

    write_table(records_table(cls, records), output_format, sys.stdout)


def json_pieces(value: Any) -> Iterator[str]:
    """JSON in which a table is a list of objects, and a decimal keeps all its digits."""
    if hasattr(value, "column_names"):
        keys = [f"{json.dumps(name)}: " for name in value.column_names]
        yield "["
        for index, row in enumerate(_rows(value)):
            cells = ", ".join(key + _json_cell(cell) for key, cell in zip(keys, row, strict=True))
            yield f"{',' if index else ''}\n  {{{cells}}}"
        yield "\n]"
    elif isinstance(value, dict):
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            yield f"{', ' if index else ''}{json.dumps(key)}: "
            yield from json_pieces(item)
        yield "}"
    else:
        yield _json_cell(value)


def _rows(table: "pa.Table") -> Iterator[tuple[Any, ...]]:
    for batch in table.to_batches(_BATCH_ROWS):
        yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)


def _json_cell(value: Any) -> str:
    if isinstance(value, decimal.Decimal):
        return format(value, "f")
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(str(value))  # JSON has no such numbers
    return json.dumps(value, default=str)


def _csv_cell(value: Any) -> Any:
    return spreadsheet_text(value) if isinstance(value, str) else value


def refuse_source(output: Path, sources: tuple[Path, ...]) -> None:
    """Raises InputError if `output` is a source, or one of any run's own files."""
    from collector.store.layout import owning_run

    if (run := owning_run(output)) is not None:
        raise InputError(f"{output} is among the files of the run {run}. Choose another name.")
    if any(output.exists() and source.exists() and output.samefile(source) for source in sources):
        raise InputError(f"{output} is one of the sources. Choose another name.")
