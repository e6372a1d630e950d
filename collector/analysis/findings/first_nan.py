"""Finds the first NaN or Inf."""

from collections.abc import Iterator

from collector.analysis.findings.evidence import Evidence
from collector.analysis.findings.registry import (
    ERROR,
    Finding,
    rule,
    sentence,
)


@rule(order=20)
def first_nan(run: Evidence) -> Iterator[Finding]:
    for first in run.nans[:1]:
        known = {"Module": first.module, "Backward of": first.forward_operator}
        known |= {"Line": first.source, "Its tensors": first.path}
        lines = [f"{title}: {text}" for title, text in known.items() if text]
        yield Finding(ERROR, sentence(first.headline()), first.detail or "", "", lines)
