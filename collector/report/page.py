"""Makes the report: one HTML file that needs nothing else."""

import importlib.metadata
import importlib.resources
import json
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import attrs

from collector.analysis.reading.dataset import Dataset
from collector.report.content import Content, gather
from collector.report.elements import packed, raw, tag
from collector.report.figures import Chart
from collector.report.figures_html import figure_html
from collector.report.findings_html import findings_html
from collector.report.subject import Subject

MAX_BYTES = 5_000_000
SHRINK = 4  # by which tables and timelines get shorter, as long as the page is too large
_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:"
_SCRIPTS = (
    "theme.js",
    "controls.js",
    "plots.js",
    "series.js",
    "roofline.js",
    "bars_drawing.js",
    "bars_details.js",
    "bars.js",
    "tables.js",
    "start.js",
)
_KEYS = (
    "Click a bar to see what it is, and drag to zoom. By keyboard, the arrow keys move from bar to "
    "bar, Enter zooms to it, + and - zoom, Shift with an arrow moves the view, and 0 resets."
)


def make_page(dataset: Dataset) -> tuple[bytes, Content]:
    """No name is ever cut, so a run with very long names gets fewer rows and bars."""
    subject = Subject(dataset)
    while True:
        content = gather(subject)
        page = _render(content).encode()
        if len(page) < MAX_BYTES or subject.max_rows < SHRINK:
            return page, content
        rows, bars = subject.max_rows // SHRINK, subject.max_bars // SHRINK
        subject = attrs.evolve(subject, max_rows=rows, max_bars=bars)


def _render(content: Content) -> str:
    sections = {"findings": ("Findings", list(findings_html(content)))}
    charts: dict[str, object] = {}
    for key, title, figures in content.sections:
        own = {each.key: each.data for each in figures if isinstance(each, Chart)}
        has_bars = any(each["type"] == "bars" for each in own.values())
        parts = [tag("p", _KEYS, class_="help")] if has_bars else []
        sections[key] = title, parts + [figure_html(each, content.narrowing) for each in figures]
        charts |= own
    links = [tag("a", title, href=f"#{key}") for key, (title, _) in sections.items()]
    facts = " · ".join(filter(None, [*content.facts, content.narrowing]))
    body = tag(
        "body",
        tag("header", tag("h1", content.name), tag("p", facts)),
        tag("nav", tag("div", *links), tag("button", "Light or dark", id="theme")),
        tag(
            "main", *(tag("section", tag("h2", t), *own, id=k) for k, (t, own) in sections.items())
        ),
        tag("footer", _credits(has_charts=bool(charts))),
        packed("charts", json.dumps(charts, separators=(",", ":")).encode()),
        packed("plotly", _plotly() if charts else b""),
        raw("script", "\n".join(map(_asset, _SCRIPTS))),
    )
    page = tag("html", _head(content.name), body, lang="en")
    return f"<!doctype html>\n{ElementTree.tostring(page, 'unicode', 'html')}\n"


def _head(name: str) -> Element:
    return tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("link", rel="icon", href="data:,"),
        tag("title", f"{name}: collector report"),
        raw("style", _asset("report.css")),
    )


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


def _asset(name: str) -> str:
    return (importlib.resources.files(__package__) / "assets" / name).read_text("utf-8")
