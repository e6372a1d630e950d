"""The latest figures of the most recent runs, for metrics. They outlast a run's end."""

import collections
import threading
from collections.abc import Iterable
from typing import NamedTuple

from collector.service.pipeline.activity import Figures

MAX_RUNS = 100  # whatever the config asks for
MAX_NAME_CHARS = 100
TROUBLES = ("fault", "hang", "nan")


class RunFigures(NamedTuple):
    """One run's. `figures` are its slowest rank's, with the memory of its fullest process."""

    name: str
    is_open: bool
    figures: Figures
    troubles: dict[str, int]


class RecentRuns:
    """What is remembered of the runs that last had something to tell."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._runs: dict[str, tuple[Figures, collections.Counter[str]]] = {}

    def note(self, run: str, *, figures: Figures | None = None, trouble: str | None = None) -> None:
        with self._lock:
            before, troubles = self._runs.pop(run, (Figures(), collections.Counter()))
            troubles.update(filter(None, [trouble]))
            # A data worker that leaves has no steps to tell of.
            is_better = figures is not None and (figures.step is not None or before.step is None)
            self._runs[run] = figures if figures and is_better else before, troubles
            if len(self._runs) > MAX_RUNS:
                del self._runs[next(iter(self._runs))]

    def latest(self, clients: Iterable[tuple[str, Figures]], most: int) -> list[RunFigures]:
        """With the clients that are connected. Open runs come before those that have ended."""
        by_run = collections.defaultdict(list)
        for run, figures in clients:
            by_run[run].append(figures)
        for run, own in by_run.items():
            if (figures := _together(own)) != Figures():
                self.note(run, figures=figures)
        with self._lock:
            found = {
                run[:MAX_NAME_CHARS]: RunFigures(
                    run[:MAX_NAME_CHARS], run in by_run, figures, dict(troubles)
                )
                for run, (figures, troubles) in self._runs.items()
            }
        latest_first = list(found.values())[::-1]
        return sorted(latest_first, key=lambda each: not each.is_open)[:most]


def _together(clients: list[Figures]) -> Figures:
    slowest = max(clients, key=lambda each: each.step_s or 0)
    return slowest._replace(
        host_bytes=max(each.host_bytes or 0 for each in clients) or None,
        device_bytes=max(each.device_bytes or 0 for each in clients) or None,
    )
