"""Results as text for a person. Users' names never reach a terminal raw."""

import decimal
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from collector.text.printable import printable
from collector.text.units import duration

DEFAULT_WIDTH = 100
MISSING = "N/A"
_MIN_NAME_WIDTH = 24
_MAX_PADDED_WIDTH = 80  # with no width to keep to, a longer name just sticks out


def table_lines(table: pa.Table, width: int | None, *, brief: bool = False) -> Iterator[str]:
    """Aligned lines. With a `width`, long texts are shortened. `brief` rounds, and adds units."""
    columns, is_text = [], []
    for name, column in zip(table.column_names, table.columns, strict=True):
        title, cell = (brief_title(name), brief_cell) if brief else (name, _cell)
        columns.append([printable(title), *(cell(value, name) for value in column.to_pylist())])
        is_text.append(pa.types.is_string(column.type) or pa.types.is_list(column.type))
    widths = [max(map(_cells_wide, cells)) for cells in columns]
    if width is None:
        widths = [min(each, _MAX_PADDED_WIDTH) for each in widths]
    else:
        while (excess := sum(widths) + 2 * (len(widths) - 1) - width) > 0:
            widest = max(range(len(widths)), key=lambda at: widths[at] * is_text[at])
            if not is_text[widest] or widths[widest] <= _MIN_NAME_WIDTH:
                break
            widths[widest] = max(_MIN_NAME_WIDTH, widths[widest] - (excess + 1) // 2)
            columns[widest] = [_shortened(cell, widths[widest]) for cell in columns[widest]]
    for cells in zip(*columns, strict=True):
        pads = (" " * (each - _cells_wide(cell)) for cell, each in zip(cells, widths, strict=True))
        padded = zip(cells, pads, is_text, strict=True)
        yield "  ".join(cell + pad if left else pad + cell for cell, pad, left in padded).rstrip()


def _cell(value: Any, column: str) -> str:
    if value is None:
        return MISSING
    if isinstance(value, float | decimal.Decimal):
        return f"{value:.3f}" if column.endswith(")") or column == "Variance" else f"{value:.6g}"
    return printable(str(value))


def brief_title(column: str) -> str:
    return re.sub(r"\((us|%)\)$", "", column)


def brief_cell(value: Any, column: str) -> str:
    """Rounded, and with the unit that `brief_title` leaves out."""
    if value is None:
        return "-"
    if column.endswith("(us)"):
        return duration(float(value) * 1000)
    if column.endswith("(%)"):
        return f"{value:.1f}%"
    return f"{value:,}" if column == "Count" else _cell(value, column)


def _cells_wide(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len  # only here: it is slow to import

    return cell_len(text)


def _shortened(text: str, width: int) -> str:
    if _cells_wide(text) <= width:
        return text
    text = text[: width - 1]
    while _cells_wide(text) >= width:
        text = text[:-1]
    return f"{text}…"
