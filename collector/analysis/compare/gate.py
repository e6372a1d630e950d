"""Compares two runs' times, and decides whether NEW passes `--fail-above`."""

import functools
from collections.abc import Iterator

import attrs
import numpy as np

from collector.analysis.compare.predictions import Prediction, predictions
from collector.analysis.compare.setup import BATCH, Changed, what_changed
from collector.analysis.compare.timing import MOST_HIDDEN, SLOWER, UNCLEAR, Timing, compare_timing
from collector.analysis.faults.reports import fault_reports
from collector.analysis.faults.text import headline
from collector.analysis.findings.causes.describe import describe
from collector.analysis.model.locations import Hotspot, Location
from collector.analysis.model.model import Model
from collector.analysis.model.span_sample import spread
from collector.analysis.model.step_costs import Costs, costs
from collector.analysis.reading.dataset import Dataset
from collector.store.journal import read_endings
from collector.vocabulary.activities import INTERRUPTIONS, Activity

PASS, CANNOT_JUDGE = "pass", "cannot judge"
_STEPS_FOR_A_LINE = 20


@attrs.frozen(kw_only=True)
class Compared:
    """Two runs, with all that decides the gate."""

    timing: Timing
    both: tuple[Costs, Costs]
    changed: list[Changed] = attrs.Factory(list)
    failures: dict[str, str] = attrs.Factory(dict)  # why BASE or NEW is no whole, healthy run
    predictions: list[Prediction] = attrs.Factory(list)

    @property
    def is_work_unknown(self) -> bool:
        """Whether the batch has changed by an unknown amount."""
        has_changed = any(each.name == BATCH for each in self.changed)
        return has_changed and not all(each.batches for each in self.both)

    @property
    def slowdown_percent(self) -> float | None:
        """For the same work. It is 0 if NEW is not slower, and None if that cannot be told."""
        if (work := self.timing.same_work) is None or self.is_work_unknown:
            return None
        return {SLOWER: work.percent, UNCLEAR: None}.get(work.verdict, 0)

    def gate(self, limit_percent: float) -> str:
        """PASS, SLOWER or CANNOT_JUDGE."""
        if (work := self.timing.same_work) is None or self.is_work_unknown:
            return CANNOT_JUDGE
        if work.verdict == SLOWER and work.percent > limit_percent:
            return SLOWER
        measured = max(work.percent, work.other_percent or 0, (work.low + work.high) / 2)
        # To rule out all that lies above the limit would fail equal runs on most machines.
        most = limit_percent + min(limit_percent, 100 * MOST_HIDDEN)
        is_within = measured <= limit_percent and work.high <= most
        return PASS if is_within and not self.failures else CANNOT_JUDGE


def compare(base: Dataset, new: Dataset, limit_percent: float | None = None) -> Compared:
    both = base.apply(costs), new.apply(costs)
    timing = compare_timing(*both, MOST_HIDDEN if limit_percent is None else limit_percent / 100)
    phases = []
    for each in timing.phases:
        longer = new if each.change_us > 0 else base
        at = longer.apply(functools.partial(_location_of, Activity(each.name)))
        phases.append(attrs.evolve(each, where=at.where, line=str(at) or None))
    failures = {side: next(_failures(n), "") for side, n in (("BASE", base), ("NEW", new))}
    return Compared(
        timing=attrs.evolve(timing, phases=phases),
        both=both,
        changed=what_changed(base, new),
        failures={side: text for side, text in failures.items() if text},
        predictions=predictions(base, new, both) if timing.same_work else [],
    )


def _location_of(phase: Activity, dataset: Dataset) -> Location:
    """The line of a phase that holds the loop up, as `why` names it."""
    if phase not in INTERRUPTIONS:
        return Location()
    steps = max(dataset.once(Model).judged, key=lambda n: n.loop.activities[phase][n.rows].sum())
    with_it = np.flatnonzero(steps.loop.activities[phase][steps.rows])
    return describe(
        steps.loop, Hotspot(phase), steps.only(spread(with_it, _STEPS_FOR_A_LINE)).when
    ).spot.location


def _failures(dataset: Dataset) -> Iterator[str]:
    """In any rank and step, chosen or not. A hang that ended is in the steps' time."""
    whole = dataset.once(Model).whole.with_all_steps
    yield from (headline(each) for each in whole.once(fault_reports) if not each.get("recovered"))
    for folder in whole.folders:
        for ending in (each for each in read_endings(folder.path).values() if each.status):
            yield f"its command exited with status {ending.status}"
        if "live" in folder.part_states:
            yield "it is still being recorded"
    if any(each.state == "cut" for each in whole.clients):
        yield "a process was cut off, and its end is unknown"
