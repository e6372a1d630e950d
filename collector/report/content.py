"""Everything that a report shows, computed side by side."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

import attrs
import numpy as np

from collector.analysis.caveats import lost_data
from collector.analysis.reading.dataset import Dataset
from collector.analysis.tables.registry import side_by_side
from collector.analysis.views.why import Explanation, explain
from collector.report.figures import Figure
from collector.report.links import Link, links
from collector.report.subject import Subject
from collector.report.views import (
    flame,
    gpus,
    losses,
    memory,
    ranks,
    roofline,
    source,
    steps,
    tables,
    timeline,
)
from collector.text.units import counted

View = Callable[[Subject], Iterator[Figure]]

# The sections after the findings, in order, by their anchors.
VIEWS: dict[str, tuple[str, View]] = {
    "steps": ("Steps", steps.steps),
    "ranks": ("Ranks", ranks.ranks),
    "roofline": ("Roofline", roofline.roofline),
    "source": ("Source", source.source),
    "memory": ("Memory", memory.memory),
    "gpus": ("GPUs", gpus.gpus),
    "numbers": ("Numbers", losses.losses),
    "timeline": ("Timelines", timeline.timelines),
    "flame": ("Flame view", flame.flames),
    "modules": ("Modules", tables.modules),
    "operators": ("Operators", tables.operators),
    "kernels": ("Kernels", tables.kernels),
    "more": ("More tables", tables.others),
}


class Section(NamedTuple):
    """One view's figures."""

    key: str
    title: str
    figures: list[Figure]


@attrs.frozen(kw_only=True)
class Content:
    """What the page shows. A part that could not be made is absent, and is in `failures`."""

    name: str
    facts: list[str]
    narrowing: str
    explanation: Explanation | None
    links: list[list[Link]]  # for each finding
    sections: list[Section]
    warnings: list[str]
    failures: dict[str, Exception]


def gather(subject: Subject) -> Content:
    dataset = subject.dataset
    jobs = {key: functools.partial(_figures, view, subject) for key, (_, view) in VIEWS.items()}
    results = side_by_side(dataset, {"findings": operator.methodcaller("once", explain), **jobs})
    failures = {name: each for name, each in results.items() if isinstance(each, Exception)}
    made = {name: each for name, each in results.items() if name not in failures}
    sections = [
        Section(key, title, made[key]) for key, (title, _) in VIEWS.items() if made.get(key)
    ]
    figures = [figure for each in sections for figure in each.figures]
    explanation: Explanation | None = made.get("findings")
    findings = explanation.answer.findings if explanation else []
    return Content(
        name=dataset.name,
        facts=list(_facts(subject)),
        narrowing=subject.narrowing,
        explanation=explanation,
        links=[links(subject, each, figures) for each in findings],
        sections=sections,
        warnings=lost_data.warnings(dataset),
        failures=failures | (explanation.answer.failures if explanation else {}),
    )


def _figures(view: View, subject: Subject, _: Dataset) -> list[Figure]:
    return list(view(subject))


def _facts(subject: Subject) -> Iterator[str]:
    dataset = subject.dataset
    if (hosts := len({client.host for client in dataset.clients})) > 1:
        yield counted(hosts, "host")
    if len(subject.ranks) > 1:
        yield counted(len(subject.ranks), "rank")
    if count := len(np.unique(subject.steps["step"])):
        yield counted(count, "step")
    spans = counted(lost_data.counts(dataset.clients, "spans").stored, "span")
    if subject.ranks:
        yield spans + " in all steps" * bool(subject.narrowing)
    if any("live" in folder.part_states for folder in dataset.folders):
        yield "still being recorded"
