"""Finds what is wrong with the recording itself: an empty run, lost data, a part that failed."""

from collections.abc import Iterator

from collector.analysis.findings.evidence import Evidence
from collector.analysis.findings.registry import (
    NOTE,
    WARNING,
    Finding,
    rule,
    sentence,
)
from collector.vocabulary.warnings import Loss


@rule(order=30)
def state_of_the_run(run: Evidence) -> Iterator[Finding]:
    if not run.spans.stored:
        evidence = "Nothing that it recorded passed the capture options."
        usual = "The job must import torch, or mark its work with collector.span."
        yield Finding(WARNING, "The run is empty.", evidence if run.spans.filtered else usual)
    for text in run.warnings:
        if isinstance(text, Loss):
            yield Finding(WARNING, "Data was lost.", sentence(text))
        else:
            yield Finding(NOTE, sentence(text), "")
    for name, error in run.failures.items():
        yield Finding(WARNING, f"The part {name!r} could not be made.", f"{error!r:.300}")
