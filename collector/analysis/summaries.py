"""Statistics of durations by group, from chunks, in memory that does not grow with the run.

Each group keeps a histogram with 64 buckets to the octave. A bucket has its own count, sum, least
and greatest, so those are exact, and a quantile is off by less than a bucket's width: 1.6%.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from collector.analysis.dataset import Columns

_BUCKET_SHIFT = 17  # of a float32's 23 fraction bits, 6 remain
_BUCKET_BITS = 31 - _BUCKET_SHIFT
_MERGES = {
    "count": np.add,
    "total": np.add,
    "other": np.add,
    "squares": np.add,
    "least": np.minimum,
    "most": np.maximum,
}


@attrs.frozen(kw_only=True)
class Summary:
    """The durations of one group on one rank and device, in nanoseconds."""

    rank: int
    device: int
    group: int
    count: int
    total: int
    other: int  # the sum of a second column, such as self time
    least: int
    most: int
    variance: float
    median: float
    p99: float


def summarize(
    chunks: Iterable[Columns], groups: NDArray[np.int64], value: str, other: str
) -> list[Summary]:
    """`groups` gives each label's group. Chunks have `value`, `other`, `device` and `rank`."""
    places: dict[int, Columns] = {}
    for chunk in chunks:
        place = chunk["rank"] << 32 | chunk["device"] + 1
        is_one = place.min() == place.max()
        for each in place[:1].tolist() if is_one else np.unique(place).tolist():
            rows = slice(None) if is_one else place == each
            buckets = _buckets(groups[chunk["label"][rows]], chunk[value][rows], chunk[other][rows])
            if (known := places.get(each)) is not None:
                buckets = _merged(
                    {name: np.concatenate([known[name], buckets[name]]) for name in known}
                )
            places[each] = buckets
    return [each for place in sorted(places) for each in _summaries(place, places[place])]


def _buckets(group: NDArray[Any], values: NDArray[Any], other: NDArray[Any]) -> Columns:
    bucket = values.astype(np.float32).view(np.int32) >> _BUCKET_SHIFT
    # Squares are taken from the bucket's floor, so that the variance loses nothing to rounding.
    squares = np.square(values - _floor(bucket))
    ones = np.ones(len(values), np.int64)
    key = group << _BUCKET_BITS | bucket
    return _merged(
        {"key": key, "count": ones, "total": values, "other": other, "squares": squares}
        | {"least": values, "most": values}
    )


def _floor(bucket: NDArray[Any]) -> NDArray[np.float64]:
    return (bucket.astype(np.int32) << _BUCKET_SHIFT).view(np.float32).astype(np.float64)


def _merged(rows: Columns) -> Columns:
    order = np.argsort(rows["key"])
    key = rows["key"][order]
    starts = _run_starts(key)
    return {"key": key[starts]} | {
        name: merge.reduceat(rows[name][order], starts) for name, merge in _MERGES.items()
    }


def _run_starts(values: NDArray[Any]) -> NDArray[np.int64]:
    return np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1]]))


def _summaries(place: int, buckets: Columns) -> Iterator[Summary]:
    group = buckets["key"] >> _BUCKET_BITS
    starts = _run_starts(group)
    sums = {name: merge.reduceat(buckets[name], starts) for name, merge in _MERGES.items()}
    count, mean = buckets["count"], buckets["total"] / buckets["count"]
    floor = _floor(buckets["key"] & (1 << _BUCKET_BITS) - 1)
    group_mean = np.repeat(sums["total"] / sums["count"], np.diff([*starts, len(group)]))
    spread = buckets["squares"] - count * (mean - floor) ** 2 + count * (mean - group_mean) ** 2
    del sums["squares"]
    before = np.cumsum(count) - count

    def value_at(position: NDArray[Any]) -> NDArray[np.float64]:
        row = np.searchsorted(before, position, side="right") - 1
        along = (position - before[row]) / np.maximum(count[row] - 1, 1)
        least, most = buckets["least"][row], buckets["most"][row]
        return np.asarray(least + along * (most - least))

    def quantile(share: float) -> NDArray[np.float64]:
        position = share * (sums["count"] - 1)
        low, high = (value_at(before[starts] + f(position)) for f in (np.floor, np.ceil))
        return np.asarray(low + (position % 1) * (high - low))

    fields = sums | {
        "group": group[starts],
        "variance": np.maximum(np.add.reduceat(spread, starts), 0) / sums["count"],
        "median": quantile(0.5),
        "p99": quantile(0.99),
    }
    rank, device = place >> 32, (place & 0xFFFFFFFF) - 1
    for values in zip(*(column.tolist() for column in fields.values()), strict=True):
        yield Summary(rank=rank, device=device, **dict(zip(fields, values, strict=True)))


def shares(summaries: list[Summary]) -> Iterator[tuple[Summary, float]]:
    """Each summary with its percentage of its device's time, the largest first for each device."""
    for _, together in itertools.groupby(summaries, lambda each: (each.rank, each.device)):
        ordered = sorted(together, key=lambda each: -each.total)
        whole = sum(each.total for each in ordered)
        for each in ordered:
            yield each, round(100 * each.total / whole, 3) if whole else 0.0
