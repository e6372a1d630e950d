"""Renders a report as one HTML file. Users' text is only ever an element's text, or JSON."""

import base64
import gzip
import importlib.metadata
import importlib.resources
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import attrs
import numpy as np
import pyarrow as pa

from collector.analysis.findings import finding as kinds
from collector.analysis.text import brief_cell, brief_title
from collector.report import series
from collector.report.content import TABLE_ROWS, Content
from collector.text.printable import printable, shortened
from collector.text.units import counted, duration
from collector.vocabulary.warnings import Loss

MAX_LINES, MAX_LINE_CHARS = 80, 400  # of one finding
_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:"
_SCRIPTS = ("theme.js", "charts.js", "bars.js", "tables.js", "start.js")
# The section that shows each kind of finding. The others' is the breakdown.
_SHOWN_IN = {kinds.SLOW_STEPS: "timeline", kinds.SLOWDOWN: "steps", kinds.SLOW_RANK: "steps"}
_SHOWN_IN |= {kinds.LEAK: "memory", kinds.FAULT: "", kinds.NAN: "", kinds.LOSS: ""}
_ZOOM_HELP = (
    "Drag to zoom, or click a bar. With a chart in focus, + and - zoom, the arrow keys move and 0 "
    "resets."
)


def render(content: Content) -> str:
    charts: list[dict[str, Any]] = []
    sections = {"findings": ("Findings", _findings(content))}
    for key, title, found in _charts(content):
        figures = [_figure(chart, len(charts) + at) for at, chart in enumerate(found)]
        charts += found
        if found:
            if found[0]["type"] == "bars":
                figures.insert(0, _tag("p", _ZOOM_HELP, class_="help"))
            sections[key] = title, figures
    if content.tables:
        sections["tables"] = "Tables", [_table(*each) for each in content.tables.items()]
    links = [_tag("a", title, href=f"#{key}") for key, (title, _) in sections.items()]
    head = _tag(
        "head",
        _tag("meta", charset="utf-8"),
        _tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        _tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        _tag("link", rel="icon", href="data:,"),
        _tag("title", f"{content.name}: collector report"),
        _raw("style", _asset("report.css")),
    )
    body = _tag(
        "body",
        _tag("header", _tag("h1", content.name), _tag("p", _facts(content))),
        _tag("nav", *links, _tag("button", "Light or dark", id="theme"), aria_label="Sections"),
        _tag(
            "main",
            *(_tag("section", _tag("h2", t), *own, id=k) for k, (t, own) in sections.items()),
        ),
        _tag("footer", _credits(has_charts=bool(charts))),
        _packed("charts", json.dumps(charts, separators=(",", ":")).encode()),
        _packed("plotly", _plotly() if charts else b""),
        _raw("script", "\n".join(map(_asset, _SCRIPTS))),
    )
    page = _tag("html", head, body, lang="en")
    return f"<!doctype html>\n{ElementTree.tostring(page, 'unicode', 'html')}\n"


def _facts(content: Content) -> str:
    lengths = content.steps["duration_ns"]
    facts = [counted(content.hosts, "host")] if content.hosts > 1 else []
    facts += [counted(content.ranks, "rank")] if content.ranks > 1 else []
    if len(lengths):
        facts.append(counted(len(np.unique(content.steps["step"])), "step"))
        facts.append(f"median step {duration(float(np.median(lengths)))}")
    facts += [
        counted(content.spans.stored, "span"),
        *(["still being recorded"] if content.is_live else []),
    ]
    return " · ".join(facts)


def _findings(content: Content) -> list[Element]:
    def item(level: str, *parts: Element | str) -> Element:
        return _tag("li", _tag("span", level), _tag("div", *parts), class_=level)

    view, items = content.explanation, []
    for each in view.answer.findings if view else ():
        section = _SHOWN_IN.get(each.kind, "breakdown")
        link = [_tag("a", "Show", href=f"#{section}")] if section else []
        parts = [_tag("strong", each.text), _tag("p", f"{each.advice} ", *link)]
        if each.evidence:
            parts.append(lines := _tag("pre", tabindex="0"))
            lines.text = "\n".join(printable(n[:MAX_LINE_CHARS]) for n in each.evidence[:MAX_LINES])
        items.append(item("error" if each.kind in (kinds.FAULT, kinds.NAN) else "warning", *parts))
    if view and not items:
        items.append(item("fine" if view.answer.scope else "note", view.answer.verdict))
    for name, error in content.failures.items():
        items.append(item("warning", f"The part {name!r} could not be made: {error!r:.300}"))
    notes = [kinds.sentence(each) for each in content.warnings if not isinstance(each, Loss)]
    if view:
        hardware = view.hardware.sentences() if view.hardware else ()
        notes = [" ".join([*hardware, view.answer.scope]).strip(), *notes]
    items += [item("note", each) for each in notes if each]
    if view and view.not_checked:
        items.append(
            item("note", _tag("strong", "Not checked"), *(_tag("p", n) for n in view.not_checked))
        )
    return [_tag("ul", *items)]


def _charts(content: Content) -> Iterator[tuple[str, str, list[dict[str, Any]]]]:
    yield "steps", "Step time", list(filter(None, [series.step_chart(content.steps)]))
    yield (
        "breakdown",
        "Breakdown",
        list(series.breakdown_charts(content.times, content.breakdown)),
    )
    for key, title, views in (
        ("flame", "Flame view", content.flames),
        ("timeline", "Timeline", content.timelines),
    ):
        yield key, title, [{"type": "bars", **attrs.asdict(each, recurse=False)} for each in views]
    memory = series.memory_chart(content.memory, content.first_ns)
    yield "memory", "Memory", list(filter(None, [memory]))


def _figure(chart: dict[str, Any], number: int) -> Element:
    is_plain = chart["title"] in ("Step time", "Memory")
    caption = [] if is_plain else [_tag("h3", chart["title"]), _tag("p", chart.get("caption", ""))]
    plot = _tag("div", class_="plot", role="img", aria_label=chart["title"])
    return _tag("figure", _tag("figcaption", *caption), plot, data_chart=str(number))


def _table(title: str, table: pa.Table) -> Element:
    classes = ["text" if pa.types.is_string(column.type) else "number" for column in table.columns]
    head = [
        _tag("th", _tag("button", brief_title(name)), class_=kind, scope="col")
        for name, kind in zip(table.column_names, classes, strict=True)
    ]
    rows = [
        _tag("tr", *(_cell(name, value) for name, value in row.items()))
        for row in table.to_pylist()
    ]
    search = _tag("input", type="search", placeholder="Search", aria_label=f"Search {title}")
    note = f"The largest {TABLE_ROWS}." if len(table) == TABLE_ROWS else ""
    whole = _tag("table", _tag("thead", _tag("tr", *head)), _tag("tbody", *rows))
    return _tag(
        "figure",
        _tag("figcaption", _tag("h3", title), _tag("p", note), _tag("output"), search),
        _tag("div", whole, class_="scroll", tabindex="0", role="region", aria_label=title),
        class_="table",
    )


def _cell(column: str, value: Any) -> Element:
    if isinstance(value, int | float):
        return _tag("td", brief_cell(value, column), data_value=repr(value))
    return _tag("td", shortened(value or ""))


def _credits(*, has_charts: bool) -> str:
    text = f"Made by collector {importlib.metadata.version('op-collector')}."
    return text + (
        " Charts by plotly.js, copyright Plotly, Inc., under the MIT licence." if has_charts else ""
    )


def _plotly() -> bytes:
    """The library as its Python package ships it, after that package's licence."""
    package = importlib.metadata.distribution("plotly")
    licence = package.read_text("licenses/LICENSE.txt") or package.read_text("LICENSE.txt") or ""
    script = Path(str(package.locate_file("plotly/package_data/plotly.min.js"))).read_bytes()
    return f"/*\n{licence}*/\n".encode() + script


def _packed(name: str, data: bytes) -> Element:
    """In base64 no text can end the element, and gzip makes the page a third of the size."""
    text = base64.b64encode(gzip.compress(data, 6, mtime=0)).decode()
    return _raw("script", text, id=name, type="application/gzip")


def _asset(name: str) -> str:
    return (importlib.resources.files(__package__) / "assets" / name).read_text("utf-8")


def _raw(name: str, text: str, **attributes: str) -> Element:
    element = Element(name, attributes)
    element.text = text
    return element


def _tag(name: str, /, *children: Element | str, **attributes: str) -> Element:
    """Only the first child may be text."""
    spelled = {key.rstrip("_").replace("_", "-"): printable(v) for key, v in attributes.items()}
    element = Element(name, spelled)
    for child in children:
        if isinstance(child, str):
            element.text = printable(child)
        else:
            element.append(child)
    return element
