"""Finds a job that was restarted, and says what that cost."""

import numpy as np

from collector.analysis.findings.finding import RESTART, Finding
from collector.analysis.findings.registry import Results, rule
from collector.analysis.model.attempts import Attempt, attempts, lost_ns
from collector.analysis.model.model import Model
from collector.text.units import counted, duration

MAX_TOLD = 6


@rule
def restarts(model: Model) -> Results:
    if len(every := model.once(attempts)) < 2:
        return
    text = f"The job took {len(every):,} attempts"
    at_least = "at least " * any(each.redone_steps is None for each in every)
    text += (
        f", and lost {at_least}{duration(lost_ns(every))} to restarts." if lost_ns(every) else "."
    )
    worked_ns = sum(int(np.ptp(n.loops[0].steps.windows.extent)) for n in every if n.loops)
    whole_ns = worked_ns + sum(each.downtime_ns or 0 for each in every)
    yield Finding(
        kind=RESTART,
        text=text,
        cost_ns=lost_ns(every),
        share=lost_ns(every) / whole_ns if lost_ns(every) else None,
        evidence=tuple(map(_told, every[:MAX_TOLD])),
        advice="Mend what ended each attempt, and save more often. See `summary --table attempts`.",
    )
    if model.loops:
        yield f"The time of other attempts: only attempt {model.loops[0].attempt}'s is judged."


def _told(attempt: Attempt) -> str:
    text = f"Attempt {attempt.number} took {counted(attempt.steps, 'step')}."
    if attempt.downtime_ns is None:
        return text
    text += f" Downtime: {duration(attempt.downtime_ns)}."
    if not attempt.steps:
        return text
    if attempt.least_redone_steps:
        least = f"at least {attempt.least_redone_steps:,}, in {duration(attempt.least_redone_ns)}"
        return f"{text} Done twice: {least}. Which checkpoint it resumed from is not known."
    if attempt.least_redone_steps is not None:
        return (
            f"{text} How many were done twice is not known, nor which checkpoint it resumed from."
        )
    if attempt.redone_steps is None:
        return f"{text} How many were done twice is not known: no checkpoint was seen."
    return f"{text} Done twice: {attempt.redone_steps:,}, in {duration(attempt.redone_ns or 0)}."
