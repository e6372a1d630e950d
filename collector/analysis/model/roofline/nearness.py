"""How much of a job's time its operators need at the least, as they are written."""

import attrs
import numpy as np

from collector.analysis.model.model import Model
from collector.analysis.model.roofline.calls import BOUNDS, sampled_calls
from collector.analysis.model.roofline.traffic import ARITHMETIC


@attrs.frozen(kw_only=True)
class Nearness:
    """In percent of the step time. Operators whose bytes are not known need nothing here."""

    hardware: str
    percent: float
    by_bound: dict[str, float]  # they add up to `percent`
    float32_percent: float | None  # of products, on a CPU that multiplies bfloat16 faster


def nearness(model: Model) -> Nearness | None:
    """None if the hardware's peaks or the operators' shapes are not known."""
    calls = next(iter(model.once(sampled_calls)), None)
    if calls is None or calls.limits is None or not calls.bound_ns.any():
        return None
    whole_ns = model.step_ns * calls.steps.size if model.has_steps else calls.sample.time_ns
    parts = 100 * np.bincount(calls.least_ns.argmax(axis=0), calls.bound_ns, len(BOUNDS)) / whole_ns
    parts /= max(parts.sum() / 100, 1)  # kernels on several streams may run at once
    in_float32 = calls.is_in(*ARITHMETIC) & (calls.dtypes == "float32")
    could_gain = not calls.is_on_a_device and "bfloat16" in calls.limits.tflops
    float32_percent = min(100 * float(calls["time_ns"][in_float32].sum()) / whole_ns, 100)
    return Nearness(
        hardware=calls.limits.name,
        percent=round(float(parts.sum()), 3),
        by_bound={
            str(bound): round(each, 3) for bound, each in zip(BOUNDS, parts.tolist(), strict=True)
        },
        float32_percent=round(float32_percent, 3) if could_gain else None,
    )
