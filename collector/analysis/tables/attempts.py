"""A job's attempts: one, and another for each restart."""

import pyarrow as pa

from collector.analysis.faults.reports import fault_reports
from collector.analysis.faults.text import headline
from collector.analysis.model import attempts as model_attempts
from collector.analysis.model.model import Model
from collector.analysis.reading.cells import INTEGER, REAL, TEXT, from_rows
from collector.analysis.reading.dataset import Dataset
from collector.analysis.tables.registry import assembler

_COLUMNS = {"Attempt": INTEGER, "Steps": INTEGER, "Ranks": INTEGER, "Time(us)": REAL}
_COLUMNS |= {"Downtime(us)": REAL, "Redone Steps": INTEGER, "Redone(us)": REAL}
_COLUMNS |= {"Failed Rank": INTEGER, "End": TEXT}


@assembler(fed_by="steps, or a restart by torchrun or Slurm")
def attempts(dataset: Dataset) -> pa.Table:
    model, rows = dataset.once(Model), []
    every = model.once(model_attempts.attempts)
    ends = [
        n for n in model.whole.once(fault_reports) if not (n.get("recovered") or "ended_for" in n)
    ]
    for each in every if len(every) > 1 or every[0].steps else ():
        fault = next((report for report in ends if report.get("attempt") == each.number), None)
        time_ns = each.loops[0].steps.time_ns.sum() if each.loops else 0
        downtime_us, redone_us = (ns and ns / 1000 for ns in (each.downtime_ns, each.redone_ns))
        counts = each.number, each.steps, each.ranks, time_ns / 1000
        end = (fault["rank"], headline(fault)) if fault else (None, None)
        rows.append((*counts, downtime_us, each.redone_steps, redone_us, *end))
    return from_rows(_COLUMNS, rows)
