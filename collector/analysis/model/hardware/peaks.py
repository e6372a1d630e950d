"""What a device or a CPU can do at most: FLOP/s for each dtype, and memory bandwidth."""

import json
import re
from typing import NamedTuple

import numpy as np

from collector.analysis.model.processes import uses_a_device
from collector.analysis.reading.dataset import Dataset
from collector.analysis.reading.settings import settings
from collector.vocabulary.names import CPU_SPEEDS, DEVICE_NAME

TF32 = "tf32"  # float32, as tensor cores multiply it
_DTYPES = ("float16", "bfloat16", TF32, "float32", "float64", "float8", "int8")
# As their makers state them, without sparsity: GB/s, and then the TFLOP/s of matrix products in
# each of `_DTYPES`. 0 stands for one that it lacks. By the name that the driver gives, and the
# first that matches. A slice of a device matches none.
_DEVICES = {
    r"V100-SXM": (900, 125, 0, 0, 15.7, 7.8, 0, 0),
    r"V100-PCIE": (900, 112, 0, 0, 14, 7, 0, 0),
    r"\bT4\b": (320, 65, 0, 0, 8.1, 0.25, 0, 130),
    r"\bA[18]00\b.*SXM.*80GB": (2039, 312, 312, 156, 19.5, 19.5, 0, 624),
    r"\bA[18]00\b.*80GB": (1935, 312, 312, 156, 19.5, 19.5, 0, 624),
    r"\bA[18]00\b": (1555, 312, 312, 156, 19.5, 19.5, 0, 624),
    r"\bL4\b": (300, 121, 121, 60, 30.3, 0.47, 242, 242),
    r"\bL40S\b": (864, 362, 362, 183, 91.6, 1.4, 733, 733),
    r"\bH[18]00 PCIe": (2000, 756, 756, 378, 51, 51, 1513, 1513),
    r"\bH100 NVL": (3900, 835, 835, 417, 60, 60, 1670, 1670),
    r"\bH200 NVL": (4800, 835, 835, 417, 60, 60, 1670, 1670),
    r"\bH100\b": (3350, 989, 989, 494, 67, 67, 1979, 1979),
    r"\bH800\b": (3350, 989, 989, 494, 67, 1, 1979, 1979),
    r"\bH200\b": (4800, 989, 989, 494, 67, 67, 1979, 1979),
    r"\bB200\b": (8000, 2250, 2250, 1100, 75, 37, 4500, 4500),
    r"\bMI300X\b": (5300, 1307, 1307, 653, 163, 163, 2615, 2615),
    r"\bMI325X\b": (6000, 1307, 1307, 653, 163, 163, 2615, 2615),
}


class Peak(NamedTuple):
    """What MFU is held against. `tflops` is None if that is not known."""

    device: str | None
    tflops: float | None
    is_given: bool

    def percent(self, tflops: float | None) -> float | None:
        return round(100 * tflops / self.tflops, 3) if tflops and self.tflops else None


class Limits(NamedTuple):
    """Of one device, or of the cores that a process's threads can use."""

    name: str
    tflops: dict[str, float]  # for the dtypes that it has arithmetic for
    gbps: dict[int, float]  # by the size of the working set in bytes, as caches hold small ones

    def tflops_for(self, dtype: str) -> float:
        """A dtype that it lacks is worked out in float32."""
        return self.tflops.get(dtype) or self.tflops["float32"]

    def gbps_for(self, size: float) -> float:
        sizes, rates = zip(*sorted(self.gbps.items()), strict=True)
        return float(np.interp(np.log(max(size, 1)), np.log(sizes), rates))


def peak_of(dataset: Dataset) -> Peak:
    """A job whose operators ran on the host is not held against the device beside it."""
    name = dataset.once(settings).get(DEVICE_NAME) if uses_a_device(dataset) else None
    if dataset.peak_tflops is not None:
        return Peak(name, dataset.peak_tflops, True)
    known = _of_device(name)
    return Peak(name, known.tflops["float16"] if known else None, False)


def limits_of(dataset: Dataset) -> Limits | None:
    """Of what ran the operators. None if that is not known. Ask through `dataset.once`."""
    told = dataset.once(settings)
    if uses_a_device(dataset):
        return _of_device(told.get(DEVICE_NAME))
    facts = dataset.table("facts").to_pylist()
    try:
        speeds = json.loads(next(each["value"] for each in facts if each["name"] == CPU_SPEEDS))
        cores = min(int(told["threads"]), int(told["cores"]))
        limits = Limits(
            str(speeds["processor"]),
            {dtype: cores * float(each) for dtype, each in speeds["tflops"].items()},
            {int(size): cores * float(each) for size, each in speeds["gbps"].items()},
        )
        is_sound = min(limits.tflops["float32"], *limits.tflops.values(), *limits.gbps.values()) > 0
        return limits if is_sound and min(limits.gbps) > 0 else None
    except (StopIteration, ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return None


def _of_device(name: str | None) -> Limits | None:
    for pattern, (gbps, *tflops) in _DEVICES.items():
        if name and "MIG" not in name and re.search(pattern, name):
            has = {dtype: each for dtype, each in zip(_DTYPES, tflops, strict=True) if each}
            return Limits(name, has, {1: gbps})
    return None
