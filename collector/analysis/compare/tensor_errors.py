"""How far two dumped tensors are apart, from their data or from their statistics alone."""

import itertools
import math
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

# As a share of the tensor's largest value. Other types must be equal.
TOLERANCES = {
    "float64": 1e-9,
    "complex128": 1e-9,
    "float32": 5e-5,
    "complex64": 5e-5,
    "float16": 5e-3,
    "bfloat16": 3e-2,
    "float8_e4m3fn": 0.15,
    "float8_e5m2": 0.3,
}
MAX_AXES = 6  # of a tensor whose transposes are tried
_BLOCK = 1 << 20
_PROBES = 257  # elements, that rule out most transposes at once

Statistics = dict[str, Any]


@attrs.frozen
class Error:
    """How far two tensors are apart.

    From statistics, `absolute` is only the least that the largest difference can be.
    """

    absolute: float
    largest: float  # of the base's values
    cosine: float | None = None
    is_exact: bool = True

    @property
    def relative(self) -> float:
        return self.absolute / self.largest if self.largest else math.inf if self.absolute else 0.0


def from_statistics(base: Statistics, new: Statistics) -> Error:
    largest = max(abs(base["min"] or 0), abs(base["max"] or 0))
    if all(base[key] == new[key] for key in ("checksum", "dtype", "shape")):
        return Error(0, largest, 1.0)
    count = math.prod(base["shape"])
    if count != math.prod(new["shape"]) or any(
        base[k] != new[k] for k in ("nan_count", "inf_count")
    ):
        return Error(math.inf, largest)
    gaps = [abs((base[key] or 0) - (new[key] or 0)) for key in ("min", "max", "mean", "norm")]
    return Error(max(*gaps[:3], gaps[3] / math.sqrt(count or 1)), largest, is_exact=False)


def from_data(base: NDArray[Any], new: NDArray[Any]) -> Error:
    """For arrays of one size. A NaN or an Inf agrees with the same in the same place."""
    absolute = largest = product = base_square = new_square = 0.0
    wide = np.complex128 if "c" in (base.dtype.kind, new.dtype.kind) else np.float64
    base, new = base.reshape(-1), new.reshape(-1)
    with np.errstate(all="ignore"):
        for at in range(0, len(base), _BLOCK):
            a, b = (each[at : at + _BLOCK].astype(wide) for each in (base, new))
            finite = np.isfinite(a) & np.isfinite(b)
            if not finite.all():
                if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
                    absolute = math.inf
                a, b = a[finite], b[finite]
            absolute = max(absolute, float(np.abs(a - b).max(initial=0)))
            largest = max(largest, float(np.abs(a).max(initial=0)))
            product += float(np.vdot(a, b).real)
            base_square += float(np.vdot(a, a).real)
            new_square += float(np.vdot(b, b).real)
    norms = math.sqrt(base_square) * math.sqrt(new_square)
    return Error(absolute, largest, product / norms if 0 < norms < math.inf else None)


def from_other_layout(base: NDArray[Any], new: NDArray[Any], allowed: float) -> Error | None:
    """The error under a transpose, and a reshape after it, that brings it within `allowed`."""
    places = np.linspace(0, base.size - 1, min(base.size, _PROBES)).astype(np.int64)
    for moved, still in ((base, new), (new, base)):
        squeezed = moved.squeeze()
        orders = itertools.permutations(range(squeezed.ndim)) if squeezed.ndim <= MAX_AXES else ()
        for order in itertools.islice(orders, 1, None):
            turned = squeezed.transpose(order)
            if from_data(turned.flat[places], still.flat[places]).absolute <= allowed:
                error = from_data(turned, new) if moved is base else from_data(base, turned)
                if error.absolute <= allowed:
                    return error
    return None
