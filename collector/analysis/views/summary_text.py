"""The default summary for a person, and the shorter one with which `collector run` ends."""

import shlex
from collections.abc import Iterator, Sequence

import pyarrow.compute as pc

from collector.analysis.findings.finding import FAULT, LOSS, NAN
from collector.analysis.model.model import Model
from collector.analysis.reading.dataset import Dataset
from collector.analysis.views import breakdowns
from collector.analysis.views.breakdowns import Section
from collector.analysis.views.hottest_lines import hottest_lines, lines_table
from collector.analysis.views.summary import Summary, summary
from collector.analysis.views.table_text import DEFAULT_WIDTH, table_lines, wrapped
from collector.analysis.views.why import finding_lines
from collector.text.printable import printable
from collector.text.units import counted

SHOWN_FINDINGS = 3
FEW_ROWS = 3  # of a table that stands beside phases or lines


def summary_text(view: Summary, warnings: Sequence[str], width: int = DEFAULT_WIDTH) -> str:
    lines = [*_head(view, width), *wrapped(width, *view.remarks)]
    leading = [each for each in view.sections if each.key in (breakdowns.PHASES, "lines")]
    for section in view.sections:
        rows = FEW_ROWS if leading and section not in leading else None
        lines += ["", *_section_lines(section, rows, width)]
    return "\n".join([*lines, *[""] * bool(warnings), *_warning_lines(warnings)])


def ending_text(dataset: Dataset, warnings: Sequence[str], width: int) -> str:
    """The metrics, the findings, the phases, the user's own lines, and where to look next."""
    view, path = summary(dataset), shlex.quote(str(dataset.folders[0].path))
    lines = [*_head(view, width), *wrapped(width, *view.remarks[bool(view.facts["steps"]) :])]
    tables = [each for each in view.sections if each.key not in breakdowns.NAMES]
    if not view.failures:
        model = dataset.once(Model)
        if phases := breakdowns.phase_shares(model):
            lines += wrapped(width, f"Phases: {phases}.")
        own = [
            each for each in hottest_lines(model, only_the_users=True) if each.location.user_line
        ]
        tables = [Section("lines", "Your hottest lines", lines_table(own))] * bool(own) + tables
    for section in tables[:1]:
        lines += ["", *_section_lines(section, FEW_ROWS, width), ""]
    lines += _warning_lines(warnings)
    more = f"`collector why {path}`, or `summary` for tables and `report` for a page."
    return "\n".join([*lines, f"Next: {printable(more)}"])


def _head(view: Summary, width: int) -> Iterator[str]:
    facts = view.facts
    parts = [counted(facts["ranks"], "rank")] if facts["ranks"] > 1 else []
    if facts["processes"] > facts["ranks"]:
        parts.append(counted(facts["processes"], "process"))
    if facts["job"]:
        parts.insert(0, f"job {facts['job']:,} of {facts['jobs']:,}")
    elif (facts["launches"] or 0) > 1:
        parts.append(f"{facts['launches']:,} launches")
    parts += [counted(facts["steps"], "step")] if facts["steps"] else []
    has_only_lines = [section.key for section in view.sections] == ["lines"]
    for what in ("span", "dump"):
        sums = facts[f"{what}s"]
        if sums["recorded"] or (what == "span" and not has_only_lines):
            others = ", ".join(f"{sums[n]:,} {n}" for n in ("filtered", "dropped") if sums[n])
            stored = counted(sums["stored"], what) + " in all jobs" * bool(facts["job"])
            parts.append(stored + f" ({others})" * bool(others))
    yield f"{printable(facts['run'])}: {', '.join(parts or ['sampled'])}"
    yield from wrapped(width, view.headline)
    findings = [each for each in view.findings if each.kind != LOSS]  # a warning tells of that
    yield from finding_lines(findings[:SHOWN_FINDINGS], width, is_brief=True)
    if findings:
        more = f"{len(findings) - SHOWN_FINDINGS} more, " * (len(findings) > SHOWN_FINDINGS)
        own = dict.fromkeys(each.advice for each in findings if each.kind in (FAULT, NAN))
        yield " ".join([f"`collector why` has {more}the evidence and what to try.", *own])


def _section_lines(section: Section, rows: int | None, width: int) -> Iterator[str]:
    table = section.table[:rows]
    names = table[0]
    if section.key in (breakdowns.HOST, breakdowns.RECORDED):
        names = pc.replace_substring(names, breakdowns.OUTSIDE, breakdowns.OUTSIDE_IN_FULL)
    header, *lines = table_lines(table.set_column(0, section.title, names), width - 2, brief=True)
    # The first column's name is the section's title, and stands to the left of its rows.
    yield header.replace(section.title, f"{section.title}  ", 1)
    yield from (f"  {each}" for each in lines)


def _warning_lines(warnings: Sequence[str]) -> list[str]:
    return [f"warning: {printable(each)}" for each in warnings]
