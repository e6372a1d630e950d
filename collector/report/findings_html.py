"""The report's first section: what `collector why` says, with links to the evidence."""

import re
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from collector.analysis.findings import finding as kinds
from collector.analysis.findings.finding import Finding
from collector.analysis.views.hardware import hardware_sentences
from collector.analysis.views.savings import nearness_sentences, saving_text
from collector.analysis.views.why import Explanation
from collector.report.content import Content
from collector.report.elements import tag
from collector.report.links import Link
from collector.text.printable import printable
from collector.vocabulary.kinds import MAX_NAME_CHARS
from collector.vocabulary.warnings import Loss

MAX_LINE_CHARS = MAX_NAME_CHARS + 400  # room for a sentence around the longest name


def findings_html(content: Content) -> Iterator[Element]:
    view, items = content.explanation, []
    if view:
        pairs = zip(view.answer.findings, content.links, strict=True)
        items = [_finding(number, *pair) for number, pair in enumerate(pairs, 1)]
    if view and not items:
        items = [_item("fine" if view.scope else "note", "", view.verdict)]
    for name, error in content.failures.items():
        items.append(_item("warning", "", f"The part {name!r} could not be made: {error!r:.300}"))
    if view and view.headline:
        yield tag("p", tag("strong", view.headline))
    yield tag("ul", *items, class_="findings")
    if view and view.scope:
        yield tag("p", " ".join([view.scope, *view.own_cost_sentences]), class_="covers")
    lists = _lists(view) if view else {}
    lists["Warnings"] = [kinds.sentence(n) for n in content.warnings if not isinstance(n, Loss)]
    columns = (
        tag(
            "div",
            tag("h3", title),
            tag("ul", *(tag("li", *_with_code(each)) for each in sentences)),
        )
        for title, sentences in lists.items()
        if sentences
    )
    yield tag("div", *columns, class_="notes")


def _lists(view: Explanation) -> dict[str, list[str]]:
    hardware = [*hardware_sentences(view.hardware), *nearness_sentences(view.roofline)]
    return {"Not checked": view.not_checked, "Where the time goes": [*view.time, *hardware]}


def _finding(number: int, finding: Finding, links: list[Link]) -> Element:
    parts = [tag("strong", finding.text)]
    if finding.saving:
        parts.insert(0, tag("span", saving_text(finding.saving), class_="saving"))
    if finding.evidence:
        lines = (printable(each[:MAX_LINE_CHARS]) for each in finding.evidence)
        if finding.kind == kinds.FAULT:  # its lines are aligned, as a traceback's are
            parts.append(block := tag("pre", tabindex="0"))
            block.text = "\n".join(lines)
        else:
            parts += [tag("p", each) for each in lines]
    if finding.advice:
        parts.append(tag("p", *_with_code(f"Try: {finding.advice}")))
    if links:
        anchors = (tag("a", each.text, href=f"#{each.anchor}") for each in links)
        parts.append(tag("p", "See:", *anchors, class_="links"))
    level = "error" if finding.kind in (kinds.FAULT, kinds.DEVICE_ERROR, kinds.NAN) else "warning"
    return _item(level, f"{number}.", *parts)


def _with_code(sentence: str) -> Iterator[Element | str]:
    """A command stands between backticks, for the terminal."""
    for at, piece in enumerate(re.split(r"`([^`]+)`", sentence)):
        yield tag("code", piece) if at % 2 else piece


def _item(level: str, number: str, *parts: Element | str) -> Element:
    return tag("li", tag("span", number), tag("div", *parts), class_=level)
