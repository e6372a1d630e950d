"""What limits each operator, line and module, and how near it comes to that limit."""

import collections
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

import numpy as np
import pyarrow as pa

from collector.analysis.model.hardware.flops import present_tensors
from collector.analysis.model.model import Model
from collector.analysis.model.roofline.calls import Calls, sampled_calls
from collector.analysis.model.roofline.kernels import Kernel, Kernels
from collector.analysis.reading.cells import INTEGER, REAL, TEXT, from_rows, microseconds
from collector.analysis.reading.dataset import Dataset
from collector.analysis.reading.shape_text import readable
from collector.analysis.tables.registry import assembler
from collector.intervals import Times

K = TypeVar("K", bound=Hashable)

_FED_BY = "PyTorch's operators with their shapes, and on a device their kernels"
_FIGURES = dict.fromkeys(["Count", "Time(us)", "Share(%)", "FLOPs", "Bytes"], REAL)
_FIGURES |= dict.fromkeys(["TFLOP/s", "GB/s", "FLOPs/Byte"], REAL)
_FIGURES |= {"Bound": TEXT, "Of Bound(%)": REAL, "Rank": INTEGER}


@assembler(fed_by=_FED_BY)
def roofline(dataset: Dataset) -> pa.Table:
    columns = {"Operator": TEXT, "Shapes": TEXT, "Dtype": TEXT, **_FIGURES, "Line": TEXT}
    columns |= {"Grid": TEXT, "Block": TEXT, "Registers": INTEGER}
    return from_rows(columns, (row for each in _calls(dataset) for row in _operators(each)))


@assembler(fed_by=_FED_BY)
def roofline_lines(dataset: Dataset) -> pa.Table:
    def rows(calls: Calls) -> Iterator[tuple[object, ...]]:
        of_site = calls.steps.loop.locations.of_site
        for location, own in _groups(calls, "site", lambda site: [of_site(site)]):
            if location:
                yield location.where, *_figures(calls, own), location.text

    columns = {"Line": TEXT, **_FIGURES, "Source": TEXT}
    return from_rows(columns, (row for each in _calls(dataset) for row in rows(each)))


@assembler(fed_by=_FED_BY)
def roofline_modules(dataset: Dataset) -> pa.Table:
    def rows(calls: Calls) -> Iterator[tuple[object, ...]]:
        site = calls.steps.loop.locations.catalog.site
        for module, own in _groups(calls, "site", lambda number: set(site(number).modules)):
            yield module.path, module.type, *_figures(calls, own)

    columns = {"Module": TEXT, "Type": TEXT, **_FIGURES}
    return from_rows(columns, (row for each in _calls(dataset) for row in rows(each)))


def _calls(dataset: Dataset) -> list[Calls]:
    return dataset.once(Model).once(sampled_calls)[:1]


def _operators(calls: Calls) -> Iterator[tuple[object, ...]]:
    labels, kernels = calls.sample.labels, Kernels(calls)

    def key(label: int) -> list[tuple[str, str | None, str]]:
        shapes, dtypes = (labels[each][label].as_py() for each in ("shapes", "dtypes"))
        return [(labels["name"][label].as_py(), readable(present_tensors(shapes)), dtypes)]

    for (name, shapes, _), own in _groups(calls, "label", key):
        slowest = int(own[calls["time_ns"][own].argmax()])
        dtype = calls.dtypes[slowest] or None
        grid, block, registers = (kernels.longest(own) or Kernel("")).config
        config = grid and str(grid), block and str(block), registers
        yield name, shapes, dtype, *_figures(calls, own), calls.location(slowest).where, *config


def _groups(calls: Calls, column: str, keys: Callable[[int], Iterable[K]]) -> list[tuple[K, Times]]:
    """The calls that have each key, the most time first."""
    order = np.argsort(calls[column], kind="stable")
    values, starts = np.unique(calls[column][order], return_index=True)
    members = collections.defaultdict(list)
    for value, rows in zip(values.tolist(), np.split(order, starts[1:]), strict=True):
        for key in keys(value):
            members[key].append(rows)
    groups = [(key, np.concatenate(own)) for key, own in members.items()]
    return sorted(groups, key=lambda each: -calls["time_ns"][each[1]].sum())


def _figures(calls: Calls, rows: Times) -> tuple[object, ...]:
    """For one step. Rates and the bound are of those calls whose bytes are known."""
    time_ns, steps = calls["time_ns"][rows], calls.steps.size
    flops, size = float(calls.flops[rows].sum()), float(calls.bytes[rows].sum())
    known_ns = int(time_ns[(calls.bytes[rows] > 0) | (calls.flops[rows] > 0)].sum())
    bound_ns, bound = calls.bound_ns[rows], calls.bound_of(rows)
    return (
        round(len(rows) / steps, 3),
        microseconds(time_ns.sum() / steps),
        round(100 * calls.share_of(rows), 3),
        flops / steps or None,
        size / steps or None,
        flops / known_ns / 1000 if flops else None,
        size / known_ns if size else None,
        flops / size if flops and size else None,
        bound and str(bound),
        bound and round(100 * bound_ns.sum() / time_ns[bound_ns > 0].sum(), 3),
        calls.steps.loop.rank,
    )
