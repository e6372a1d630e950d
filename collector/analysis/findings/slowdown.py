"""Finds a run whose steps get slower as it goes on."""

import numpy as np

from collector.analysis.causes import cause
from collector.analysis.causes.comparison import Laps, compare
from collector.analysis.findings.evidence import Evidence
from collector.analysis.findings.finding import SLOWDOWN, caused
from collector.analysis.findings.registry import Results, rule
from collector.text.units import duration

PARTS, MIN_STEPS = 5, 15
LEAST_RATIO, LEAST_UNEXPLAINED_RATIO = 1.3, 2.5  # a machine's speed drifts by less
LEAST_NS, LEAST_A_STEP_NS = 100_000_000, 2_000_000


@rule
def slowdown(run: Evidence) -> Results:
    found = [(each, _levels(each)) for each in run.judged if len(each.rows) >= MIN_STEPS]
    if not found:
        return
    laps, levels = max(found, key=lambda each: each[1][-1] - each[1][0])
    parts = np.array_split(laps.rows, PARTS)
    early, late = (laps._replace(rows=_usual(laps, each)) for each in (parts[0], parts[-1]))
    gain_ns, ratio = levels[-1] - levels[0], levels[-1] / levels[0]
    cost_ns = float(np.maximum(levels - levels[0], 0).mean()) * len(laps.rows)
    stays_up = np.diff(levels).min() > -gain_ns / 3
    is_apart = np.quantile(laps.account.lengths[parts[0]], 0.6) < levels[-1]
    if (
        ratio < LEAST_RATIO
        or gain_ns < LEAST_A_STEP_NS
        or cost_ns < LEAST_NS
        or not (stays_up and is_apart)
    ):
        return
    because = compare(late, early, max(late.mean_ns - early.mean_ns, gain_ns), cause.COMMUNICATION)
    activity = because.doing.activity
    if activity == cause.DEVICE or (
        activity == cause.UNKNOWN and (run.is_loaded or run.uses_a_device)
    ):
        return  # a host that has run ahead comes down to the device's pace
    # These get slower on a busy machine too, with no fault of their own.
    if activity in (cause.UNKNOWN, cause.PYTHON, cause.NATIVE, cause.DATA):
        series = laps.account.series(because.doing.subject)
        own_ratio = series[late.rows].mean() / max(series[early.rows].mean(), 1)
        if (ratio if activity == cause.UNKNOWN else own_ratio) < LEAST_UNEXPLAINED_RATIO:
            return
    first, last = (
        f"{each[0]:,} to {each[-1]:,}"
        for each in (laps.account.loop.steps[parts[at]] for at in (0, -1))
    )
    headline = f"The run slows down: a step takes {duration(levels[0])} in steps {first}, "
    headline += f"and {duration(levels[-1])} in steps {last}."
    evidence = f"By fifths of the run: {', '.join(map(duration, levels))}."
    yield caused(SLOWDOWN, headline, because, evidence, cost_ns=cost_ns)


def _levels(laps: Laps) -> np.ndarray:
    """A usual step in each part of the run, without its waits for other ranks."""
    lengths = laps.account.lengths - laps.account.series((cause.COMMUNICATION,))
    parts = np.array_split(lengths[laps.rows], PARTS)
    return np.maximum([np.quantile(each, 0.3) for each in parts], 1)


def _usual(laps: Laps, rows: np.ndarray) -> np.ndarray:
    """Without stalls, which have causes of their own."""
    lengths = laps.account.lengths[rows]
    found: np.ndarray = rows[lengths <= 1.5 * np.quantile(lengths, 0.4)]
    return found
