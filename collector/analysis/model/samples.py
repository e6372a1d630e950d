"""The samples of Python stacks. A stored *row* holds one, or several in turn that saw the same."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from collector.analysis.reading.columns import Columns, numbers, pick
from collector.analysis.reading.dataset import Dataset
from collector.intervals import Times
from collector.vocabulary.frameworks import EMPTIES_THE_CACHE, WAITS_FOR_THE_DEVICE

SAMPLE_NS = 10_000_000  # from one sample to the next, at most


def sample_rows(dataset: Dataset) -> Columns:
    """Of all steps, as a worker's have none. Ask through `dataset.once`."""
    table = dataset.narrowed(steps=None).table("python_samples")
    rows = {name: numbers(table[name], 0) for name in ("thread", "stack", "time_ns", "duration_ns")}
    rows |= {name: numbers(table[name], False) for name in ("running", "native")}
    return rows | {"client": numbers(table["process"]), "step": numbers(table["step"])}


def as_samples(rows: Columns) -> Columns:
    """One row for each sample, whose `time_ns` is the end of the time that it stands for."""
    counts = _sample_counts(rows)
    samples = pick(rows, np.repeat(np.arange(len(counts)), counts))
    number = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    samples["duration_ns"] = samples["duration_ns"] // np.repeat(counts, counts)
    samples["time_ns"] = samples["time_ns"] + (number + 1) * samples["duration_ns"] - 1
    return samples


def first_seen(rows: Columns) -> Times:
    """For each row, the time of its first sample."""
    return np.asarray(rows["time_ns"] + rows["duration_ns"] // _sample_counts(rows) - 1)


def _sample_counts(rows: Columns) -> Times:
    return np.clip(np.rint(rows["duration_ns"] / SAMPLE_NS), 1, 1000).astype(np.int64)


def device_waits(dataset: Dataset) -> Columns:
    """The rows in a call that waits for the device and has no span. Ask through `dataset.once`."""
    return _rows_in(dataset, WAITS_FOR_THE_DEVICE)


def cache_releases(dataset: Dataset) -> Columns:
    """The rows in a call that empties an allocator's cache. Ask through `dataset.once`."""
    return _rows_in(dataset, EMPTIES_THE_CACHE)


def _rows_in(dataset: Dataset, functions: tuple[str, ...]) -> Columns:
    def keys(table: pa.Table, column: str) -> Times:
        return np.asarray(numbers(table["process"]) << 32 | numbers(table[column], 0))

    frames, stacks = dataset.table("python_frames"), dataset.table("python_stacks")
    frames = frames.filter(pc.is_in(frames["function"], pa.array(functions)))
    stacks = stacks.filter(np.isin(keys(stacks, "frame"), keys(frames, "frame")))
    rows = dataset.once(sample_rows)
    return pick(rows, np.isin(rows["client"] << 32 | rows["stack"], keys(stacks, "stack")))
