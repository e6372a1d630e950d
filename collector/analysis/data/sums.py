"""Sums of a column over the rows that agree in others, from chunks."""

import collections
from collections.abc import Iterable, Sequence

import pyarrow as pa

from collector.analysis.data.columns import Columns


def sums(
    chunks: Iterable[Columns], keys: Sequence[str], value: str
) -> dict[tuple[int, ...], tuple[int, int]]:
    """For each combination of `keys`: how many rows have it, and their sum of `value`."""
    found: dict[tuple[int, ...], tuple[int, int]] = collections.defaultdict(lambda: (0, 0))
    for chunk in chunks:
        table = pa.table({name: chunk[name] for name in (*keys, value)})
        table = table.group_by(list(keys), use_threads=False).aggregate(
            [([], "count_all"), (value, "sum")]
        )
        columns = (table[name].to_pylist() for name in (*keys, "count_all", f"{value}_sum"))
        for *key, count, total in zip(*columns, strict=True):
            before = found[tuple(key)]
            found[tuple(key)] = before[0] + count, before[1] + total
    return dict(found)
