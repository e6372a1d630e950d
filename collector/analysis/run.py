"""`open_run`: a run's tables from Python."""

import json
import os
from pathlib import Path
from typing import Any

import attrs
import pyarrow as pa

from collector.analysis.caveats import lost_data
from collector.analysis.findings.answer import answer
from collector.analysis.findings.finding import Finding
from collector.analysis.metrics import metrics
from collector.analysis.numerics.dumps import dumped_calls
from collector.analysis.reading.dataset import Dataset
from collector.analysis.reading.jobs import of_one_job
from collector.analysis.tables.registry import ASSEMBLERS
from collector.analysis.views.summary import summary
from collector.analysis.views.summary_text import summary_text
from collector.errors import InputError, suggest
from collector.store.arrow_schemas import SCHEMAS, clients_table
from collector.store.reader import RunFolder, run_folders
from collector.vocabulary.clients import Counts


class Run:
    """A run as it was when it was opened. Open it again to see what has arrived since."""

    def __init__(self, path: Path, folders: list[RunFolder], job: int | str | None = None) -> None:
        self._whole = Dataset(folders)
        self._dataset = of_one_job(self._whole, job)
        self._dumping = self._whole if job is None else self._dataset
        self.name = self._dataset.name
        self.path = path

    def __repr__(self) -> str:
        return summary_text(summary(self._dataset), self.warnings)

    @property
    def spans(self) -> Counts:
        """What became of the run's spans: recorded = stored + filtered + dropped."""
        return lost_data.counts(self._whole.clients, "spans")

    @property
    def dumps(self) -> Counts:
        """The same for its dumps."""
        return lost_data.counts(self._whole.clients, "dumps")

    @property
    def warnings(self) -> list[str]:
        """Losses, unknown tails, repairs and anything else that a reader should know."""
        return [str(each) for each in lost_data.warnings(self._dataset)]

    @property
    def findings(self) -> list[Finding]:
        """What `collector why` finds, ranked."""
        return list(self._dataset.once(answer).findings)

    @property
    def metrics(self) -> dict[str, float | None]:
        """Its step time, throughput, MFU and so on. None stands for one that is not known."""
        return attrs.asdict(self._dataset.once(metrics))

    @property
    def table_names(self) -> list[str]:
        own = (name for folder in self._dataset.folders for name in folder.table_names())
        return list(dict.fromkeys([*ASSEMBLERS, *SCHEMAS, *own]))

    def load_dump(self, call: int, *, rank: int = 0) -> dict[str, Any]:
        """The numpy arrays of the dump that `collector dumps` lists with this call and rank.

        Raises InputError if there is none, it has only statistics, or it fails its checksums.
        """
        calls = [d for d in self._dumping.once(dumped_calls) if (d.call, d.rank) == (call, rank)]
        if len(calls) != 1:
            remedy = "Load one by its path, with collector.load_dump." if calls else ""
            raise InputError(f"rank {rank} has {len(calls)} dumps with the call {call}. {remedy}")
        tensors: dict[str, Any] = calls[0].load()
        return tensors

    def table(self, name: str) -> pa.Table:
        """A summary table, or a stored one, whole and in memory. Raises InputError.

        `spans` comes with its labels' texts. The run's warnings are in the schema's metadata.
        """
        if name not in self.table_names:
            raise InputError(f"the run has no table {name!r}. {suggest(name, self.table_names)}")
        # A node may have stored a table under a name that a later release gave to a summary.
        is_stored = any(name in folder.table_names() for folder in self._dataset.folders)
        if name in ASSEMBLERS and not is_stored:
            table = ASSEMBLERS[name](self._dataset)
        elif name == "clients":
            table = clients_table(self._whole.clients)
        elif name == "labels":
            table = self._dataset.labels.table[:-1]
        else:
            table = self._dataset.stored(name)
        if name == "spans":
            labels = self._dataset.labels
            texts = labels.table.drop_columns("label").take(labels.rows(table["label"]))
            table = pa.table(texts.columns + table.columns, texts.column_names + table.column_names)
        found = self.warnings
        return table.replace_schema_metadata({"warnings": json.dumps(found)} if found else None)


def open_run(
    path: str | os.PathLike[str], *more: str | os.PathLike[str], job: int | str | None = None
) -> Run:
    """Opens a run, which may be live or left by a crash. Raises InputError.

    The folders that several hosts wrote for one job make one run: give them all, or their parent.
    Of a run that holds several jobs, the findings, metrics and summary tables are of one: `job`, by
    default the one with the most steps. "all" pools them.
    """
    folders = [each for given in (path, *more) for each in run_folders(Path(given))]
    return Run(Path(path), folders, job)
