"""The time of each phase of the job's loop."""

import itertools
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from collector.analysis.model.breakdown import summed
from collector.analysis.model.loop import StepSet
from collector.analysis.model.model import Model
from collector.analysis.reading.cells import INTEGER, REAL, TEXT, from_rows, microseconds
from collector.analysis.reading.dataset import Dataset
from collector.analysis.tables.registry import assembler
from collector.vocabulary.activities import PHASES

_COLUMNS = {"Phase": TEXT, **dict.fromkeys(["Time(us)", "Share(%)", "Per Step(us)"], REAL)}
_COLUMNS |= {"Rank": INTEGER, "Start-up(us)": REAL, "After Steps(us)": REAL, "Warm-up(us)": REAL}


@assembler(fed_by="a PyTorch job, or ranges that are named as phases, such as span('forward')")
def phases(dataset: Dataset) -> pa.Table:
    model = dataset.once(Model)
    judged = sorted((each for each in model.judged if each.loop.phases), key=lambda n: n.loop.rank)
    by_rank = itertools.groupby(judged, key=lambda each: each.loop.rank)
    return from_rows(_COLUMNS, (row for _, its in by_rank for row in _rows(model, list(its))))


def _rows(model: Model, judged: list[StepSet]) -> Iterator[tuple[object, ...]]:
    """For the loops of one rank."""
    spent = summed((each.loop.phases, each.rows) for each in judged)
    chosen = [model.chosen_of(each.loop) for each in judged]
    in_steps = summed((each.loop.phases, each.rows) for each in chosen)
    warm_up = summed(
        (n.loop.phases, np.setdiff1d(n.rows[n.loop.steps.is_warm_up[n.rows]], its.rows))
        for n, its in zip(chosen, judged, strict=True)
    )
    around = [each.loop.phases_around for each in judged if model.chosen.steps is None]
    before, after = (summed((each, np.array([at])) for each in around) for at in (0, 1))
    count = sum(each.size for each in judged)
    for phase in PHASES:
        share = round(100 * spent[phase] / (spent.total() or 1), 3)
        per_step = microseconds(spent[phase] / count) if model.has_steps else None
        total_us = (before[phase] + in_steps[phase] + after[phase]) / 1000
        apart = before[phase] / 1000, after[phase] / 1000, warm_up[phase] / 1000
        yield str(phase), total_us, share, per_step, judged[0].loop.rank, *apart
