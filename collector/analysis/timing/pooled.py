"""Statistics by name over all ranks and devices, the largest first."""

import collections
import functools

import numpy as np
import pyarrow as pa

from collector.analysis.data.cells import INTEGER, REAL, TEXT, from_rows
from collector.analysis.data.columns import Mask
from collector.analysis.data.dataset import Dataset
from collector.analysis.data.summaries import Histograms, Summary, histograms, summaries
from collector.vocabulary.names import GARBAGE_COLLECTION, OWN_SAMPLING, OWN_WAIT


def operators(dataset: Dataset, rows: int) -> pa.Table:
    labels, on_device = dataset.labels, dataset.has_device_tasks
    wanted = labels.is_kind("kernel" if on_device else "op")
    found = _by_name(dataset, wanted, labels.first_of("op_type", "name"), "self_ns")
    whole = sum(each.total for _, each in found) or 1
    cells = (
        (name, s.count, s.total / 1e3, round(100 * s.total / whole, 3), s.median / 1e3, s.p99 / 1e3)
        for name, s in found[:rows]
    )
    time = "Device Time(us)" if on_device else "Self Time(us)"
    reals = dict.fromkeys([time, "Share(%)", "Median(us)", "P99(us)"], REAL)
    return from_rows({"Operator": TEXT, "Count": INTEGER} | reals, cells)


def ranges(dataset: Dataset, rows: int) -> pa.Table:
    labels = dataset.labels
    wanted = labels.is_kind("range", "module") & ~labels.is_in("level", "python")
    wanted &= ~labels.is_in("name", GARBAGE_COLLECTION, OWN_SAMPLING, OWN_WAIT)
    cells = (
        (name, each.count, *(ns / 1000 for ns in (each.total, each.self_ns, each.median, each.p99)))
        for name, each in _by_name(dataset, wanted, labels["name"], "duration_ns")[:rows]
    )
    reals = dict.fromkeys(["Time(us)", "Self Time(us)", "Median(us)", "P99(us)"], REAL)
    return from_rows({"Name": TEXT, "Count": INTEGER} | reals, cells)


def steps(dataset: Dataset) -> Summary | None:
    """Folded ones included."""
    labels = dataset.labels
    found = _by_name(dataset, labels.is_kind("step"), labels["kind"], "duration_ns")
    return found[0][1] if found else None


def collectives(communication_statistic: pa.Table) -> pa.Table:
    """Summed by hand: Arrow's `group_by` loads a library, which takes 3% of a trace's summary."""
    by_type = collections.defaultdict(list)
    for row in communication_statistic.to_pylist():
        by_type[row["OP Type"]].append((row["Count"], row["Total Time(us)"], row["Max Time(us)"]))
    rows = []
    for name, own in by_type.items():
        counts, totals, longest = zip(*own, strict=True)
        rows.append((name, sum(counts), sum(totals), max(longest)))
    columns = {"Collective": TEXT, "Count": INTEGER, "Time(us)": REAL, "Max(us)": REAL}
    return from_rows(columns, sorted(rows, key=lambda row: -row[2]))


def _by_name(
    dataset: Dataset, wanted: Mask, names: pa.Array, value: str
) -> list[tuple[str, Summary]]:
    groups, keys = dataset.labels.groups(names)
    found = summaries(dataset.gather(functools.partial(_histograms, wanted, groups, value)))
    return [(keys[each.group][0], each) for each in sorted(found, key=lambda each: -each.total)]


def _histograms(wanted: Mask, groups: np.ndarray, measure: str, dataset: Dataset) -> Histograms:
    chunks = (
        chunk | dict.fromkeys(["rank", "device"], np.zeros(len(chunk["label"]), np.int64))
        for chunk in dataset.durations(wanted, measure)
    )
    return histograms(chunks, groups, measure)
