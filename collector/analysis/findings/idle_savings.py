"""What the replay says of a device's idle time: which part is explained, and what a fix saves."""

from collections.abc import Iterator

import numpy as np

from collector.analysis.findings.allocator import told_allocator
from collector.analysis.findings.cause import placed
from collector.analysis.findings.causes.holdup import MAX_PLACES, Told, by_place, how_many
from collector.analysis.findings.host_copies import told_copies
from collector.analysis.findings.thresholds import MOST, DeviceLimits
from collector.analysis.model.model import Model
from collector.analysis.model.roofline.replay import Change, Timeline
from collector.analysis.model.savings import (
    LEAST_REMOVED,
    Saving,
    device_timelines,
    replayed_saving,
)
from collector.intervals import Intervals
from collector.text.units import duration
from collector.vocabulary.activities import Activity

# What is left of the cost of launching, if a graph replays the model alone, or the whole step.
GRAPHED_SHARES = (0.3, 0)
# The parts that a host makes by holding its device up, the likeliest first.
_OF_HOLDUPS = (
    *(Activity.SYNCHRONIZATION, Activity.HOST_OPERATOR, Activity.DEVICE_WAIT),
    *(Activity.WAITING, Activity.PYTHON, Activity.LAUNCHES),
)


def _holdups(model: Model) -> list[Told]:
    return [*model.once(told_copies), *model.once(told_allocator)]


def explained_parts(model: Model) -> set[Activity]:
    """Those of which so much goes with the fixes of other findings that the rest is not notable."""
    step_ns, explained = model.device_step_ns, set()
    left_ns = sum(
        max((finding.share or 0) * step_ns - holdup.copying_ns, 0)
        for holdup, finding in _holdups(model)
    )
    for activity in _OF_HOLDUPS:
        ns = model.idle_parts.get(activity, 0)
        gone_ns = min(left_ns, ns)
        left_ns -= gone_ns
        if gone_ns > MOST * ns and ns - gone_ns < DeviceLimits.IDLE_PART_SHARE * step_ns:
            explained.add(activity)
    return explained


def idle_saving(model: Model, activity: Activity, share: float) -> Saving | None:
    """For a part that has this share of the time. None if the replay cannot tell."""
    if activity not in (Activity.SYNCHRONIZATION, Activity.LAUNCHES):
        return None
    if not (every := model.once(device_timelines)):
        return None
    if activity == Activity.LAUNCHES:
        changes = [
            [Change(host_share=np.full(len(each.calls), left)) for left in GRAPHED_SHARES]
            for each in every
        ]
        # What else a call takes, such as a library's start, is another part.
        low, high = replayed_saving(model, changes)
        return min(low, share), min(high, share)
    waits = [_synchronizations(model, each) for each in every]
    if not waits[0].total:
        return None
    low, high = replayed_saving(model, [[Change(no_waits=each)] for each in waits])
    return LEAST_REMOVED * low, high


def synchronizing_lines(model: Model) -> Iterator[str]:
    """A sentence for each. Its cost is what the step would take more if only that one were left."""
    for timeline in model.once(device_timelines)[:1]:
        waits, steps = _synchronizations(model, timeline), timeline.calls.steps.size
        places = list(by_place(timeline, waits).items())
        without_ns = timeline.replayed(Change(no_waits=waits))[0].after_ns
        costs = []
        for location, own in places[: 4 * MAX_PLACES]:
            only_ns = timeline.replayed(Change(no_waits=waits.without(own)))[0].after_ns
            costs.append((max(only_ns - without_ns, 0) / steps, len(own.start), location))
        for ns, count, location in sorted(costs, key=lambda each: -each[0])[:MAX_PLACES]:
            call = f" ({location.span})" if location.span and location.line else ""
            text = f"Costing {duration(ns)}{' alone' * bool(places[1:])}: "
            yield placed(text + how_many(timeline, count, "synchronization") + call, location)
        if more := len(places[MAX_PLACES:]):
            yield f"Other places that synchronize: {more:,}."


def _synchronizations(model: Model, timeline: Timeline) -> Intervals:
    """Without those that another finding tells of."""
    waits = timeline.waits.synchronizations
    if timeline is not model.once(device_timelines)[0]:
        return waits
    others = Intervals.union(*(each.holdup.changes[0].no_waits for each in _holdups(model)))
    return waits.select(~others.holds(waits.middles))
