"""Where the host's time goes in a step."""

import collections

import attrs
import numpy as np

from collector.analysis.dataset import Dataset, grouped, pick
from collector.analysis.intervals import Union
from collector.protocol.kinds import NONE

OUTSIDE = "Python, outside operators"
# Where several apply at once, on any of the process's threads, the first one takes the time.
ACTIVITIES = (
    COMPILATION := "compilation",
    GARBAGE := "garbage collection",
    DATA := "waiting for data",
    DEVICE := "waiting for the device",
    _BLOCKED := "blocked in a collective",
    OPERATORS := "operators",
    COMMUNICATION := "communication",
)


@attrs.frozen
class StepTime:
    """Of one process. With no steps, the one entry is all its time, and its step is NONE."""

    rank: int
    steps: np.ndarray
    durations_ns: np.ndarray
    spent_ns: dict[str, np.ndarray]  # in each step, by activity; they add up to its duration


def step_times(dataset: Dataset) -> list[StepTime]:
    labels = dataset.labels
    activity = _activities(dataset)
    is_step = labels.is_kind("step")
    steps = dataset.all_spans(["step", "start_ns", "duration_ns"], is_step)
    unions: dict[int, list[Union]] = collections.defaultdict(lambda: [Union() for _ in ACTIVITIES])
    for chunk in dataset.spans(["device", "start_ns", "duration_ns"], activity != NONE):
        for (client,), own in grouped(pick(chunk, chunk["device"] == NONE), "client"):
            doing = activity[own["label"]]
            for each in np.flatnonzero(np.bincount(doing)).tolist():
                unions[client][each].add(
                    own["start_ns"][doing == each], own["duration_ns"][doing == each]
                )
    windows = {
        client: (own["step"], own["start_ns"], own["start_ns"] + own["duration_ns"])
        for (client,), own in grouped(pick(steps, np.argsort(steps["start_ns"])), "client")
    }
    if not windows:
        for client, own_unions in unions.items():
            start, end = own_unions[ACTIVITIES.index(OPERATORS)].bounds
            if len(start):
                windows[client] = np.array([NONE]), start[:1], end[-1:]
    is_python = labels.matching("^aten::").any() or not all(c.imported for c in dataset.clients)
    outside = OUTSIDE if is_python else "outside operators"
    found = []
    for client, (numbers, low, high) in windows.items():
        spent, so_far, covered = {}, Union(), np.zeros(len(low), np.int64)
        for name, union in zip(ACTIVITIES, unions[client], strict=True):
            so_far = Union(so_far, union)
            spent[name] = -covered + (covered := so_far.within(low, high))
        spent[COMMUNICATION] += spent.pop(_BLOCKED)
        spent[outside] = high - low - covered
        found.append(StepTime(dataset.clients[client].rank, numbers, high - low, spent))
    return found


def _activities(dataset: Dataset) -> np.ndarray:
    """Each label's place in ACTIVITIES."""
    labels = dataset.labels
    waits = r"^(cuda|cu|hip|aclrt)\w*Synchronize|^(cuda|hip|aclrt)Memcpy(WithStream)?$"
    if dataset.has_device_tasks or "accelerator" in dataset.table("facts")["name"].to_pylist():
        waits += "|^aten::(_local_scalar_dense|nonzero)$"  # they wait for a result
    tests = {
        COMPILATION: labels.matching(r"^torch\.compile$|\(dynamo_timed\)$"),
        GARBAGE: labels.matching("^(garbage collection|Python GC)$"),
        DATA: labels.matching(r"^(enumerate\(DataLoader\)|DataLoader\.__iter__)"),
        DEVICE: labels.matching(waits),
        _BLOCKED: labels.matching("^_?c10d"),
        OPERATORS: labels.is_kind("op", "api"),
        COMMUNICATION: labels.is_kind("communication"),
    }
    return np.select([tests[name] for name in ACTIVITIES], range(len(ACTIVITIES)), NONE)
