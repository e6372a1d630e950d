"""The run that a report is of, and the words with which a figure states its scope."""

from collections.abc import Iterable

import attrs
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from collector.analysis.findings.answer import answer
from collector.analysis.findings.finding import Finding
from collector.analysis.model.coverage import folding, sampled_clients
from collector.analysis.model.model import Model
from collector.analysis.reading.columns import Columns, joined, pick
from collector.analysis.reading.dataset import Dataset
from collector.capture.values import Ranges
from collector.report.figures import Table
from collector.text.units import counted, duration

_STEP_COLUMNS = ("rank", "step", "time_ns", "clock_ns", "ours_ns", "before_ns")
_STEP_FLAGS = ("is_warm_up", "is_judged", "has_operators", "has_kernels")


@attrs.frozen
class Subject:
    """What a view is given: the run, and how much of it the page has room for."""

    dataset: Dataset
    max_rows: int = 500  # of a table
    max_bars: int = 8000  # of a timeline or a flame view

    @property
    def model(self) -> Model:
        return self.dataset.once(Model)

    @property
    def steps(self) -> Columns:
        """The model's chosen steps of all ranks together, by step and rank.

        `clock_ns` is a step's length as it ran on the host, with collector's `ours_ns` in it.
        """
        return self.dataset.once(_steps)

    @property
    def steady_steps(self) -> NDArray[np.int64]:
        """The numbers of the judged ones."""
        return np.unique(self.steps["step"][self.steps["is_judged"]])

    def steps_with(self, flag: str) -> NDArray[np.int64]:
        """The numbers of those for which `has_operators` or `has_kernels` holds on every rank."""
        return np.setdiff1d(self.steps["step"], self.steps["step"][~self.steps[flag]])

    @property
    def ranks(self) -> list[int]:
        return sorted({client.rank for client in self.dataset.clients})

    @property
    def has_ranks(self) -> bool:
        """Whether the run has several, chosen or not."""
        return len({each.rank for each in self.dataset.narrowed(ranks=None).clients}) > 1

    @property
    def findings(self) -> list[Finding]:
        return self.dataset.once(answer).findings

    def which_steps(self, steps: NDArray[np.int64]) -> str:
        """Such as `steps 2 to 40, without the warm-up`."""
        if len(steps) == 1:
            which = f"step {steps[0]:,}"
        elif len(steps) == steps[-1] - steps[0] + 1:
            which = f"steps {steps[0]:,} to {steps[-1]:,}"
        else:
            which = f"{len(steps):,} of steps {steps[0]:,} to {steps[-1]:,}"
        warming = self.steps["step"][self.steps["is_warm_up"]]
        return f"{which}, {'with' if np.isin(steps, warming).any() else 'without'} warm-up"

    def which_ranks(self, how: str, ranks: Iterable[int] | None = None) -> str:
        """Such as `, summed over 8 ranks`. Nothing for a run that has only one."""
        own = self.ranks if ranks is None else sorted(set(ranks))
        if not self.has_ranks or not own:
            return ""
        return f", on rank {own[0]}" if len(own) == 1 else f", {how} {counted(len(own), 'rank')}"

    @property
    def is_narrowed_in_time(self) -> bool:
        chosen = self.dataset.selection
        return chosen.since_ns is not None or chosen.until_ns is not None

    @property
    def narrowing(self) -> str:
        """A sentence on what the reader has chosen, or nothing."""
        chosen, parts = self.dataset.selection, []
        if chosen.steps is not None:
            parts.append(f"--steps {_spelled(chosen.steps)}")
        if chosen.ranks is not None:
            parts.append(f"--ranks {_spelled(chosen.ranks)}")
        if chosen.since_ns is not None:
            parts.append(f"the time from {duration(chosen.since_ns)}")
        if chosen.until_ns is not None:
            parts.append(f"the time until {duration(chosen.until_ns)}")
        return f"Narrowed to {' and '.join(parts)}." if parts else ""

    def in_total(self, *, with_folded: bool = False, is_sampled: bool = True) -> str:
        """The scope of sums. `is_sampled` says whether `--overhead` leaves any such spans out."""
        chosen = self.dataset.selection
        if chosen.steps is not None and len(self.steps["step"]):
            when = self.which_steps(np.unique(self.steps["step"]))
        elif self.is_narrowed_in_time:
            when = "the chosen time"
        else:
            when = "the whole run, with start-up and warm-up"
        text = f"Totals for {when}{self.which_ranks('summed over')}."
        if is_sampled and sampled_clients(self.dataset):
            text += " Only of what --overhead recorded; nothing is scaled up."
        if self.dataset.once(folding):
            counts = with_folded and self.dataset.counts_folded
            text += f" {'With' if counts else 'Without'} the steps that --keep-last has folded."
        return text

    def table(self, key: str, title: str, scope: str, rows: pa.Table) -> list[Table]:
        """None if it is empty. Else its first rows, and the columns that have any value."""
        if not len(rows):
            return []
        if len(rows) > self.max_rows:
            scope += f" Only the first {self.max_rows:,} rows are shown."
        rows = rows[: self.max_rows]
        filled = [name for name in rows.column_names if rows[name].null_count < len(rows)]
        return [Table(key=key, title=title, scope=scope, rows=rows.select(filled))]


def _spelled(intervals: Ranges) -> str:
    def one(first: int, last: int) -> str:
        is_open = last > 1 << 40
        return str(first) if first == last else f"{first}-{'' if is_open else last}"

    return ",".join(one(first, last) for first, last in intervals)


def _steps(dataset: Dataset) -> Columns:
    model, by_loop = dataset.once(Model), []
    for chosen, judged in zip(model.chosen_steps, model.judged, strict=True):
        table, rows = chosen.loop.steps, chosen.rows
        columns = [np.full(len(rows), chosen.loop.rank), chosen.numbers, chosen.time_ns]
        columns += [chosen.when.lengths, (table.stalled_ns + table.slowed_ns)[rows]]
        columns += [table.before_ns[rows], table.is_warm_up[rows], np.isin(rows, judged.rows)]
        columns += [table.has_operators[rows], table.has_kernels[rows]]
        if table.are_numbered:
            by_loop.append(dict(zip((*_STEP_COLUMNS, *_STEP_FLAGS), columns, strict=True)))
    steps = joined(by_loop, (*_STEP_COLUMNS, *_STEP_FLAGS))
    steps |= {name: steps[name].astype(bool) for name in _STEP_FLAGS}
    return pick(steps, np.lexsort((steps["rank"], steps["step"])))
