"""What Nsight Systems says of events that it has lost, in the table `DIAGNOSTIC_EVENT`.

Its severities do not tell: a count of dropped records is only `Info`.
"""

import re

from collector.vocabulary.warnings import Loss

_LOSS = re.compile(
    r"CUPTI events might be missing|buffer overflow|size limit on recording"
    r"|\b(events|records)\b[\w ]* (dropped|lost)\b(?!:)"
    r"|\b(dropped|lost):?\s+[1-9]|[1-9][0-9,]* incomplete records",
    re.IGNORECASE,
)
_NOTHING = re.compile(r"(?<![0-9,])\b(0|no) [\w ]*(events|records)", re.IGNORECASE)
# It says so of whole captures too, as when a range is open or a process goes on at the end.
_DOUBT = re.compile(r"Not all [\w ]+ events might have been collected")
_MOST_CHARS = 300


def warning(text: str) -> str | None:
    """None for a message of another matter. Those may name the host's files, and are not kept."""
    text = " ".join(text[:_MOST_CHARS].split())
    if _LOSS.search(text) and not _NOTHING.search(text):
        return Loss(f"Nsight Systems warns: {text}")
    return f"Nsight Systems warns: {text}" if _DOUBT.search(text) else None
