"""Finds a call that is far from its bound for no reason that another rule knows."""

from collections.abc import Iterator

import numpy as np

from collector.analysis.findings.alignment import misaligned
from collector.analysis.findings.attention import unfused
from collector.analysis.findings.causes.flaw import Flaw, changed, findings_of, hottest, slowest
from collector.analysis.findings.finding import SLOW_KERNEL
from collector.analysis.findings.fusion import chained
from collector.analysis.findings.layout import reordering
from collector.analysis.findings.registry import Results, rule
from collector.analysis.findings.thresholds import SlowKernelLimits as Limit
from collector.analysis.model.hardware.flops import present_tensors
from collector.analysis.model.model import Model
from collector.analysis.model.roofline.calls import Calls
from collector.analysis.model.roofline.kernels import Kernels
from collector.analysis.model.roofline.traffic import ARITHMETIC, HALF
from collector.analysis.reading.shape_text import readable
from collector.intervals import Mask
from collector.text.printable import shortened

_REACHABLE = 0.5  # of its bound, for a good kernel


@rule
def slow_kernel(model: Model) -> Results:
    if model.uses_a_device or not model.is_loaded:  # else a call may only have waited for a core
        yield from findings_of(model, _flaws)


def _flaws(calls: Calls) -> Iterator[Flaw]:
    if calls.limits is None:
        return
    is_open = (calls.bound_ns > 0) & ~_explained(calls)
    # A CPU's functions and random numbers cost far more than their bytes, so only products count.
    is_open &= calls.is_on_a_device | calls.is_in(*ARITHMETIC)
    time_ns, bound_ns = (
        np.bincount(calls["label"], each * is_open) for each in (calls.usual_ns, calls.bound_ns)
    )
    counts = np.bincount(calls["label"])
    most = Limit.ON_DEVICE_OF_BOUND if calls.is_on_a_device else Limit.ON_HOST_OF_BOUND
    is_slow = (bound_ns < most * time_ns) & (time_ns >= Limit.LEAST_CALL_NS * counts)
    if not is_slow.any():
        return
    label = int(np.argmax(time_ns * is_slow))
    rows = is_open & (calls["label"] == label)
    shapes = readable(present_tensors(calls.sample.labels["shapes"][label].as_py()))
    name = shortened(calls.at(at := slowest(calls, rows)).name, 80)
    yield Flaw(
        kind=SLOW_KERNEL,
        cause="far from its bound",
        what=f"{name} reaches only {100 * bound_ns[label] / time_ns[label]:.2g}% of its bound",
        rows=rows,
        changes=changed(calls, rows, calls["time_ns"], calls.bound_ns / _REACHABLE),
        advice="collector knows no fix for it. Try other sizes, strides or dtypes, torch.compile, "
        "or another operator for the same result.",
        location=hottest(calls, rows),
        evidence=(f"Its inputs are {shapes} {calls.dtypes[at]}.", _kernel(calls, at)),
        is_told_anyway=True,
    )


def _explained(calls: Calls) -> Mask:
    rows = unfused(calls).rows | chained(calls) | reordering(calls) | calls.is_update
    lacking = [each for each in HALF if calls.limits and each not in calls.limits.tflops]
    odd = misaligned(calls)
    return np.asarray(rows | np.isin(calls.dtypes, lacking) | (odd[1] if odd else False))


def _kernel(calls: Calls, at: int) -> str:
    if (kernel := Kernels(calls).longest(np.array([at]))) is None:
        return ""
    grid, block, registers = kernel.config
    parts = [f"a grid of {grid}" * bool(grid), f"blocks of {block} threads" * bool(block)]
    parts.append(f"{registers} registers a thread" * bool(registers))
    config = ", ".join(filter(None, parts))
    return f"Its kernel is {shortened(kernel.name, 120)}." + f" It has {config}." * bool(config)
