"""Finds attention that keeps its whole matrix of scores: written by hand, or torch's math kernel.

It shows as a batched product, a softmax over its result, and a second product with that.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from collector.analysis.findings.causes.flaw import (
    CHANGES_NUMBERS,
    Flaw,
    changed,
    findings_of,
    hottest,
    slowest,
)
from collector.analysis.findings.finding import ATTENTION
from collector.analysis.findings.registry import Results, rule
from collector.analysis.model.hardware.inputs import Inputs
from collector.analysis.model.hardware.peaks import TF32
from collector.analysis.model.model import Model
from collector.analysis.model.roofline.calls import Calls
from collector.analysis.model.roofline.traffic import ARITHMETIC, HALF, Family, Tensor, Traffic
from collector.analysis.model.span_sample import nearest_above
from collector.intervals import Mask
from collector.text.units import size

MATH = "aten::_scaled_dot_product_attention_math"
_NO_KNOWN_REASON = (
    "Its shapes allow a fused kernel. So a backend is turned off, its mask needs a gradient, or "
    "the last dimension of an input is not contiguous."
)
_DROPOUT = ("native_dropout", "bernoulli")
_TRIANGLES = ("triu", "tril")
_MASKING = ("masked_fill", "where", "add", *_TRIANGLES)
_DEVICE_BLOCK = 128  # keys that a fused kernel skips at a time, under a causal mask
_RECOMPUTED = 1.25  # a fused backward pass works the scores out again
# Fused kernels reach these shares of a device's peak. Without tensor cores the peak is nearer.
_OF_PEAK, _OF_FLOAT32_PEAK = (0.12, 0.45), (0.3, 0.7)
# On a CPU they reach these shares of the rate of the job's own products, and skip so many keys
# at a time.
_OF_OWN_RATE, _OF_OWN_16_BIT_RATE, _HOST_BLOCK = (0.95, 1.3), (0.17, 0.45), 512


class Unfused(NamedTuple):
    """All calls of such attention, forward and backward."""

    rows: Mask
    softmaxes: Mask


@rule
def unfused_attention(model: Model) -> Results:
    return findings_of(model, _flaws)


def unfused(calls: Calls, among: Mask | bool = True) -> Unfused:
    """Of the softmaxes `among` the calls."""
    rows, softmaxes = np.zeros((2, len(calls)), bool)
    products = np.flatnonzero(calls.is_in(*ARITHMETIC))
    for at in np.flatnonzero(calls.is_named("_softmax") & among).tolist():
        after = int(np.searchsorted(products, at))
        if 0 < after < len(products):
            first, last = products[after - 1 : after + 1].tolist()
            if _is_attention(*map(calls.at, (first, at, last))):
                rows[first : last + 1] = softmaxes[at] = True
    if not softmaxes.any():
        return Unfused(rows, softmaxes)
    scores = {_key(calls.at(at).largest) for at in np.flatnonzero(softmaxes).tolist()}
    has_scores = calls.each(lambda each: any(_key(n) in scores for n in each.tensors))
    # A backward node has its forward line, and other nodes' tensors may be as large by chance.
    rows |= calls.is_backward & has_scores & _may_share_a_line(calls, rows)
    # `matmul` copies its factors first, and the math kernel scales them.
    rows |= np.isin(calls["outer"], calls["outer"][rows]) & ~calls.is_in(*ARITHMETIC)
    return Unfused(rows, softmaxes)


def _key(tensor: Tensor) -> tuple[int, ...]:
    return tensor.elements, *sorted(tensor.shape[-2:])


def _is_attention(first: Traffic, softmax: Traffic, last: Traffic) -> bool:
    if not (first.output and softmax.inputs and first.family == last.family == Family.PRODUCT):
        return False
    scores = _key(softmax.largest)
    is_batched = len(first.output.shape) == 3
    is_over_keys = softmax.values[1:2] in (
        (),
        ("",),
        ("-1",),
        (str(len(softmax.largest.shape) - 1),),
    )
    return (
        is_batched
        and is_over_keys
        and _key(first.output) == scores
        and scores in map(_key, last.inputs)
    )


def _may_share_a_line(calls: Calls, rows: Mask) -> Mask:
    site = calls.steps.loop.locations.catalog.site
    lines = {site(each).stack.line for each in np.unique(calls["site"][rows]).tolist()}
    sites = np.unique(calls["site"]).tolist()
    fitting = [n for n in sites if not site(n).is_backward or site(n).stack.line in lines]
    return np.isin(calls["site"], fitting)


def _flaws(calls: Calls) -> Iterator[Flaw]:
    is_math = calls.is_under(calls.sample.labels.is_in("name", MATH))
    for among, words in ((~is_math, _by_hand), (is_math, _fallen_back)):
        attention = unfused(calls, among)
        if attention.rows.any() and _can_be_fused(calls, attention):
            times_ns = _fused_ns(calls, attention)
            cause, what, advice, reason = words(calls, attention)
            if reason == _NO_KNOWN_REASON:  # so nothing is sure to come of it
                times_ns = float(calls["time_ns"][attention.rows].sum()), times_ns[1]
            scores = calls.at(slowest(calls, attention.softmaxes)).largest
            kept = f"Its scores are {scores.shape} {scores.dtype}, {size(scores.bytes)} a call."
            yield Flaw(
                kind=ATTENTION,
                cause=cause,
                what=what,
                rows=attention.rows,
                changes=changed(calls, attention.rows, *times_ns, host=(0.5, 0.2)),
                advice=advice,
                location=hottest(calls, attention.softmaxes),
                evidence=(kept, reason),
                is_a_default=words is _fallen_back and _has_dropout(calls, attention),
            )


def _can_be_fused(calls: Calls, attention: Unfused) -> bool:
    """A CPU has no fused backward pass for capped scores, or for a bias that is learned."""
    backward = attention.rows & calls.is_backward
    is_special = calls.is_named("tanh_backward", "sum")  # the second gives such a bias its gradient
    return calls.is_on_a_device or not (backward & is_special).any()


def _fused_ns(calls: Calls, attention: Unfused) -> tuple[float, float]:
    """At the most and at the least. A causal mask spares some work, and any mask may be one."""
    products, forward = attention.rows & calls.is_in(Family.PRODUCT), ~calls.is_backward
    again = np.where(forward, 1, _RECOMPUTED) * products
    keys = calls.at(slowest(calls, attention.softmaxes)).largest.shape[-1]
    block = _DEVICE_BLOCK if calls.is_on_a_device else _HOST_BLOCK
    if_causal = min((1 + block / max(keys, 1)) / 2, 1)
    most, least = (
        if_causal if (attention.rows & forward & calls.is_named(*names)).any() else 1
        for names in (_TRIANGLES, _MASKING)
    )
    most = most if calls.is_on_a_device else 1  # a CPU's blocks are too large to be sure of any
    dtype = calls.dtypes[slowest(calls, products)]
    if calls.is_on_a_device and calls.limits:
        dtype = "float32" if dtype == TF32 else dtype
        tflops = calls.limits.tflops_for(dtype)
        low, high = _OF_FLOAT32_PEAK if dtype in ("float32", "float64") else _OF_PEAK
    else:
        # Its own products are slowed by the scores that they write and read.
        alike = calls.is_in(Family.PRODUCT) & (calls.dtypes == dtype)
        tflops = max(calls.usual_tflops(n) for n in (alike, alike & ~products) if n.any())
        low, high = _OF_OWN_16_BIT_RATE if dtype in HALF else _OF_OWN_RATE
    at_that_rate_ns = float((again * calls.flops).sum()) / max(tflops, 1e-9) / 1000
    return most * at_that_rate_ns / low, least * at_that_rate_ns / high


def _has_dropout(calls: Calls, attention: Unfused) -> bool:
    return bool((attention.rows & calls.is_named(*_DROPOUT)).any())


def _by_hand(calls: Calls, attention: Unfused) -> tuple[str, str, str, str]:
    advice = (
        "Call F.scaled_dot_product_attention(q, k, v, scale=...), with your own factor, or 1 for "
        "none, and with is_causal=True or attn_mask for a mask."
    )
    reason, at = "", slowest(calls, attention.softmaxes)
    line = calls.location(at).line
    if calls.has_a_module(lambda each: each.type == "MultiheadAttention")[at]:
        advice = "Call the MultiheadAttention with need_weights=False."
    elif line and re.search(r"(^|/)transformers/", line.file):
        advice = 'Load the model with attn_implementation="sdpa".'
    elif len(calls.at(at).largest.shape) < 4:
        advice += " Give each a dimension of heads first, as q[:, None] does, or it is not fused."
    if (attention.rows & calls.is_named("tanh")).any():
        advice = "Use torch.nn.attention.flex_attention under torch.compile, with a score_mod."
        reason = "It caps its scores with tanh, which scaled_dot_product_attention cannot."
    elif not calls.is_on_a_device and _has_dropout(calls, attention):
        advice += f" Leave its dropout out, as a CPU's fused kernel has none. {CHANGES_NUMBERS}"
    return "by hand", "Attention is written by hand", advice, reason


def _fallen_back(calls: Calls, attention: Unfused) -> tuple[str, str, str, str]:
    reason, advice = _reason(calls, attention)
    return "math kernel", "Attention has fallen back to the math kernel", advice, reason


def _reason(calls: Calls, attention: Unfused) -> tuple[str, str]:
    """Why no fused kernel has taken it, as far as shapes and dtypes tell, and what to do."""
    spans, labels = calls.sample.spans, calls.sample.labels
    around = nearest_above(spans["up"], labels.is_in("name", MATH)[spans["label"]])
    label = int(spans["label"][around[calls["row"][slowest(calls, attention.softmaxes)]]])
    shapes, dtypes = (labels[each][label].as_py() or "" for each in ("shapes", "dtypes"))
    inputs = Inputs.parse(shapes, dtypes, "")
    query, key, value = (inputs.shapes + [[]] * 3)[:3]
    if query and not len(query) == len(key) == len(value) == 4:
        advice = "Give q, k and v the shape [batch, heads, tokens, width], as with unsqueeze(1)."
        return f"Fused kernels take 4 dimensions, and the query is {query}.", advice
    if not calls.is_on_a_device and _has_dropout(calls, attention):
        advice = f"Set the attention's dropout to 0. {CHANGES_NUMBERS}"
        return "A CPU's fused kernel has no dropout.", advice
    if calls.is_on_a_device and inputs.dtypes[:1] == ["double"]:
        return "No fused kernel takes float64.", f"Use bfloat16 or float32. {CHANGES_NUMBERS}"
    if query and not calls.is_on_a_device and query[-1] != value[-1]:
        reason = f"The keys are {key[-1]} wide and the values {value[-1]}, on a CPU."
        return reason, "Pad the narrower ones with zeros, pass `scale`, and cut the result."
    if query and calls.is_on_a_device and query[-1] % 8:
        reason = f"Its heads are {query[-1]} wide, which is no multiple of 8."
        return reason, "Pad q, k and v with zeros, pass `scale`, and cut the result."
    if query and query[0] != key[0]:
        return "The keys are broadcast over the batch.", "Expand k and v to the query's batch."
    if query and calls.is_on_a_device and query[1] != key[1]:
        reason = "It has fewer key heads than query heads, which not every fused kernel takes."
        return reason, "Drop the mask for is_causal=True, or repeat_interleave k and v."
    return _NO_KNOWN_REASON, (
        "Take out any sdpa_kernel(SDPBackend.MATH), detach a mask that is not learned, and make "
        "the last dimension of q, k and v contiguous."
    )
