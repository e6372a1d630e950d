"""The rules that make findings."""

from collections.abc import Callable, Iterator

from collector.analysis.findings.evidence import Evidence
from collector.analysis.findings.finding import Finding

# A text is something that could not be checked, with how it could be.
Results = Iterator[Finding | str]
Rule = Callable[[Evidence], Results]

RULES: list[Rule] = []


def rule(function: Rule) -> Rule:
    RULES.append(function)
    return function
