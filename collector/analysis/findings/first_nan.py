"""Finds the first NaN or Inf."""

import re

from collector.analysis.findings.evidence import Evidence
from collector.analysis.findings.finding import NAN, Finding, sentence
from collector.analysis.findings.registry import Results, rule
from collector.analysis.numerics.nans import first_nans


@rule
def first_nan(run: Evidence) -> Results:
    found, checked = first_nans(run.dataset)
    if not checked:
        yield "NaNs. Record with --find-nan."
    elif "dumps" in checked and not found:
        yield "NaNs outside the dumps. Record with --find-nan."
    for first in found[:1]:
        known = {"Module": first.module, "Backward of": first.forward_operator}
        known |= {"Line": first.source, "Its tensors": first.path}
        lines = (f"{title}: {text}" for title, text in known.items() if text)
        where = re.match(r".+?:[0-9]+", first.source or "")
        yield Finding(
            kind=NAN,
            text=sentence(first.headline()),
            where=where and where[0],
            evidence=(*filter(None, [first.detail]), *lines),
            advice="See `collector nan`.",
            steps=[] if first.step is None else [first.step],
            ranks=[first.rank],
        )
