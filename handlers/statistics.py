"""A tensor's statistics and checksum, from its bytes in pieces of any size."""

import math
from typing import Any

import ml_dtypes
import numpy as np
import xxhash
from numpy.typing import NDArray

_BLOCK = 65_536  # values: several passes over a block stay in the cache


class Statistics:
    """Min, max, mean and norm are over the finite values; for complex ones, over both parts."""

    def __init__(self, dtype: str) -> None:
        stored = np.dtype(getattr(ml_dtypes, dtype, dtype))
        self._dtype = np.dtype(f"f{stored.itemsize // 2}") if stored.kind == "c" else stored
        narrow = self._dtype.kind not in "iu" and self._dtype.itemsize <= 4
        self._working = np.float32 if narrow else np.float64
        self._checksum = xxhash.xxh3_64()
        self._rest = b""
        self._count = self._nans = self._infs = 0
        self._min, self._max, self._sum, self._norm = math.inf, -math.inf, 0.0, 0.0

    def update(self, data: memoryview) -> None:
        self._checksum.update(data)
        if self._rest:
            data = memoryview(self._rest + data)
        whole = len(data) - len(data) % self._dtype.itemsize
        self._rest = bytes(data[whole:])
        values = np.frombuffer(data[:whole], self._dtype)
        with np.errstate(all="ignore"):
            for at in range(0, len(values), _BLOCK):
                self._add(values[at : at + _BLOCK].astype(self._working, copy=False))

    def _add(self, block: NDArray[Any]) -> None:
        low, high = float(block.min()), float(block.max())
        if not (math.isfinite(low) and math.isfinite(high)):
            finite = block[np.isfinite(block)]
            nans = int(np.count_nonzero(np.isnan(block)))
            self._nans += nans
            self._infs += len(block) - len(finite) - nans
            if len(finite):
                self._add(finite)
            return
        self._count += len(block)
        self._min, self._max = min(self._min, low), max(self._max, high)
        scale = max(-low, high)
        if scale and not 1e-15 < scale < 1e15:  # the squares would leave float32's range
            block = block.astype(np.float64) / scale
        else:
            scale = 1.0
        # Short rows keep float32 sums accurate, and BLAS on one thread.
        rows = block.reshape(-1, 1024) if len(block) % 1024 == 0 else block.astype(np.float64)[None]
        squares = (rows[:, None, :] @ rows[:, :, None]).sum(dtype=np.float64)
        self._sum += scale * float(np.einsum("ij->i", rows).sum(dtype=np.float64))
        self._norm = math.hypot(self._norm, scale * math.sqrt(squares))

    def result(self) -> dict[str, Any]:
        finite = self._count > 0
        return {
            "min": self._min if finite else None,
            "max": self._max if finite else None,
            "mean": self._sum / self._count if finite else None,
            "norm": self._norm if finite else None,
            "nan_count": self._nans,
            "inf_count": self._infs,
            "checksum": self._checksum.hexdigest(),
        }
