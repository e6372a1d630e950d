"""Finds arithmetic in a dtype that this hardware is slow at."""

from collections.abc import Iterator

import numpy as np

from collector.analysis.findings.cause import placed
from collector.analysis.findings.causes.flaw import (
    CHANGES_NUMBERS,
    Flaw,
    changed,
    findings_of,
    flop_rate_of,
    hottest,
    slowest,
)
from collector.analysis.findings.finding import PRECISION
from collector.analysis.findings.registry import Results, rule
from collector.analysis.model.hardware.peaks import TF32, Limits
from collector.analysis.model.model import Model
from collector.analysis.model.roofline.calls import BOUNDS, Bound, Calls, sampled_calls
from collector.analysis.model.roofline.traffic import ARITHMETIC, HALF, Family
from collector.text.units import flop_rate

_LESS_NEAR_THE_PEAK = 2  # a quicker dtype may come only half as near its own peak
_OF_FLOAT64 = (0.53, 0.42)  # what is left in float32: half of the bytes, and cheaper functions
_OF_FLOAT32_PEAK = (0.3, 0.8)  # that products reach


@rule
def slow_dtypes(model: Model) -> Results:
    yield from findings_of(model, _flaws)
    if any(each.limits is None and each.is_on_a_device for each in model.once(sampled_calls)):
        yield "Precision, alignment and slow kernels: the device's peaks are not known."


def _flaws(calls: Calls) -> Iterator[Flaw]:
    yield from _float64(calls)
    if calls.limits:
        yield from _lacking(calls, calls.limits)
    if calls.limits and calls.is_on_a_device:
        yield from _float32(calls, calls.limits)


def _at_a_higher_peak(calls: Calls, ratio: float) -> tuple[np.ndarray, np.ndarray]:
    """Memory and launches bound a product as before."""
    floor_ns = np.delete(calls.least_ns, BOUNDS.index(Bound.COMPUTE), axis=0).max(axis=0)
    least_ns = np.maximum(calls["time_ns"] / ratio, floor_ns)
    return _LESS_NEAR_THE_PEAK * least_ns, least_ns


def _float32(calls: Calls, limits: Limits) -> Iterator[Flaw]:
    """cuDNN uses TF32 by default. If any convolution does, it has found no gain for the others."""
    is_convolution = calls.is_in(Family.CONVOLUTION)
    has_tf32 = (calls.dtypes[is_convolution] == TF32).any()
    rows = calls.is_in(Family.PRODUCT) | (is_convolution & ~has_tf32)
    rows &= (calls.dtypes == "float32") & (calls.flops > 0)
    if not rows.any():
        return
    quicker = TF32 if TF32 in limits.tflops else "float16"
    advice = 'Call torch.set_float32_matmul_precision("high") at the start. Running the forward '
    advice += 'pass under torch.autocast("cuda", torch.bfloat16) saves more.'
    if calls.share_of(rows & is_convolution) > calls.share_of(rows) / 2:
        advice = 'Run the forward pass under torch.autocast("cuda", torch.bfloat16), or allow TF32 '
        advice += "with torch.backends.cudnn.allow_tf32 = True."
    if quicker != TF32:
        advice = 'Run the forward pass under torch.autocast("cuda"), with a torch.amp.GradScaler.'
    peak, higher = limits.tflops["float32"], limits.tflops[quicker]
    yield Flaw(
        kind=PRECISION,
        cause="float32",
        what="Products run in float32, without tensor cores",
        rows=rows,
        changes=changed(calls, rows, *_at_a_higher_peak(calls, higher / peak)),
        advice=f"{advice} {CHANGES_NUMBERS}",
        location=hottest(calls, rows),
        evidence=(
            f"They reach {flop_rate_of(calls, rows)}. "
            f"The peak is {flop_rate(peak)} in float32, and "
            f"{flop_rate(higher)} in {'TF32' if quicker == TF32 else quicker}.",
        ),
    )


def _float64(calls: Calls) -> Iterator[Flaw]:
    rows = (calls.dtypes == "float64") & ~calls.crosses_the_bus
    if not rows.any():
        return
    most_ns, least_ns = (each * calls["time_ns"] for each in _OF_FLOAT64)
    if (limits := calls.limits) and calls.is_on_a_device:  # some have hardly any, and some plenty
        ratio = limits.tflops["float32"] / limits.tflops_for("float64")
        is_product = calls.is_in(*ARITHMETIC)
        higher = _at_a_higher_peak(calls, ratio)
        most_ns, least_ns = (
            np.where(is_product, *n) for n in zip(higher, (most_ns, least_ns), strict=True)
        )
    first = int(np.argmax(rows & (~calls.is_backward | calls.is_backward[rows].all())))
    begins = f"The first such call is {calls.at(first).name} on {calls.at(first).largest.shape}"
    yield Flaw(
        kind=PRECISION,
        cause="float64",
        what="Operators run in float64",
        rows=rows,
        changes=changed(calls, rows, most_ns, least_ns),
        advice="Unless the job needs it, convert where it comes in, with .float(): arrays from "
        f"numpy are float64, and what they touch becomes so. {CHANGES_NUMBERS}",
        location=hottest(calls, rows),
        evidence=(placed(begins, calls.location(first)),),
    )


def _lacking(calls: Calls, limits: Limits) -> Iterator[Flaw]:
    for dtype in (each for each in HALF if each not in limits.tflops):
        rows = calls.is_in(*ARITHMETIC) & (calls.dtypes == dtype) & (calls.flops > 0)
        if not rows.any():
            continue
        instead = next((each for each in HALF if each in limits.tflops), None)
        instead = instead if instead and calls.is_on_a_device else "float32"
        peak = limits.tflops[instead]
        at_peak_ns = calls.flops / peak / 1000
        yield Flaw(
            kind=PRECISION,
            cause=f"no {dtype}",
            what=f"Products run in {dtype}, for which the {limits.name} has no arithmetic",
            rows=rows,
            changes=changed(calls, rows, *(at_peak_ns / each for each in _OF_FLOAT32_PEAK)),
            advice=f"Use {instead}: model.to(torch.{instead}), and the same for its inputs and any "
            f"autocast. {CHANGES_NUMBERS}",
            location=hottest(calls, rows),
            evidence=(
                f"They reach {flop_rate_of(calls, rows)}, "
                f"and its peak in {instead} is {flop_rate(peak)}. "
                f"The slowest is {calls.at(slowest(calls, rows)).name}.",
            ),
        )
