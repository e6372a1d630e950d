"""The default summary: one screen on where the time went."""

import attrs
import pyarrow as pa
import pyarrow.compute as pc

from collector.analysis import losses
from collector.analysis.dataset import Dataset
from collector.analysis.registry import ASSEMBLERS

TOP_ROWS = 10


@attrs.frozen
class Section:
    key: str
    title: str
    table: pa.Table


@attrs.frozen
class Overview:
    facts: dict[str, object]
    sections: list[Section]


def overview(dataset: Dataset) -> Overview:
    operators = ASSEMBLERS["op_statistic"](dataset).sort_by([("Total Time(us)", "descending")])
    host = ASSEMBLERS["api_statistic"](dataset).sort_by([("Time(us)", "descending")])
    ranges = host.filter(pc.is_in(host["Level"], pa.array(["step", "range", "module"])))
    sections = [
        Section(
            "operators",
            "Operators",
            operators.select(
                ["OP Type", "Count", "Total Time(us)", "Ratio(%)", "Median(us)", "P99(us)"]
            )[:TOP_ROWS],
        ),
        Section(
            "ranges",
            "Ranges",
            ranges.select(
                ["API Name", "Count", "Time(us)", "Self Time(us)", "Median(us)", "P99(us)"]
            )[:TOP_ROWS],
        ),
    ]
    facts: dict[str, object] = {
        "run": ", ".join(folder.name for folder in dataset.folders),
        "processes": len(dataset.clients),
        "spans": attrs.asdict(losses.counts(dataset.clients, "spans")),
        "dumps": attrs.asdict(losses.counts(dataset.clients, "dumps")),
    }
    return Overview(facts, [each for each in sections if len(each.table)])
