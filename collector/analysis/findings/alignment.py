"""Finds products whose rows do not start at multiples of 16 bytes, as tensor cores need them to.

The sizes that matter are a factor's last in the forward pass: features, a vocabulary, or the
number of keys. How many rows a batch has does not matter.
"""

import collections
from collections.abc import Iterator

import numpy as np

from collector.analysis.findings.attention import unfused
from collector.analysis.findings.causes.flaw import (
    Flaw,
    changed,
    findings_of,
    flop_rate_of,
    hottest,
    slowest,
)
from collector.analysis.findings.finding import ALIGNMENT
from collector.analysis.findings.registry import Results, rule
from collector.analysis.findings.thresholds import AlignmentLimits as Limit
from collector.analysis.model.hardware.peaks import TF32
from collector.analysis.model.model import Model
from collector.analysis.model.roofline.calls import Calls
from collector.analysis.model.roofline.traffic import Family
from collector.intervals import Mask

_MULTIPLES = {"float16": 8, "bfloat16": 8, TF32: 4, "float8": 16, "int8": 16}
_BEST_MULTIPLE = 64
_OF_BOUND = (0.45, 0.8)  # that aligned products reach
_LEFT_ON_A_CPU = 0.75  # at the least
_OTHERS_LEFT = 0.6  # at the least, of other operators on such rows, once they can load vectors


@rule
def misaligned_products(model: Model) -> Results:
    return findings_of(model, _flaws)


def misaligned(calls: Calls) -> tuple[int, Mask] | None:
    """The size that costs the most, and the products that have it."""
    is_product = calls.is_in(Family.PRODUCT) & np.isin(calls.dtypes, list(_MULTIPLES))
    is_product &= (calls.flops > 0) & (calls.bytes > 0) & ~unfused(calls).rows
    spent_ns: collections.Counter[int] = collections.Counter()
    for at in np.flatnonzero(is_product & ~calls.is_backward).tolist():
        for size in calls.at(at).inputs[1].shape[-2:]:
            if size % _MULTIPLES[calls.dtypes[at]] and size >= Limit.LEAST_SIZE:
                spent_ns[size] += int(calls["time_ns"][at])
    for size, _ in spent_ns.most_common(1):
        return size, is_product & _has(calls, size)
    return None


def _has(calls: Calls, size: int) -> Mask:
    return calls.each(lambda each: any(size in tensor.shape[-2:] for tensor in each.tensors))


def _flaws(calls: Calls) -> Iterator[Flaw]:
    if (odd := misaligned(calls)) is None:
        return
    size, rows = odd
    rate = flop_rate_of(calls, rows)
    if not calls.is_on_a_device:
        if calls.share_of(rows) < Limit.ON_HOST_SHARE:
            return
        changes = changed(calls, rows, calls["time_ns"], _LEFT_ON_A_CPU * calls["time_ns"])
        evidence = "A CPU minds little. On a GPU such a product can take several times as long."
    elif calls.limits:
        others = _has(calls, size) & ~calls.is_in(Family.PRODUCT) & ~calls.is_update
        most_ns, least_ns = (calls.bound_ns / each for each in _OF_BOUND)
        least_ns = np.where(others, _OTHERS_LEFT * calls["time_ns"], least_ns)
        changes = changed(calls, rows, most_ns) + changed(calls, rows | others, least_ns)
        share = calls.bound_ns[rows].sum() / calls["time_ns"][rows].sum()
        evidence = f"They reach {rate}, which is {share:.0%} of their bound."
        if share >= _OF_BOUND[0]:
            return
    else:
        return
    left, right = calls.at(at := slowest(calls, rows)).inputs
    padded = -(-size // _BEST_MULTIPLE) * _BEST_MULTIPLE
    yield Flaw(
        kind=ALIGNMENT,
        cause="odd size",
        what=f"Products with the size {size:,} miss the tensor cores' alignment",
        rows=rows,
        changes=changes,
        advice=f"Pad that size to {padded:,}, a multiple of {_BEST_MULTIPLE}. For a vocabulary in "
        f"transformers: model.resize_token_embeddings(pad_to_multiple_of={_BEST_MULTIPLE}).",
        location=hottest(calls, rows),
        evidence=(f"The slowest is {left.shape} × {right.shape} {calls.dtypes[at]}.", evidence),
        is_worse_on_a_gpu=True,
    )
