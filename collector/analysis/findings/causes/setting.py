"""What the rules for settings, padding and gradient accumulation have in common."""

from collections.abc import Callable, Sequence
from typing import Any

from collector.analysis.findings.finding import Finding
from collector.analysis.findings.thresholds import LEAST_COST_NS, FlawLimits
from collector.analysis.model.locations import Location
from collector.analysis.model.model import Model
from collector.analysis.model.roofline.replay import Change, Timeline
from collector.analysis.model.savings import Saving, replayed_saving, timelines


def saving_of(model: Model, changes: Callable[[Timeline], Sequence[Change]]) -> Saving:
    """By replaying each rank's sampled steps, with what the fix does at the least and the most."""
    return replayed_saving(model, [changes(each) for each in model.once(timelines)])


def matters(model: Model, saving: Saving, least: float | None = None) -> bool:
    """By the middle of the range. `least` is for a fix that is too easy to need the usual share."""
    share = sum(saving) / 2
    if model.uses_a_device:
        return share >= (least or FlawLimits.ON_DEVICE_SAVING)
    return share >= (least or FlawLimits.ON_HOST_SAVING) and share * model.wall_ns >= LEAST_COST_NS


def finding_at(model: Model, location: Location, share: float, **fields: Any) -> Finding:
    """For something that takes that share of the wall time."""
    return Finding(
        where=location.where,
        user_where=location.user_line and location.user_line.where,
        share=share,
        cost_ns=min(share, 1) * model.wall_ns,
        **fields,
    )


def each_step(model: Model) -> str:
    return "each step" if model.has_steps else "the time"
