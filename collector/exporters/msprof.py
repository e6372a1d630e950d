"""msprof's folder, with the vendor's columns and its ways of writing them."""

import json
import re
import time
from pathlib import Path
from typing import Any

import pyarrow as pa

from collector.analysis.data.dataset import Dataset
from collector.analysis.tables.registry import build
from collector.exporters.timeline import write_msprof_timeline
from collector.text.printable import spreadsheet_text

SLICE_ROWS = 1_000_000
TABLES = (
    "op_summary",
    "op_statistic",
    "communication_statistic",
    "api_statistic",
    "task_time",
    "step_trace",
    "fusion_op",
    "npu_mem",
    "npu_module_mem",
)
_NO_MODEL = "4294967295"


def write_msprof(dataset: Dataset, folder: Path) -> dict[str, Exception]:
    """The vendor's tables have no rank, so several ranks get a folder each. Returns what failed."""
    ranks = sorted({client.rank for client in dataset.clients})
    stamp, failures = time.strftime("%Y%m%d%H%M%S"), {}
    for rank in ranks:
        own = dataset.narrowed(ranks=((rank, rank),))
        root = folder / f"rank{rank}" if len(ranks) > 1 else folder
        (output := root / "mindstudio_profiler_output").mkdir(parents=True)
        (root / f"profiler_info_{rank}.json").write_text(json.dumps({"rank_id": rank}) + "\n")
        for name, table in build(own, TABLES).items():
            if isinstance(table, Exception):
                failures[name] = table
                continue
            table = table.select(range(table.column_names.index("Rank")))  # ours start there
            for at in range(0, len(table), SLICE_ROWS):
                piece = f"_slice_{at // SLICE_ROWS}" if len(table) > SLICE_ROWS else ""
                _write(table[at : at + SLICE_ROWS], name, output / f"{name}{piece}_{stamp}.csv")
        with open(output / f"msprof_{stamp}.json", "w", encoding="utf-8") as file:
            write_msprof_timeline(own, file)
    return failures


def _write(table: pa.Table, name: str, path: Path) -> None:
    titles = [re.sub(r"^(Reduce \w+) [0-9]+", r"\1", title) for title in table.column_names]
    with open(path, "w", encoding="utf-8", newline="") as file:
        file.write(",".join(map(_quoted, titles)) + "\n")
        for batch in table.to_batches(8192):
            columns = [
                [_cell(value, title, name, at) for value in column.to_pylist()]
                for at, (title, column) in enumerate(zip(titles, batch.columns, strict=True))
            ]
            file.writelines(",".join(row) + "\n" for row in zip(*columns, strict=True))


def _cell(value: Any, title: str, table: str, column: int) -> str:
    if value is None:
        return _NO_MODEL if title == "Model ID" else "N/A"
    if isinstance(value, str):
        return _quoted(f'"{value}"' if title.endswith("Shapes") else value)
    if isinstance(value, int):
        return str(value)
    if not isinstance(value, float):
        return f"{value:.3f}\t"  # the tab keeps a spreadsheet from rounding it
    is_counter = table == "op_summary" and column > 20
    if is_counter:
        return repr(value).removesuffix(".0")
    if title.endswith("(us)") and not table.endswith("statistic"):
        return f"{value:.3f}"
    return f"{value:.3f}".rstrip("0").removesuffix(".")


def _quoted(text: str) -> str:
    text = spreadsheet_text(text)
    return '"{}"'.format(text.replace('"', '""')) if '"' in text or "," in text else text
