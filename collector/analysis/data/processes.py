"""What each process is to the job, and which of its threads runs the loop."""

from typing import NamedTuple

import numpy as np

from collector.analysis.data.columns import grouped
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
    last_ns: int = NONE  # the end of its last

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
            last_ns = int((own["start_ns"] + own["duration_ns"]).max())
            found.append(
                Process(MAIN, thread, len(own["step"]), int(own["start_ns"].min()), last_ns)
            )
        else:
            role = roles.get(number, OTHER_PROCESS if by_process else MAIN)
            found.append(Process(role, client.pid or NONE))
    return found
