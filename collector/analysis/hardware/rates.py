"""The FLOPs of a run's operators, and the time that they took for them."""

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

from collector.analysis.data.columns import Columns, Mask, numbers, pick
from collector.analysis.data.dataset import Dataset
from collector.analysis.data.device_time import device_times
from collector.analysis.data.labels import Labels
from collector.analysis.data.sample import nearest_above, parent_rows, take_sample
from collector.analysis.data.sums import sums
from collector.analysis.hardware.flops import COUNTED, flops
from collector.analysis.hardware.peaks import Peak
from collector.analysis.lines.stacks import NO_CATALOG, Module, catalogs
from collector.vocabulary.kinds import NONE
from collector.vocabulary.names import ACCELERATOR

MAX_STEPS = 50


@attrs.define
class Work:
    """The FLOPs of some calls. The rate comes from those of them that were timed."""

    flops: float = 0
    timed_flops: float = 0
    timed_ns: int = 0

    @property
    def tflops(self) -> float | None:
        return self.timed_flops / self.timed_ns / 1000 if self.timed_ns else None


class Calls(NamedTuple):
    """What some calls have in common."""

    rank: int
    label: int
    modules: tuple[Module, ...]


@attrs.frozen
class Arithmetic:
    """All of a run's counted operators. The times are of the steps that were timed."""

    work: dict[Calls, Work]
    busy_ns: int = 0  # in all operators, or in all kernels
    wall_ns: int = 0  # for each device

    def by(self, keys: Callable[[Calls], list[Any]]) -> dict[Any, Work]:
        """Summed for each of the keys that some calls have."""
        found: dict[Any, Work] = collections.defaultdict(Work)
        for calls, work in self.work.items():
            for whole in map(found.__getitem__, keys(calls)):
                whole.flops += work.flops
                whole.timed_flops += work.timed_flops
                whole.timed_ns += work.timed_ns
        return dict(found)


def arithmetic(dataset: Dataset) -> Arithmetic:
    """Ask through `dataset.once`."""
    each_call = _flops_by_label(dataset.labels)
    if not each_call.any():
        return Arithmetic({})
    calls = dataset.all_spans(["id", "parent", "step", "site", "duration_ns"], each_call > 0)
    calls = pick(calls, _is_innermost(parent_rows(calls), np.ones(len(calls["id"]), bool)))
    if dataset.has_device_tasks:
        timed, busy_ns, wall_ns = _timed_on_devices(dataset, each_call > 0)
        if len(sampled := numbers(dataset.table("windows")["step"])):
            calls = pick(calls, np.isin(calls["step"], sampled))  # as the kernels are
    elif ACCELERATOR in dataset.table("facts")["name"].to_pylist():
        timed, busy_ns, wall_ns = pick(calls, calls["id"][:0]), 0, 0  # they are only launches
    else:
        timed, busy_ns, wall_ns = _timed_on_the_host(dataset, calls)
    work: dict[Calls, Work] = collections.defaultdict(Work)
    for spans in (calls, timed):
        keys = ("client", "rank", "label", "site")
        for (client, rank, label, site), (count, ns) in sums([spans], keys, "duration_ns").items():
            modules = dataset.once(catalogs).get(client, NO_CATALOG).site(site).modules
            own = work[Calls(rank, label, tuple(dict.fromkeys(modules)))]
            if spans is calls:
                own.flops += count * float(each_call[label])
            else:
                own.timed_flops += count * float(each_call[label])
                own.timed_ns += ns
    return Arithmetic(dict(work), busy_ns, wall_ns)


def rate_cells(work: Work | None, peak: Peak) -> tuple[float | None, ...]:
    """For the columns FLOPs, TFLOP/s and Utilisation(%)."""
    return (work.flops, work.tflops, peak.percent(work.tflops)) if work else (None, None, None)


def _flops_by_label(labels: Labels) -> NDArray[np.float64]:
    found = np.zeros(len(labels))
    rows = np.flatnonzero(labels.is_kind("op") & labels.matching(COUNTED))
    for row, label in zip(rows, labels.table.take(rows).to_pylist(), strict=True):
        found[row] = flops(label["name"], label["shapes"] or "", label["details"] or "")
    return found


def _is_innermost(up: NDArray[np.int64], is_counted: Mask) -> Mask:
    """Under autocast an operator calls itself again, with other types."""
    return is_counted & ~np.isin(np.arange(len(up)), up[is_counted])


def _timed_on_the_host(dataset: Dataset, calls: Columns) -> tuple[Columns, int, int]:
    """In all steps but the job's first."""
    times = dataset.once(device_times)
    first = 1 if any((each.steps > 0).any() for each in times) else NONE
    busy_ns = wall_ns = 0
    for each in times:
        low, high = each.low[each.steps >= first], each.high[each.steps >= first]
        busy_ns += int(each.computing.within(low, high).sum())
        wall_ns += int((high - low).sum())
    is_timed = (calls["step"] >= first) & np.isin(calls["client"], [n.client for n in times])
    return pick(calls, is_timed), busy_ns, wall_ns


def _timed_on_devices(dataset: Dataset, is_counted: Mask) -> tuple[Columns, int, int]:
    """In a sample of the steps. A call takes as long as the kernels under it."""
    times = dataset.once(device_times)
    steps = np.unique(np.concatenate([np.array([NONE]), *(each.steps for each in times)]))
    all_steps = len(np.unique(dataset.whole_steps([])["step"]))
    sample = take_sample(dataset, steps[steps != NONE], max(all_steps, len(steps)), MAX_STEPS)
    spans = sample.spans | {"client": np.array(sample.clients, int)[sample.spans["client"]]}
    is_call = _is_innermost(spans["up"], is_counted[spans["label"]])
    is_kernel = dataset.labels.is_kind("kernel")[spans["label"]]
    call = nearest_above(spans["up"], is_call)
    has_a_call = is_kernel & (call != NONE)
    ns = np.bincount(call[has_a_call], spans["duration_ns"][has_a_call], len(call)).astype(np.int64)
    wall_ns = sum(
        int((each.high - each.low)[np.isin(each.steps, [*sample.steps, NONE])].sum())
        for each in times
        if each.client in spans["client"] and each.computing.extent
    )
    return (
        pick(spans | {"duration_ns": ns}, ns > 0),
        int(spans["duration_ns"][is_kernel].sum()),
        wall_ns,
    )
