"""Buckets of durations, 64 to the octave. Stored runs have these numbers, so they are fixed."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_SHIFT = 17  # of a float32's 23 fraction bits, 6 remain
BUCKET_BITS = 31 - _SHIFT


def bucket_of(values: NDArray[Any]) -> NDArray[np.int32]:
    return np.asarray(values.astype(np.float32).view(np.int32) >> _SHIFT)


def floor_of(bucket: NDArray[Any]) -> NDArray[np.float64]:
    return (bucket.astype(np.int32) << _SHIFT).view(np.float32).astype(np.float64)


def squares(values: NDArray[Any], bucket: NDArray[Any]) -> NDArray[np.float64]:
    """Taken from the bucket's floor, so that the variance loses nothing to rounding."""
    return np.asarray(np.square(values - floor_of(bucket)))
