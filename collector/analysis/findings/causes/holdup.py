"""Calls with which a host holds its device up, and which a known fix takes away.

Such a finding names the cause of idle time or of copying, and replaces the general one.
"""

import collections
from collections.abc import Callable, Iterable
from typing import NamedTuple

import attrs
import numpy as np

from collector.analysis.findings.cause import placed
from collector.analysis.findings.finding import Finding
from collector.analysis.findings.thresholds import FlawLimits
from collector.analysis.model.locations import Location
from collector.analysis.model.model import Model
from collector.analysis.model.roofline.replay import Change, Timeline
from collector.analysis.model.savings import device_timelines, replayed_saving
from collector.intervals import Intervals
from collector.text.units import counted, rate

SURE_SHARE = 0.85  # of a replayed saving, as a host without a tracer has a pace of its own
MAX_PLACES = 5  # that a finding lists


@attrs.frozen(eq=False, kw_only=True)
class Holdup:
    """`text` is a sentence, which its line follows."""

    kind: str
    cause: str
    text: str
    advice: str
    location: Location
    changes: tuple[Change, ...]  # what the fix does at the least, and at the most
    evidence: tuple[str, ...] = ()
    figures: dict[str, float] = attrs.Factory(dict)
    copying_ns: float = 0  # the device's time for its copies, in the mean step


class Told(NamedTuple):
    """A holdup whose fix saves enough, and its finding."""

    holdup: Holdup
    finding: Finding


def told(model: Model, measure: Callable[[Timeline], Iterable[Holdup]]) -> list[Told]:
    """Those of the rank that the others wait for."""
    every = [{n.cause: n for n in measure(each)} for each in model.once(device_timelines)]
    results = []
    for cause, holdup in every[0].items() if every else ():
        changes = [own[cause].changes if cause in own else () for own in every]
        low, high = replayed_saving(model, changes)
        saving, location = (SURE_SHARE * low, high), holdup.location
        if sum(saving) / 2 < FlawLimits.ON_DEVICE_SAVING:
            continue
        finding = Finding(
            kind=holdup.kind,
            cause=cause,
            text=holdup.text + f" {placed('It is', location)}" * bool(location),
            where=location.where,
            user_where=location.user_line and location.user_line.where,
            evidence=tuple(filter(None, holdup.evidence)),
            advice=holdup.advice,
            cost_ns=saving[1] * model.wall_ns,
            share=saving[1],
            saving=saving,
            figures=holdup.figures | {"step_ns": model.step_ns},
        )
        results.append(Told(holdup, finding))
    return results


def by_place(timeline: Timeline, calls: Intervals) -> dict[Location, Intervals]:
    """The place at which the host spends longest in these calls comes first."""
    rows = collections.defaultdict(list)
    for row, location in enumerate(timeline.waits.locations(calls)):
        rows[location].append(row)
    places = {location: calls.select(np.array(own)) for location, own in rows.items()}
    return dict(sorted(places.items(), key=lambda each: -each[1].total))


def how_many(timeline: Timeline, count: int, noun: str) -> str:
    """Such as `3 calls a step`. Without steps, it is all of them."""
    steps = timeline.calls.steps
    mean = count / steps.size
    text = (
        counted(round(mean), noun)
        if abs(mean - round(mean)) < mean / 20
        else f"{rate(mean)} {noun}s"
    )
    return text + " a step" * steps.loop.has_steps
