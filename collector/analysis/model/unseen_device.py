"""What a host's steps tell of its device, in the steps whose kernels were not seen."""

from typing import NamedTuple

import numpy as np

from collector.analysis.model.device_time import DeviceSteps
from collector.analysis.model.locations import Subject
from collector.analysis.model.loop import StepSet
from collector.analysis.model.observed import observed
from collector.analysis.model.tracing.cost import PLAIN_RATIO
from collector.analysis.reading.dataset import Selection
from collector.intervals import Mask
from collector.vocabulary.activities import INTERLUDES, Activity
from collector.vocabulary.kinds import NONE

_BLOCK_STEPS = 16  # whose mean is held against the traced steps'
_PLAIN_NS = 2_000_000  # a smaller difference may be the machine's
_WAITING = 0.1  # of a step


class OtherWork(NamedTuple):
    """Steps without kernels that plainly differ from those with them."""

    steps: int
    step_ns: float  # their mean
    traced_ns: float  # that of the steps with kernels


def other_work(device: DeviceSteps) -> OtherWork | None:
    """Those of its loop's steps for which a device's idle share cannot stand."""
    steps = device.steps
    is_seen = np.isin(steps.numbers, device.numbers)
    if not steps.loop.has_steps or is_seen.all() or not is_seen.any():
        return None
    lengths = steps.time_ns - sum(steps.series((each,)) for each in INTERLUDES)
    traced_ns, unseen = float(lengths[is_seen].mean()), lengths[~is_seen]
    # One stall is no change of work.
    unseen = unseen.clip(max=np.sort(unseen)[-2] if len(unseen) > 1 else traced_ns)

    def differs(block_ns: float) -> bool:
        least_ns, most_ns = sorted([block_ns, traced_ns])
        return most_ns > max(PLAIN_RATIO * least_ns, least_ns + _PLAIN_NS)

    blocks = np.array_split(unseen, max(len(unseen) // _BLOCK_STEPS, 1))
    if not (others := [each for each in blocks if differs(each.mean())]):
        return None
    return OtherWork(sum(map(len, others)), float(np.concatenate(others).mean()), traced_ns)


def unknown_ns(device: DeviceSteps) -> int:
    """How much of a trace's time in those steps is not known to have all of the device's work."""
    loop = device.steps.loop
    by_device = loop.dataset.once(observed)
    if (known := by_device.get((loop.client, device.time.device))) is None:
        return 0
    unknown = by_device[loop.client, NONE].without(known)
    # Without steps, the device may go on long after the host's last span.
    is_whole = not loop.has_steps and loop.dataset.selection == Selection()
    before_ns = loop.steps.earlier_work_ns * bool(device.steps.rows[0] == 0)
    return (unknown if is_whole else unknown.within(device.steps.when)).total + before_ns


def hidden_ns(steps: StepSet, subject: Subject) -> float:
    """The host's time for that in the mean step, as far as its device is known to have had work."""
    return float((steps.series(subject) * _is_ahead(steps)[steps.rows]).mean())


def _is_ahead(steps: StepSet) -> Mask:
    """For all steps of the loop, whether the next wait for the device outlasts a whole step.

    A step with a wait, and the one after it, may find the device's queue empty.
    """
    loop = steps.loop
    waits, count = loop.overheads[Activity.DEVICE_WAIT], len(loop.steps)
    rows = np.searchsorted(loop.steps.windows.end, waits.middles)
    waited_ns = np.bincount(rows, waits.lengths, count + 1)[:count]
    has_waited = waited_ns > _WAITING * steps.mean_ns
    ends = np.flatnonzero(has_waited)
    if not len(ends):
        return has_waited
    following = ends[np.searchsorted(ends, np.arange(count)).clip(max=len(ends) - 1)]
    is_ahead: Mask = waited_ns[following] > steps.mean_ns
    is_ahead &= ~has_waited & ~np.append(False, has_waited[:-1])
    return is_ahead
