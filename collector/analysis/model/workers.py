"""How a loop's workers got on in some of its time: how many there were, and on which cores."""

from typing import NamedTuple

import numpy as np

from collector.analysis.model import machine
from collector.analysis.model.busy_lines import helpers_of
from collector.analysis.model.locations import locations
from collector.analysis.model.loop import Loop
from collector.analysis.model.processes import MAIN, processes
from collector.analysis.model.samples import sample_rows
from collector.analysis.reading.columns import Columns, grouped, pick
from collector.intervals import Intervals
from collector.vocabulary.frameworks import FETCHES_FROM_AN_ITERABLE

_MOST = 0.9  # of the workers' busy time


class Demand(NamedTuple):
    """Of some processes that share cores, in cores, over the time in which any of them is busy."""

    used: float
    wanted: float  # running, or waiting for a core
    cores: int  # that they may run on
    usable: float  # fewer under a cgroup's quota


def demand_of_workers(loop: Loop, when: Intervals) -> Demand | None:
    """With any other rank's that have the same cores. None if most do not have the same."""
    own = machine.rows_during(loop.dataset, helpers_of(loop), when)
    workers = [at for at in machine.on_its_host(loop) if _has_a_role(loop, at)]
    return _demand(loop, own, workers, when)


def demand_of_loops(loop: Loop, when: Intervals) -> Demand | None:
    """Of this loop's process, and of the other ranks that have the same cores."""
    own = machine.rows_during(loop.dataset, [loop.client], when)
    return _demand(loop, own, ranks_beside(loop, when), when)


def ranks_beside(loop: Loop, when: Intervals) -> list[int]:
    """The processes that work on its cores in that time, itself included, without any workers."""
    clients = [at for at in machine.on_its_host(loop) if not _has_a_role(loop, at)]
    rows = machine.rows_during(loop.dataset, clients, when)
    is_same = np.isin(_core_sets(rows), _core_sets(rows)[rows["process"] == loop.client])
    return sorted({loop.client, *rows["process"][is_same].tolist()})


def _has_a_role(loop: Loop, client: int) -> bool:
    return loop.dataset.once(processes)[client].role != MAIN


def _core_sets(rows: Columns) -> np.ndarray:
    return np.asarray(rows["first_core"] << 16 | rows["cores"])


def _demand(loop: Loop, own: Columns, clients: list[int], when: Intervals) -> Demand | None:
    sets, which = np.unique(_core_sets(own), return_inverse=True)
    lengths = np.bincount(which, own["duration_ns"])
    if not lengths.any() or lengths.max() < _MOST * lengths.sum():
        return None
    rows = machine.rows_during(loop.dataset, clients, when)
    rows = pick(rows, _core_sets(rows) == sets[lengths.argmax()])
    # Rows of different processes begin at different times, so each counts as far as it lies inside.
    inside = when.covered(rows["time_ns"], rows["time_ns"] + rows["duration_ns"])
    weights = inside / np.maximum(rows["duration_ns"], 1)
    whole_ns = max(when.within(Intervals.of(rows["time_ns"], rows["duration_ns"])).total, 1)
    used, queued = (float(weights @ rows[each]) / whole_ns for each in ("used_ns", "queued_ns"))
    return Demand(used, used + queued, int(rows["cores"].max()), machine.usable_cores(rows))


def workers_at(loop: Loop, time_ns: int) -> int:
    """How many of its workers were there at that time, busy or not."""
    rows = loop.dataset.once(sample_rows)
    rows = pick(rows, np.isin(rows["client"], helpers_of(loop)))
    return sum(
        int(own["time_ns"].min() <= time_ns <= (own["time_ns"] + own["duration_ns"]).max())
        for _, own in grouped(rows, "client")
    )


def reads_an_iterable(loop: Loop) -> bool:
    """Whether its loader, or a worker of that, was seen to read an IterableDataset."""
    known = loop.dataset.once(locations)
    clients = (loop.client, *helpers_of(loop))
    return any(known[each].catalog.has_function(FETCHES_FROM_AN_ITERABLE) for each in clients)
