"""Alternates our measurement with the peer's, and reports medians."""

import contextlib
import dataclasses
import statistics
import tempfile
import time
from pathlib import Path

# A child's peak memory starts from its parent's, so a small process starts it.
PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


@dataclasses.dataclass
class Figure:
    name: str
    ours: str
    peer: str
    value: float
    unit: str
    at_most: float | None = None
    at_least: float | None = None
    aim: float | None = None  # beyond the limit; missing it fails nothing

    @property
    def is_met(self):
        if self.at_most is not None:
            return self.value <= self.at_most
        return self.at_least is None or self.value >= self.at_least

    def __str__(self):
        target = f"<= {self.at_most}" if self.at_most is not None else f">= {self.at_least}"
        verdict = f"{target:<8} {'met' if self.is_met else 'MISSED'}"
        if self.at_most is None and self.at_least is None:
            verdict = ""
        if self.aim is not None:
            is_reached = self.value >= self.aim if self.at_least else self.value <= self.aim
            verdict = f"{verdict:<15}  aim {self.aim}{', reached' if is_reached else ''}"
        result = f"{self.value:.3g}{self.unit}"
        return f"{self.name:<34} {self.ours:>20}  {self.peer:<38} {result:>9}  {verdict}"


def alternate(rounds, *measurements):
    """The median of each measurement. Taking turns spreads the machine's noise over all."""
    results = [[measure() for measure in measurements] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*results, strict=True)]


def against(name, times_ms, peer, peer_times_ms, **targets):
    """For sets of processes. Only those of one set took turns, so each set gives its own ratio."""
    ratios = [ours / theirs for ours, theirs in zip(times_ms, peer_times_ms, strict=True)]
    mine = f"{statistics.fmean(times_ms):.1f} ms"
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    other = f"{peer} {statistics.fmean(peer_times_ms):.1f} ms; {spread}"
    return Figure(name, mine, other, statistics.fmean(ratios), "x", **targets)


def processor_seconds(pid):
    """The time that all threads of another process have run, to the nanosecond. For Linux."""
    return time.clock_gettime(~pid << 3 | 2)  # what `clock_getcpuclockid` gives


@contextlib.contextmanager
def scratch():
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        yield Path(folder)


def warm_pages(folder, size_bytes):
    """A virtual machine's first touch of a page costs several times the write that is measured."""
    with open(folder / "warm", "wb") as file:
        for _ in range(size_bytes >> 22):
            file.write(bytes(1 << 22))
    (folder / "warm").unlink()
