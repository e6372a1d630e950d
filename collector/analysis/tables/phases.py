"""The time of each phase of the job's loop."""

import collections

import pyarrow as pa

from collector.analysis.data.cells import INTEGER, REAL, TEXT, from_rows, microseconds
from collector.analysis.lines.phase_time import phase_times
from collector.analysis.tables.registry import Inputs, Needs, assembler
from collector.vocabulary.phases import PHASES

_COLUMNS = {
    "Phase": TEXT,
    "Time(us)": REAL,
    "Share(%)": REAL,
    "Per Step(us)": REAL,
    "Rank": INTEGER,
}


@assembler(
    Needs(), fed_by="a PyTorch job, or ranges that are named as phases, such as span('forward')"
)
def phases(data: Inputs) -> pa.Table:
    spent: dict[int, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    steps: collections.Counter[int] = collections.Counter()
    for each in data.once(phase_times):
        spent[each.rank].update(each.spent_ns)
        steps[each.rank] += each.steps
    rows = []
    for rank, own in sorted(spent.items()):
        for name in PHASES:
            share = round(100 * own[name] / (own.total() or 1), 3)
            per_step = microseconds(own[name] / steps[rank]) if steps[rank] else None
            rows.append((name, own[name] / 1000, share, per_step, rank))
    return from_rows(_COLUMNS, rows)
