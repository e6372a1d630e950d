"""SQL over a dataset, by DuckDB. `docs/tables.md` lists the views."""

import contextlib
import itertools
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from collector.analysis.data.cells import INTEGER, TEXT, from_rows
from collector.analysis.data.columns import nullable
from collector.analysis.data.dataset import Dataset
from collector.analysis.lines.stacks import catalogs
from collector.analysis.tables.registry import ASSEMBLERS
from collector.errors import InputError
from collector.store.arrow_schemas import SCHEMAS, clients_table
from collector.vocabulary.stored_tables import OPTIONAL_SPAN_COLUMNS

_NUMBERS = ("duration_ns", *OPTIONAL_SPAN_COLUMNS)
_PRIVATE = ("clients", "labels", "spans")


def query(dataset: Dataset, sql: str) -> pa.Table:
    """Only the views that the statement names are built. Raises InputError."""
    try:
        import duckdb
    except ImportError:
        raise InputError(
            "`query` needs DuckDB. Install it with: pip install 'op-collector[sql]'"
        ) from None
    own = {name for folder in dataset.folders for name in folder.table_names()}
    stored = sorted((own | SCHEMAS.keys()) - set(_PRIVATE))
    words = set(re.findall(r"\w+", sql.lower()))
    with tempfile.TemporaryDirectory(prefix="collector-") as folder:
        settings: dict[str, Any] = {"autoinstall_known_extensions": False, "temp_directory": folder}
        with contextlib.closing(duckdb.connect(config=settings)) as database:
            for name in words & ASSEMBLERS.keys():
                database.register(name, ASSEMBLERS[name](dataset))
            for name in words.intersection(stored):
                table = dataset.table(name)
                has_process = name in SCHEMAS and "process" in table.column_names
                database.register(name, table.drop_columns(["process"] if has_process else []))
            database.register("clients", clients_table(dataset.clients))
            if "site_lines" in words:
                database.register("site_lines", _site_lines(dataset))
            if "spans" in words:
                _add_spans(database, dataset, Path(folder, "spans.parquet"))
            try:
                result = database.sql(sql)
                return pa.table({}) if result is None else pa.table(result.arrow())
            except duckdb.Error as error:
                views = ", ".join(["spans", "site_lines", "clients", *stored, *ASSEMBLERS])
                cause = " ".join(str(error).partition("\n\n")[0].split())
                remedy = f"The views are: {views}." if "Table with name" in cause else ""
                raise InputError(f"the SQL failed: {cause} {remedy}".strip()) from None


def _site_lines(dataset: Dataset) -> pa.Table:
    """Each site with the job's line and its innermost module, to be joined with spans."""
    rows = []
    for process, catalog in dataset.once(catalogs).items():
        for number, site in catalog.sites.items():
            line, module = site.stack.line, site.modules[-1].path if site.modules else None
            place = (*line, catalog.text(line)) if line else (None,) * 4
            rows.append((dataset.clients[process].client, number, *place, module, site.is_backward))
    columns = {"client": INTEGER, "site": INTEGER, "file": TEXT, "line": INTEGER, "function": TEXT}
    return from_rows(columns | {"text": TEXT, "module": TEXT, "backward": pa.bool_()}, rows)


def _add_spans(database: Any, dataset: Dataset, path: Path) -> None:
    """Through a file, so that a long run needs no more memory than a short one."""
    batches = _batches(dataset)
    with pq.ParquetWriter(path, (first := next(batches)).schema, compression="none") as writer:
        writer.write_table(first)
        for batch in batches:
            writer.write_table(batch)
    labels = dataset.labels.table.drop_columns(["label", "name_hash", "type_hash"])
    database.register("_labels", labels.append_column("label", pa.array(np.arange(len(labels)))))
    database.read_parquet(str(path)).create_view("_spans")
    database.execute(
        "CREATE VIEW spans AS SELECT * EXCLUDE (label) FROM _labels JOIN _spans USING (label)"
    )


def _batches(dataset: Dataset) -> Iterator[pa.Table]:
    ids = np.array([client.client for client in dataset.clients], np.int64)
    names = ("start_ns", *_NUMBERS)
    empty = dict.fromkeys(["client", "rank", "label", *names], np.empty(0, np.int64))
    empty["unfinished"] = np.empty(0, bool)
    for chunk in itertools.chain([empty], dataset.spans(names, unfinished=True)):
        columns = {name: chunk[name] for name in ("rank", "label", "start_ns", "unfinished")}
        columns |= {name: nullable(chunk[name]) for name in _NUMBERS}
        yield pa.table({"client": ids[chunk["client"]], **columns})
