"""When a notebook's kernel waits for its next cell. That is the user's time, and no step's."""

import numpy as np
import pyarrow.compute as pc

from collector.analysis.model.samples import sample_rows
from collector.analysis.model.stacks import catalogs
from collector.analysis.reading.columns import numbers, pick
from collector.analysis.reading.dataset import Dataset
from collector.intervals import Intervals
from collector.vocabulary.frameworks import NOTEBOOK_KERNEL, is_between_cells


def between_cells(dataset: Dataset, client: int) -> Intervals:
    """Empty for any process that is no kernel."""
    if client not in dataset.once(_kernels):
        return Intervals()
    rows, catalog = dataset.once(sample_rows), dataset.once(catalogs)[client]
    rows = pick(rows, rows["client"] == client)

    def is_between(stack: int) -> bool:
        return is_between_cells([each.file for each in catalog.frames(stack)])

    stacks = list(filter(is_between, np.unique(rows["stack"]).tolist()))
    rows = pick(rows, np.isin(rows["stack"], stacks))
    return Intervals.of(rows["time_ns"], rows["duration_ns"])


def _kernels(dataset: Dataset) -> set[int]:
    frames = dataset.table("python_frames")
    frames = frames.filter(pc.ends_with(frames["file"], NOTEBOOK_KERNEL))
    return set(numbers(frames["process"]).tolist())
