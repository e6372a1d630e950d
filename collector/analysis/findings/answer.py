"""Runs the rules. The terminal, JSON, Python, events and the page only show what this gives."""

import attrs

from collector.analysis.findings.finding import Finding, ranked
from collector.analysis.findings.registry import RULES
from collector.analysis.model.model import Model
from collector.analysis.model.savings import partly
from collector.analysis.reading.dataset import Dataset


@attrs.frozen(kw_only=True)
class Answer:
    """A run's findings, ranked, and what could not be checked."""

    findings: list[Finding]
    not_checked: list[str]
    failures: dict[str, Exception]  # of rules, by their names


def answer(dataset: Dataset) -> Answer:
    """Ask through `dataset.once`."""
    return dataset.apply(_answer)


def _answer(dataset: Dataset) -> Answer:
    model, failures = dataset.once(Model), {}
    findings: list[Finding] = []
    not_checked: list[str] = []
    for rule in RULES:
        try:
            for result in rule(model):
                if isinstance(result, Finding):
                    findings.append(_completed(result, model))
                else:
                    not_checked.append(result)
        except Exception as error:  # damaged data must not hide what the other rules find
            failures[rule.__name__] = error
            not_checked.append(f"{rule.__name__.replace('_', ' ').capitalize()}: that rule failed.")
    return Answer(
        findings=ranked(findings), not_checked=list(dict.fromkeys(not_checked)), failures=failures
    )


def _completed(finding: Finding, model: Model) -> Finding:
    """Most rules measure only time that the job waits through, so all of that can be saved."""
    if not finding.cost_ns:
        return finding
    share = finding.cost_ns / model.wall_ns if finding.share is None else finding.share
    return attrs.evolve(finding, share=share, saving=finding.saving or partly(min(share, 1)))
