"""What is left of old data: histograms of spans, a thinned memory curve, and the small tables."""

from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from collector.store.arrow_schemas import SCHEMAS, conform
from collector.store.flight_recorder import histogram

MEMORY_POINTS = 1000  # of each series

_NAMING = ["name", "kind", "op_type", "engine", "level"]  # all that any statistic groups by
_KEYS = ["rank", "device", "label", "measure", "bucket"]
_MERGES = dict.fromkeys(["count", "total_ns", "self_ns", "squares"], "sum")
_MERGES |= {"least_ns": "min", "most_ns": "max"}
SPAN_COLUMNS = ("client", "label", "device", "duration_ns", "self_ns", "unfinished")


def newest_clients(clients: pa.Table) -> pa.Table:
    ordered = clients.sort_by([("revision", "descending")])
    return ordered.take(np.unique(ordered["client"].to_numpy(), return_index=True)[1])


def thinned_memory(samples: pa.Table) -> pa.Table:
    """The first sample in each of MEMORY_POINTS equal stretches of time."""
    samples = samples.filter(samples["time_ns"].is_valid())
    extents = samples.group_by("client").aggregate([("time_ns", "min"), ("time_ns", "max")])
    own = extents.take(pc.index_in(samples["client"], extents["client"].combine_chunks()))
    first, last = (own[f"time_ns_{end}"].to_numpy() for end in ("min", "max"))
    stretch = (samples["time_ns"].to_numpy() - first) // ((last - first) // MEMORY_POINTS + 1)
    keys = samples.select(["client", "device", "component"]).append_column("at", pa.array(stretch))
    rows = keys.append_column("row", pa.array(np.arange(len(keys)))).group_by(keys.column_names)
    return samples.take(np.sort(rows.aggregate([("row", "min")])["row_min"].to_numpy()))


def folded_spans(
    before: pa.Table, chunks: Iterable[pa.Table], lasting: Mapping[str, pa.Table]
) -> pa.Table:
    """Labels that differ only in their shapes share histograms, so new shapes add nothing."""
    labels, clients = lasting["labels"], lasting["clients"]
    firsts: dict[tuple[object, ...], int] = {}
    names = zip(*labels.select(_NAMING).to_pydict().values(), strict=True)
    hashes = labels["label"].combine_chunks()
    shared = pa.array(map(firsts.setdefault, names, hashes.to_pylist()), pa.int64())
    pieces, limit = [before], 2 * len(before)
    for spans in chunks:
        spans = spans.filter(pc.invert(spans["unfinished"].fill_null(False)))
        place = {
            "rank": clients["rank"].take(
                pc.index_in(spans["client"], clients["client"].combine_chunks())
            ),
            "device": spans["device"],
            "label": pc.coalesce(shared.take(pc.index_in(spans["label"], hashes)), spans["label"]),
        }
        own = pc.coalesce(spans["self_ns"], spans["duration_ns"])
        for measure, column in (("duration_ns", spans["duration_ns"]), ("self_ns", own)):
            bucket = histogram.bucket_of(values := column.to_numpy())
            rows = place | dict.fromkeys(["total_ns", "least_ns", "most_ns"], column)
            rows |= {"measure": pa.repeat(measure, len(values)), "bucket": bucket.astype(np.int64)}
            rows |= {"count": np.ones(len(values), np.int64), "self_ns": own}
            pieces.append(_merged(pa.table(rows | {"squares": histogram.squares(values, bucket)})))
        if sum(map(len, pieces)) > limit:
            pieces = [_merged(pa.concat_tables(pieces))]
            limit = 2 * len(pieces[0])
    return _merged(pa.concat_tables(pieces))


def _merged(rows: pa.Table) -> pa.Table:
    sums = rows.group_by(_KEYS, use_threads=False).aggregate(list(_MERGES.items()))
    names = {f"{name}_{how}": name for name, how in _MERGES.items()}
    return conform(sums.rename_columns(names), SCHEMAS["folded"])
