"""Each kind of figure as HTML."""

from collections.abc import Iterator
from typing import Any
from xml.etree.ElementTree import Element

import pyarrow as pa

from collector.analysis.views.table_text import brief_cell, brief_title
from collector.report.elements import tag
from collector.report.figures import Chart, Figure, Listing, Table
from collector.text.units import flop_rate, rate, size

_BYTES = "(B)"
_TAB_COLUMNS = 4
_UNBROKEN_CHARS = 36  # a longer text may take several lines


def figure_html(figure: Figure, narrowing: str) -> Element:
    scope = tag("p", f"{figure.scope} {narrowing}".strip(), class_="scope")
    caption = tag("figcaption", tag("h3", figure.title), scope)
    if isinstance(figure, Chart):
        plot = tag("div", class_="plot", role="application", aria_label=figure.title, tabindex="0")
        return tag("figure", caption, plot, id=figure.key, class_="chart")
    if isinstance(figure, Listing):
        body = _scrolling(
            figure, tag("thead", _headings(figure.rows)), tag("tbody", *_lines(figure))
        )
        return tag("figure", caption, body, id=figure.key, class_="listing")
    assert isinstance(figure, Table)
    rows = (tag("tr", *_cells(row)) for row in figure.rows.to_pylist())
    body = _scrolling(figure, tag("thead", _headings(figure.rows)), tag("tbody", *rows))
    return tag("figure", caption, body, id=figure.key, class_="table")


def _scrolling(figure: Figure, *parts: Element) -> Element:
    region = {"role": "region", "aria_label": figure.title, "tabindex": "0"}
    return tag("div", tag("table", *parts), class_="scroll", **region)


def _headings(table: pa.Table) -> Element:
    headings = (
        tag(
            "th",
            brief_title(field.name).removesuffix(_BYTES).replace("TFLOP", "FLOP"),
            class_="text" if pa.types.is_string(field.type) else "number",
            scope="col",
        )
        for field in table.schema
    )
    return tag("tr", *headings)


def _lines(listing: Listing) -> Iterator[Element]:
    last = None
    for row in listing.rows.to_pylist():
        number, text = row["Line"], (row.pop("Source") or "").expandtabs(_TAB_COLUMNS)
        attributes = {}
        if number is not None:  # else it is another thread's time at the line before
            attributes["id"] = listing.anchor(number)
            attributes |= {"class_": "after-gap"} if last not in (None, number - 1) else {}
            last = number
        if share := row.get("Share(%)"):
            attributes["style"] = f"--share: {share:.1f}%"
        yield tag("tr", *_cells(row), tag("td", tag("code", text)), **attributes)


def _cells(row: dict[str, Any]) -> Iterator[Element]:
    for column, value in row.items():
        if isinstance(value, int | float):
            yield tag("td", _number(value, column), data_value=f"{value:.9g}")
        elif len(value or "") > _UNBROKEN_CHARS:
            yield tag("td", tag("div", value), class_="long")
        else:
            yield tag("td", value or "")


def _number(value: float, column: str) -> str:
    if column.endswith(_BYTES):
        return size(value)
    if column == "GB/s":
        return rate(value)
    if column == "Count" and isinstance(value, float):  # in the mean step
        return f"{value:,.2f}".rstrip("0").removesuffix(".")
    return flop_rate(value) if column == "TFLOP/s" else brief_cell(value, column)
