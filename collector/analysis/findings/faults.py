"""Finds the crashes, exceptions and hangs."""

from collections.abc import Iterator

from collector.analysis.faults.text import detail_lines, headline
from collector.analysis.findings.evidence import Evidence
from collector.analysis.findings.registry import (
    ERROR,
    WARNING,
    Finding,
    rule,
    sentence,
)

MAX_FAULTS = 5


@rule(order=10)
def faults(run: Evidence) -> Iterator[Finding]:
    for report in run.faults[:MAX_FAULTS]:
        level = WARNING if report.get("recovered") else ERROR
        innermost = [each["spans"][-1]["name"] for each in report.get("threads", ())]
        evidence = f"It was in {', '.join(innermost[:3])}." if innermost else ""
        yield Finding(level, sentence(headline(report)), evidence, "", list(detail_lines(report)))
    if (more := len(run.faults) - MAX_FAULTS) > 0:
        yield Finding(ERROR, f"There were {more:,} more faults.", "`collector faults` has them.")
