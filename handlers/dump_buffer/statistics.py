"""A tensor's statistics and checksum, from its bytes in pieces of any size."""

import contextlib
import functools
import importlib
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

compiled: ModuleType | None = None
with contextlib.suppress(ImportError):
    compiled = importlib.import_module("._moments", __package__)

_BLOCK = 262_144  # values: several passes over a block stay in the cache

_STORED_AS = {
    "bfloat16": "uint16",
    "float8_e4m3fn": "uint8",
    "float8_e5m2": "uint8",
    "complex64": "float32",
    "complex128": "float64",
}


def _e4m3_values() -> NDArray[np.float32]:
    bits = np.arange(256, dtype=np.uint16)
    # Its exponent and fraction, put in a float16's places, read 2 ** 8 too small.
    values = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).view(np.float16).astype(np.float32) * 256
    values[bits & 0x7F == 0x7F] = np.nan
    return values


# Not ml_dtypes: its import holds the GIL for over a second, which would stall every client.
_WIDENERS: dict[str, Callable[[NDArray[Any]], NDArray[Any]]] = {
    "bfloat16": lambda bits: np.left_shift(bits, 16, dtype=np.uint32).view(np.float32),
    "float8_e5m2": lambda bits: (bits.astype(np.uint16) << 8).view(np.float16).astype(np.float32),
    "float8_e4m3fn": _e4m3_values().take,
}


def _moments(block: NDArray[Any]) -> tuple[float, float, float, float] | None:
    """The least value, the greatest, the mean and the norm. None unless all values are finite."""
    if compiled is not None and block.dtype == np.float32:
        low, high, total, squares = compiled.moments(block)
        mean = total / len(block)
        return (low, high, mean, math.sqrt(squares)) if math.isfinite(squares) else None
    low, high = float(np.minimum.reduce(block)), float(np.maximum.reduce(block))
    if not (math.isfinite(low) and math.isfinite(high)):
        return None
    scale = max(-low, high)
    if scale and not 1e-15 < scale < 1e15:  # the squares would leave float32's range
        block = block.astype(np.float64) / scale
    else:
        scale = 1.0
    # Short rows keep float32 sums accurate, and BLAS on one thread.
    rows = block.reshape(-1, 1024) if len(block) % 1024 == 0 else block.astype(np.float64)[None]
    squares = np.add.reduce(rows[:, None, :] @ rows[:, :, None], None, np.float64)
    total = np.add.reduce(np.einsum("ij->i", rows), None, np.float64)
    return low, high, scale * (float(total) / len(block)), scale * math.sqrt(squares)


class Statistics:
    """The running statistics and checksum of one tensor.

    Min, max, mean and norm are over the finite values; for complex ones, over both parts.
    """

    def __init__(self, dtype: str) -> None:
        self._dtype = np.dtype(_STORED_AS.get(dtype, dtype))
        is_narrow = self._dtype.kind not in "iu" and self._dtype.itemsize <= 4
        working = np.float32 if is_narrow else np.float64
        self._widen = _WIDENERS.get(dtype) or functools.partial(np.asarray, dtype=working)
        self._checksum = xxhash.xxh3_64()
        self._rest = b""
        self._count = self._nans = self._infs = 0
        self._min, self._max, self._mean, self._norm = math.inf, -math.inf, 0.0, 0.0

    def update(self, data: memoryview) -> None:
        size = self._dtype.itemsize
        with np.errstate(all="ignore"):
            for at in range(0, len(data), _BLOCK * size):
                block = data[at : at + _BLOCK * size]
                self._checksum.update(block)
                if self._rest:
                    block = memoryview(self._rest + block)
                whole = len(block) - len(block) % size
                self._rest = bytes(block[whole:])
                if whole:
                    self._add(self._widen(np.frombuffer(block[:whole], self._dtype)))

    def _add(self, block: NDArray[Any]) -> None:
        moments = _moments(block)
        if moments is None:
            finite = block[np.isfinite(block)]
            nans = int(np.count_nonzero(np.isnan(block)))
            self._nans += nans
            self._infs += len(block) - len(finite) - nans
            if len(finite):
                self._add(finite)
            return
        low, high, mean, norm = moments
        self._count += len(block)
        self._min, self._max = min(self._min, low), max(self._max, high)
        share = len(block) / self._count  # a sum may overflow where a mean does not
        self._mean = self._mean * (1 - share) + mean * share
        self._norm = math.hypot(self._norm, norm)

    def result(self) -> dict[str, Any]:
        finite = self._count > 0
        return {
            "min": self._min if finite else None,
            "max": self._max if finite else None,
            "mean": self._mean if finite else None,
            "norm": self._norm if finite else None,
            "nan_count": self._nans,
            "inf_count": self._infs,
            "checksum": self._checksum.hexdigest(),
        }
