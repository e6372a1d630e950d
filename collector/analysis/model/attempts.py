"""What each attempt of a job did, and what its restarts cost."""

import itertools
from typing import NamedTuple

import numpy as np

from collector.analysis.model.loop import Loop, loops
from collector.analysis.model.model import Model
from collector.analysis.reading.jobs import attempts_by_client, invocations
from collector.vocabulary.activities import Activity


class Attempt(NamedTuple):
    """The figures are those of its `loops`, the longest first. It may have failed without any."""

    number: int
    loops: list[Loop]
    ranks: int
    downtime_ns: int | None = None  # from its last step, or its beginning, to the next attempt's
    redone_steps: int | None = 0  # that a later attempt took again. None if nothing shows that
    redone_ns: int | None = 0

    @property
    def steps(self) -> int:
        return len(self.loops[0].steps) if self.loops else 0


def attempts(model: Model) -> list[Attempt]:
    """Of all ranks and steps. Ask through `model.once`."""
    numbers, every = model.whole.once(attempts_by_client), []
    stepping = sorted(
        (n for n in model.whole.once(loops) if n.has_steps), key=lambda n: -len(n.steps)
    )
    for number in range(max(numbers.values(), default=0) + 1):
        own = [each for each in stepping if each.attempt == number]
        ranks = {each.rank for each in model.whole.clients if numbers[each.client] == number}
        every.append(Attempt(number, own, len(ranks)))
    for ended, resumed in itertools.pairwise([each for each in every if each.loops]):
        table, is_lost = ended.loops[0].steps, _lost_steps(ended, resumed)
        every[ended.number] = ended._replace(
            redone_steps=None if is_lost is None else int(is_lost.sum()),
            redone_ns=None if is_lost is None else int(table.time_ns[is_lost].sum()),
        )
    extents = [_extent(model, each) for each in every] if len(every) > 1 else []
    known = [(number, extent) for number, extent in enumerate(extents) if extent]
    for (number, (_, end_ns)), (_, (next_ns, _)) in itertools.pairwise(known):
        every[number] = every[number]._replace(downtime_ns=max(next_ns - end_ns, 0))
    return every


def _extent(model: Model, attempt: Attempt) -> tuple[int, int] | None:
    """Of its steps. One that has none is only its beginning, as all of its time is downtime."""
    if attempt.loops:
        return attempt.loops[0].steps.windows.extent
    numbers, clients = model.whole.once(attempts_by_client), model.whole.clients
    told = {n: each for folder in model.whole.folders for n, each in invocations(folder).items()}
    own = (n for n in clients if numbers[n.client] == attempt.number and n.client in told)
    times = [ns + n.clock_offset_ns for n in own if (ns := told[n.client].since_ns)]
    return (min(times), min(times)) if times else None


def _lost_steps(ended: Attempt, resumed: Attempt) -> np.ndarray | None:
    """By the job's own numbers if those go on, and else those after the last checkpoint."""
    table = ended.loops[0].steps
    if first := resumed.loops[0].steps.numbers[0] * resumed.loops[0].has_all_steps:
        return np.asarray(table.numbers >= first)
    saves = [end for each in ended.loops for end in each.overheads[Activity.CHECKPOINT].end[-1:]]
    return table.windows.end > max(saves) if saves else None


def lost_ns(every: list[Attempt]) -> int:
    """What restarts are known to have cost."""
    return sum((each.downtime_ns or 0) + (each.redone_ns or 0) for each in every)
