"""A finding, and the rules that make them."""

from collections.abc import Callable, Iterator

import attrs

from collector.analysis.findings.evidence import Evidence

ERROR, WARNING, NOTE = "error", "warning", "note"
LEVELS = (ERROR, WARNING, NOTE)  # the gravest first
NOTABLE_SHARE = 0.1  # of a step: for a wait, for communication, and for a rank's extra work


@attrs.frozen
class Finding:
    """One thing that a reader should know about a run."""

    level: str
    headline: str
    evidence: str
    section: str = ""  # of the report, that shows it
    lines: list[str] = attrs.field(factory=list)


Rule = Callable[[Evidence], Iterator[Finding]]

RULES: dict[Rule, int] = {}


def rule(*, order: int) -> Callable[[Rule], Rule]:
    """Registers a function. Among findings of one level, those of a lower `order` come first."""

    def register(function: Rule) -> Rule:
        RULES[function] = order
        return function

    return register


def findings(evidence: Evidence) -> list[Finding]:
    """What all the rules find, the gravest first."""
    found = [
        each for function in sorted(RULES, key=RULES.__getitem__) for each in function(evidence)
    ]
    return sorted(found, key=lambda each: LEVELS.index(each.level))


def sentence(text: str) -> str:
    """A message, with a capital letter and a full stop."""
    is_word = text.partition(" ")[0].isalpha()  # and not a file's name
    return (text[:1].upper() + text[1:] if is_word else text).removesuffix(".") + "."
