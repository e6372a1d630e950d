"""The share of a job's time that goes when a cost does. Ranks go at the pace of the slowest."""

from collections.abc import Mapping, Sequence

import numpy as np

from collector.analysis.model.loop import Loop
from collector.analysis.model.model import Model
from collector.analysis.model.roofline.calls import calls_of, sampled_calls
from collector.analysis.model.roofline.replay import Change, Timeline
from collector.vocabulary.activities import Activity

Saving = tuple[float, float]  # the least and the most, as shares of wall time

LEAST_REMOVED = 0.7  # of a cost, by a fix that is meant to take it all away


def partly(share: float) -> Saving:
    """For a cost that the job waits through, and whose fix may leave some of it."""
    return LEAST_REMOVED * share, share


def timelines(model: Model) -> list[Timeline]:
    """One for each of `sampled_calls`. Ask through `model.once`."""
    return [Timeline(each) for each in model.once(sampled_calls)]


def device_timelines(model: Model) -> list[Timeline]:
    """`timelines` of a job on a device, also if it has no shapes. Ask through `model.once`."""
    if not (model.whole.has_device_tasks and model.uses_a_device):
        return []
    return model.once(timelines) or [Timeline(each) for each in calls_of(model)]


def replayed_saving(model: Model, changes: Sequence[Sequence[Change]]) -> Saving:
    """For each of `timelines`, the changes that save the least and the most, or none."""
    every = model.once(timelines) or model.once(device_timelines)
    ranges = [_saved_shares(each, own) for each, own in zip(every, changes, strict=True)]
    slack = [_slack(model, each) for each in every]
    step_ns = every[0].calls.sample.time_ns / every[0].calls.steps.size
    # Other steps may have stalls, evaluation or saving besides, which stay as they are.
    usual = min(step_ns / model.step_ns, 1) if model.has_steps else 1
    low, high = (usual * (np.min(np.add(slack, ends)) - min(slack)) for ends in np.array(ranges).T)
    return max(float(low), 0), max(float(high), 0)


def _saved_shares(timeline: Timeline, changes: Sequence[Change]) -> Saving:
    runs = [run for each in changes for run in timeline.replayed(each)]
    shares = [1 - each.after_ns / max(each.before_ns, 1) for each in runs] or [0]
    return min(shares), max(shares)


def _slack(model: Model, timeline: Timeline) -> float:
    """The share of its time in which a rank waits for later ones."""
    steps = timeline.calls.steps
    if devices := model.devices_of(steps):
        return min(each.spent_ns(Activity.RANK_WAIT) / each.total_ns for each in devices)
    return float(steps.loop.activities[Activity.RANK_WAIT][steps.rows].mean() / steps.mean_ns)


def saving_across_ranks(model: Model, saved_ns: Mapping[Loop, np.ndarray]) -> float:
    """For host time that goes from each loop's judged steps. Each step ends with its last rank."""
    judged = model.judged
    if not (model.arrivals and all(np.array_equal(n.numbers, judged[0].numbers) for n in judged)):
        return float(max(each.mean() for each in saved_ns.values()) / model.step_ns)
    waited_ns = np.array([each.loop.activities[Activity.RANK_WAIT][each.rows] for each in judged])
    gone_ns = np.array([saved_ns[each.loop] for each in judged])
    gained_ns = (waited_ns + gone_ns).min(axis=0) - waited_ns.min(axis=0)
    return float(gained_ns.mean() / model.step_ns)
