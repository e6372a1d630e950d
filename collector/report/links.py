"""Leads from each finding to the figures that show its evidence."""

from collections.abc import Iterable
from typing import NamedTuple

from collector.analysis.faults.reports import fault_reports
from collector.analysis.findings import finding as kinds
from collector.analysis.findings.finding import Finding
from collector.analysis.memory.words import short
from collector.report.figures import Figure, Listing
from collector.report.subject import Subject
from collector.report.views import (
    gpus,
    losses,
    memory,
    ranks,
    roofline,
    steps,
    tables,
    timeline_choice,
)
from collector.report.views.source import place_of
from collector.report.views.timeline_choice import TYPICAL
from collector.vocabulary.activities import Activity

MAX_LINKS = 3
_LOSS = (losses.LOSS, losses.GRADIENTS)
_PHASES = (steps.MEAN_STEP, steps.PHASES)
_OF_OPERATORS = (
    *(kinds.PRECISION, kinds.ATTENTION, kinds.FUSION, kinds.ALIGNMENT),
    *(kinds.OPTIMIZER, kinds.LAYOUT, kinds.SLOW_KERNEL),
)
# The figures for each kind of finding, the best first. A run may lack any of them.
_SHOWN_IN: dict[str, tuple[str, ...]] = {
    kinds.FAULT: (),
    kinds.LOSS: (),
    kinds.NAN: _LOSS,
    kinds.SPIKE: _LOSS,
    kinds.DIVERGENCE: _LOSS,
    kinds.LEAK: (memory.TENSORS, memory.LEAKS),
    kinds.SLOW_STEPS: (steps.STEP_TIME,),
    kinds.SLOWDOWN: (steps.STEP_TIME, steps.PHASES),
    kinds.SLOW_RANK: (ranks.LATENESS, ranks.RANK_TABLE, TYPICAL),
    kinds.IDLE: (steps.IDLE, steps.ON_DEVICE, TYPICAL),
    kinds.THROTTLING: (gpus.CLOCK, gpus.TABLE),
    kinds.SHARED_DEVICE: (gpus.UTILISATION, gpus.TABLE),
    kinds.DEVICE_ERROR: (gpus.TABLE,),
    Activity.COMMUNICATION: (steps.MEAN_STEP, ranks.RANK_TABLE, tables.COLLECTIVES),
    kinds.RESTART: (tables.ATTEMPTS,),
    kinds.COPY: (steps.MEAN_STEP, steps.ON_DEVICE, TYPICAL),
    kinds.ALLOCATOR: (TYPICAL, steps.IDLE, memory.TENSORS),
    **dict.fromkeys(_OF_OPERATORS, (roofline.PLOT, roofline.BY_OPERATOR)),
    Activity.GARBAGE_COLLECTION: (steps.MEAN_STEP, steps.ON_HOST),
    Activity.COMPILATION: (tables.COMPILATIONS, steps.STEP_TIME),
    Activity.DATA: _PHASES,
    Activity.CHECKPOINT: (*_PHASES, ranks.RANK_TABLE),
    Activity.EVALUATION: (*_PHASES, ranks.RANK_TABLE),
    Activity.WAITING: (TYPICAL,),
    Activity.MACHINE: (steps.STEP_TIME,),
    Activity.TINY_OPERATORS: (steps.SMALL_WORK, tables.BY_NAME, TYPICAL),
    Activity.PYTHON: (steps.SMALL_WORK, steps.ON_HOST, TYPICAL),
}
_OTHERS = (steps.ON_HOST, TYPICAL)
# These find time at a line, so the line is their best evidence.
_AT_A_LINE = (
    Activity.PYTHON,
    Activity.NATIVE,
    Activity.WAITING,
    Activity.UNSPLIT,
    Activity.IMPORTS,
)


class Link(NamedTuple):
    """A link within the page."""

    text: str
    anchor: str


def links(subject: Subject, finding: Finding, figures: Iterable[Figure]) -> list[Link]:
    by_key = {each.key: each for each in figures}
    keys = [timeline_choice.key_of(subject, finding), *_SHOWN_IN.get(finding.kind, _OTHERS)]
    if finding.kind == kinds.LEAK and memory.LEAKS not in by_key:  # it is not of tensors
        keys = [memory.RESIDENT]
    if finding.kind == kinds.FAULT:
        keys += [] if finding.steps else [TYPICAL]
        keys += [memory.HOLDERS, memory.TENSORS] if _ran_out_of_memory(subject) else []
    shown = [Link(by_key[key].title, key) for key in keys if key in by_key][:MAX_LINKS]
    # The source has figures only of the chosen ranks.
    is_chosen = not finding.ranks or any(rank in subject.ranks for rank in finding.ranks)
    places = dict.fromkeys([finding.where, finding.user_where]) if is_chosen else ()
    line = [link for where in places for link in _to_the_line(where, by_key.values())]
    return line + shown if finding.kind in _AT_A_LINE else shown + line


def _ran_out_of_memory(subject: Subject) -> bool:
    autopsies = (each.get("autopsy") for each in subject.dataset.once(fault_reports))
    return any(each and (each["ran_out"] or each["leaks"]) for each in autopsies)


def _to_the_line(where: str | None, figures: Iterable[Figure]) -> list[Link]:
    file, number = place_of(where) or (None, 0)
    listings = (each for each in figures if isinstance(each, Listing) and each.file == file)
    return [
        Link(short(where), each.anchor(number))
        for each in listings
        if number in each.rows["Line"].to_pylist()
    ]
