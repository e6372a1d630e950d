"""Looks at what the other rules leave out: the warm-up, and the time after the last step."""

import numpy as np

from collector.analysis.causes import cause
from collector.analysis.causes.comparison import MOST, Laps, leading_gain
from collector.analysis.causes.describe import describe
from collector.analysis.findings.evidence import Evidence
from collector.analysis.findings.finding import SLOW_STEPS, caused
from collector.analysis.findings.registry import Results, rule
from collector.text.units import duration

LEAST_STEPS, LEAST_NS, NOTABLE_SHARE = 4, 1_000_000_000, 0.2
_OF_THE_JOB = (cause.PYTHON, cause.NATIVE, cause.WAITING, cause.DATA)


@rule
def slow_start(run: Evidence) -> Results:
    """Caches and compilers warm up. A line that holds up step after step does not."""
    for usual in run.judged[:1] if run.chosen.steps is None else ():
        account, loop = usual.account, usual.account.loop
        early = Laps(account, np.flatnonzero(~loop.is_steady & (loop.steps > 0)))
        if len(early.rows) < LEAST_STEPS:
            return
        doing, _ = leading_gain(early.mean_spent(), usual.mean_spent())
        series = account.series(doing.subject)
        gains = series[early.rows] - series[usual.rows].mean()
        is_held = gains >= usual.mean_ns / 2
        slow, cost_ns = Laps(account, early.rows[is_held]), gains[is_held].sum()
        is_dear = cost_ns >= max(LEAST_NS, NOTABLE_SHARE * account.lengths.sum())
        if doing.activity not in _OF_THE_JOB or len(slow.rows) < LEAST_STEPS or not is_dear:
            return
        if gains[is_held].mean() >= MOST * (slow.mean_ns - usual.mean_ns):
            headline = (
                f"Steps {slow.steps[0]:,} to {slow.steps[-1]:,} take {duration(slow.mean_ns)} "
                f"each; a later step takes {duration(usual.mean_ns)}."
            )
            because = describe(loop, doing, slow.when)
            yield caused(SLOW_STEPS, headline, because, cost_ns=cost_ns, steps=slow.steps)


@rule
def after_the_last_step(run: Evidence) -> Results:
    for laps in run.judged[:1] if run.chosen.steps is None else ():
        loop = laps.account.loop
        end_ns = loop.laps.high[-1]
        rest_ns = int(loop.looks["time_ns"].max(initial=end_ns) - end_ns)
        if loop.has_steps and rest_ns >= max(LEAST_NS, NOTABLE_SHARE * loop.laps.total):
            yield f"The {duration(rest_ns)} after the last step. `summary --table lines` has them."
