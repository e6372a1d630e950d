"""The model of a run, as every rule, table and view reads it."""

import collections
import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from collector.analysis.model import machine
from collector.analysis.model.arrivals import Arrivals, arrivals
from collector.analysis.model.breakdown import summed
from collector.analysis.model.device_time import BUSY, DeviceSteps, DeviceTime, device_times
from collector.analysis.model.gpus import readings
from collector.analysis.model.idle import Idle, idle_of
from collector.analysis.model.loop import Loop, StepSet, loops
from collector.analysis.model.processes import uses_a_device
from collector.analysis.model.span_sample import MAX_RANKS, spread
from collector.analysis.model.step_spans import is_of_judged_attempt
from collector.analysis.model.unseen_device import OtherWork, other_work
from collector.analysis.reading.columns import within
from collector.analysis.reading.dataset import Dataset
from collector.intervals import Intervals, Mask
from collector.vocabulary.activities import Activity
from collector.vocabulary.kinds import NONE

T = TypeVar("T")
Means = dict[Activity, float]  # nanoseconds in the mean step, the largest first

UNUSED_SHARE = 0.01  # of the work of its process's busiest device, below which one is not in use
LOADED_SHARE = 0.1  # of a process's time that the machine takes, from which all its times are noisy


class Model:
    """Each part is worked out when it is first asked for. Ask for it as `dataset.once(Model)`.

    `dataset` is what the reader has chosen. `whole` has all steps and ranks, to hold that against.
    A test may set `loops` and `device_times` by hand.
    """

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.chosen = chosen = dataset.selection
        is_whole = chosen.steps is None and chosen.ranks is None
        self.whole = dataset if is_whole else dataset.narrowed(steps=None, ranks=None)
        self._measures: dict[object, Any] = {}

    def once(self, measure: Callable[["Model"], T]) -> T:
        """`measure(self)`, worked out once however many rules ask."""
        if measure not in self._measures:
            self._measures[measure] = measure(self)
        result: T = self._measures[measure]
        return result

    @functools.cached_property
    def loops(self) -> list[Loop]:
        """Of all ranks, in one attempt: steps' numbers and collectives start again with each."""
        is_judged = is_of_judged_attempt(self.whole)
        return [each for each in self.whole.once(loops) if is_judged[each.client]]

    @property
    def steps_of_all_attempts(self) -> list[StepSet]:
        """As `chosen_steps`."""
        return [each for each in map(self.chosen_of, self.whole.once(loops)) if each.size]

    def chosen_of(self, loop: Loop) -> StepSet:
        return StepSet(loop, np.flatnonzero(self.is_chosen(loop)))

    def is_chosen(self, loop: Loop) -> Mask:
        """For each of its steps."""
        is_its_rank = within(self.chosen.ranks, np.array([loop.rank]))
        return is_its_rank & within(self.chosen.steps, loop.steps.numbers)

    @functools.cached_property
    def chosen_steps(self) -> list[StepSet]:
        """Of each loop that has any, with the warm-up."""
        return [each for each in map(self.chosen_of, self.loops) if each.size]

    @functools.cached_property
    def past_warm_up(self) -> list[StepSet]:
        """The whole ones after the warm-up. If nothing else is chosen, the others themselves."""
        whole = (each.preferring(~each.loop.steps.is_partial) for each in self.chosen_steps)
        return [each.preferring(~each.loop.steps.is_warm_up) for each in whole]

    @functools.cached_property
    def judged(self) -> list[StepSet]:
        """Those that every mean is of: without any that a flight recorder kept for being slow."""
        if self.chosen.steps is not None:
            return self.past_warm_up
        return [each.preferring(each.loop.steps.is_usual) for each in self.past_warm_up]

    @property
    def has_steps(self) -> bool:
        return any(each.has_steps for each in self.loops)

    @property
    def has_ranks(self) -> bool:
        return len({client.rank for client in self.whole.clients}) > 1

    @functools.cached_property
    def step_count(self) -> int:
        """How many judged steps all loops have together."""
        return sum(each.size for each in self.judged)

    @functools.cached_property
    def step_ns(self) -> float:
        """The step time: the mean of the judged steps. Without steps, the mean process's time."""
        total_ns = sum(int(each.time_ns.sum()) for each in self.judged)
        return max(total_ns / max(self.step_count, 1), 1)

    @property
    def median_step_ns(self) -> float:
        return float(np.median(np.concatenate([each.time_ns for each in self.judged])))

    @property
    def wall_ns(self) -> float:
        """The judged time of the mean loop."""
        return self.step_ns * max(self.step_count, 1) / max(len(self.judged), 1)

    @functools.cached_property
    def phases(self) -> Means:
        """They add up to `step_ns`. Empty if nothing shows any phase."""
        if not any(each.loop.phases for each in self.judged):
            return {}
        parts = ((n.loop.phases or {Activity.OTHER: n.loop.steps.time_ns}, n) for n in self.judged)
        return _means(summed((own, each.rows) for own, each in parts), self.step_count)

    @functools.cached_property
    def activities(self) -> Means:
        """What the host does. They add up to `step_ns`."""
        return _means(summed((n.loop.activities, n.rows) for n in self.judged), self.step_count)

    @functools.cached_property
    def arrivals(self) -> Arrivals | None:
        return self.whole.once(arrivals)

    @functools.cached_property
    def is_a_pipeline(self) -> bool:
        """Whether its ranks send to each other, and so do unlike parts of a step."""
        return bool(self.whole.labels.matching(r"^_?c10d.*::i?(send|recv)").any())

    @functools.cached_property
    def uses_a_device(self) -> bool:
        return uses_a_device(self.whole)

    @functools.cached_property
    def device_times(self) -> list[DeviceTime]:
        """Of all ranks' devices whose kernels were recorded."""
        if not self.whole.has_device_tasks:
            return []
        waits = self.arrivals if self.whole.has_device_collectives else None
        times = (each for each in self.whole.once(device_times) if each.does_more_than_copy)
        return [each.with_waits_for_ranks(waits) for each in times]

    def devices_of(self, steps: StepSet) -> list[DeviceSteps]:
        """The devices that its loop uses in those steps."""
        client_id, devices = self.whole.clients[steps.loop.client].client, []
        for time in (each for each in self.device_times if each.client_id == client_id):
            is_its = np.isin(time.steps, steps.numbers) | (not steps.loop.has_steps)
            if self.chosen.steps is None:  # its kernels may have no steps where the host has
                is_its |= time.steps == NONE
            if is_its.any():
                devices.append(DeviceSteps(time, np.flatnonzero(is_its), steps))
        most_ns = max((each.spent_ns(*BUSY) for each in devices), default=0)
        return [each for each in devices if each.spent_ns(*BUSY) >= UNUSED_SHARE * most_ns]

    @functools.cached_property
    def devices(self) -> list[DeviceSteps]:
        """Each device in use, in the judged steps that have its kernels."""
        return [device for each in self.judged for device in self.devices_of(each)]

    @functools.cached_property
    def on_device(self) -> Means:
        """What the mean device does in a step. Empty without kernels."""
        count = sum(len(each.numbers) for each in self.devices)
        return _means(summed((each.time.parts, each.rows) for each in self.devices), count)

    @property
    def device_step_ns(self) -> float:
        """The mean window of a device, which a trace cuts otherwise than the host's steps."""
        return max(sum(self.on_device.values()), 1)

    @functools.cached_property
    def idle_parts(self) -> Means:
        """Why the mean device is idle. They add up to the IDLE of `on_device`."""
        totals: collections.Counter[Activity] = collections.Counter()
        for spot, ns in (part for each in self.idle for part in each.parts.items()):
            totals[spot.activity] += ns
        idle_ns = self.on_device.get(Activity.IDLE, 0)
        return _means(totals, totals.total() / idle_ns) if idle_ns and totals else {}

    @functools.cached_property
    def idle(self) -> list[Idle]:
        """Why each device is idle, or those of some ranks if they are many."""
        some = [self.judged[at].loop for at in spread(np.arange(len(self.judged)), MAX_RANKS)]
        return [idle_of(each) for each in self.devices if each.steps.loop in some]

    @functools.cached_property
    def other_work(self) -> dict[Loop, OtherWork]:
        """For the loops that have steps for which their devices' figures cannot stand."""
        by_loop = {each.steps.loop: other_work(each) for each in self.devices}
        return {loop: each for loop, each in by_loop.items() if each}

    @property
    def lacks_kernels(self) -> bool:
        """Whether there is a device, and its work is unknown in most of the judged steps."""
        if not self.devices:
            return self.uses_a_device
        counts = {each.steps.loop: each.steps.size for each in self.devices}
        return sum(each.steps for each in self.other_work.values()) > sum(counts.values()) / 2

    @functools.cached_property
    def gpus(self) -> list[tuple[readings.Gpu, int]]:
        """Each GPU with its readings in the judged time, and that time's length in nanoseconds."""
        return list(gpus_during(self.dataset, self.judged))

    @functools.cached_property
    def load(self) -> float:
        """The largest share of a loop's judged time that the machine took from it."""
        shares = (machine.shares_taken(each.loop, each.when) for each in self.judged)
        return max((max(each.values()) for each in shares), default=0)

    @property
    def is_loaded(self) -> bool:
        return self.load >= LOADED_SHARE

    @property
    def is_outside_the_run(self) -> bool:
        """Whether nothing is judged for the reader's choice, rather than for an empty run."""
        has_times = self.chosen.since_ns is not None or self.chosen.until_ns is not None
        return not self.judged and (bool(self.loops) or has_times)


def gpus_during(dataset: Dataset, steps: list[StepSet]) -> Iterable[tuple[readings.Gpu, int]]:
    """Each GPU during its ranks' steps, and how long those are. Any other gets all the steps."""
    for gpu in dataset.once(readings.gpus) if steps else ():
        own = [each for each in steps if each.loop.rank in gpu.ranks] or steps
        when = Intervals.union(*(each.when for each in own))
        yield gpu.during(when), when.total


def _means(totals: collections.Counter[Activity], count: float) -> Means:
    return {activity: ns / count for activity, ns in totals.most_common()}
