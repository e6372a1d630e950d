"""What each process is to the job, and which of its threads runs the loop."""

from typing import NamedTuple

import numpy as np

from collector.analysis.data.columns import Columns, grouped, pick
from collector.analysis.data.dataset import Dataset
from collector.vocabulary.kinds import NONE
from collector.vocabulary.names import ROLE

MAIN = "main"
OTHER_THREAD = "other thread"
OTHER_PROCESS = "other process"


class Process(NamedTuple):
    """One process. Without steps, its times are NONE."""

    role: str  # MAIN, OTHER_PROCESS beside one that has steps, or what it said, such as data worker
    thread: int  # the one that steps, else the first. NONE if that is not known
    steps: int = 0
    first_ns: int = NONE  # the start of its first step
    # The start and the end of each row of steps. Steps that are not chosen or not kept lie between.
    stretches: tuple[tuple[int, int], ...] = ()

    def is_main(self, threads: np.ndarray) -> np.ndarray:
        is_main: np.ndarray = (threads == self.thread) | (self.thread == NONE)
        return is_main


def processes(dataset: Dataset) -> list[Process]:
    """One for each of `dataset.clients`. Ask through `dataset.once`."""
    steps = dataset.whole_steps(["thread", "start_ns", "duration_ns"])
    by_process = {number: own for (number,), own in grouped(steps, "client")}
    facts = dataset.table("facts").to_pylist()
    roles = {fact["process"]: str(fact["value"]) for fact in facts if fact["name"] == ROLE}
    found = []
    for number, client in enumerate(dataset.clients):
        if (own := by_process.get(number)) is not None:
            threads = np.unique(own["thread"])
            thread = int(threads[0]) if len(threads) == 1 else NONE
            stretches = _stretches(own)
            found.append(Process(MAIN, thread, len(own["step"]), stretches[0][0], stretches))
        else:
            role = roles.get(number, OTHER_PROCESS if by_process else MAIN)
            found.append(Process(role, client.pid or NONE))
    return found


def _stretches(steps: Columns) -> tuple[tuple[int, int], ...]:
    steps = pick(steps, np.argsort(steps["start_ns"]))
    firsts = np.flatnonzero(np.append(True, np.diff(steps["step"]) > 1))
    ends = np.maximum.reduceat(steps["start_ns"] + steps["duration_ns"], firsts)
    return tuple(zip(steps["start_ns"][firsts].tolist(), ends.tolist(), strict=True))
