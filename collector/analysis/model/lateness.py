"""How late each rank comes to its collectives, in the steps that show it best."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from collector.analysis.model.arrivals import Arrivals, collectives
from collector.analysis.model.loop import StepSet
from collector.analysis.model.model import Model
from collector.analysis.reading.columns import within

LEAST_UNDISTURBED = 4  # steps, for those that collector has slowed to be left out


class Lateness(NamedTuple):
    """Of all ranks, as a chosen one is late only against the others."""

    steps: dict[int, StepSet]  # by rank
    arrivals: Arrivals | None  # None if the ranks have collectives, and none could be matched

    @property
    def usual_ns(self) -> NDArray[np.float64]:
        """For each rank of `arrivals`, its median."""
        assert self.arrivals is not None
        return np.asarray(np.median(self.arrivals.late_ns, axis=0).clip(0))


def lateness(model: Model) -> Lateness | None:
    """None unless several ranks have some of the chosen steps. Ask through `model.once`."""
    by_rank = {}
    for loop in model.loops if model.has_steps and model.judged else ():
        if len(rows := np.flatnonzero(within(model.chosen.steps, loop.steps.numbers))):
            steps = StepSet(loop, rows).preferring(~(loop.steps.is_warm_up | loop.steps.is_partial))
            by_rank[loop.rank] = steps.preferring(loop.steps.is_usual)
    if len(by_rank) < 2:
        return None
    waits = model.arrivals
    if waits is None or not {*waits.ranks} <= by_rank.keys():
        if len(model.whole.once(collectives)["id"]):
            return Lateness(by_rank, None)
        waits = _from_step_times(by_rank)
    waits = waits.select(np.all([np.isin(waits.steps, by_rank[n].numbers) for n in waits.ranks], 0))
    disturbed = [each.steps.numbers[~each.steps.is_undisturbed] for each in model.loops]
    is_left = ~np.isin(waits.steps, np.concatenate(disturbed))
    return Lateness(by_rank, waits.select(is_left) if is_left.sum() >= LEAST_UNDISTURBED else waits)


def _from_step_times(by_rank: dict[int, StepSet]) -> Arrivals:
    """Ranks that never meet wait for nobody, but the job ends with its slowest."""
    times = [
        dict(zip(n.numbers.tolist(), n.time_ns.tolist(), strict=True)) for n in by_rank.values()
    ]
    shared = sorted(set(times[0]).intersection(*times))
    lengths = np.array([[each[step] for step in shared] for each in times], float).T
    waited = lengths.max(axis=1, initial=0)[:, None] - lengths
    return Arrivals(np.array(shared, int), list(by_rank), waited, np.zeros_like(waited))
