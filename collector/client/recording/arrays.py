"""A numpy, torch or JAX array as numpy data, without importing the library that it is from."""

import functools
import sys
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from collector.vocabulary.dtypes import DTYPES

MAX_DENSE_VALUES = 1 << 26  # of a sparse tensor that is written out in full


class Array(NamedTuple):
    """A tensor's values in numpy, and the name of its true dtype."""

    data: NDArray[Any]  # as integers of the same size, where numpy lacks the dtype
    dtype: str


def as_array(value: Any) -> Array | None:
    """None for a tensor that has no data to take. Raises ValueError for what is no array."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return _from_torch(value, torch)
    array = np.asarray(value)
    if _name(array.dtype) in DTYPES:
        return Array(array, _name(array.dtype))
    if "float" in _name(array.dtype):  # a rarer type of ml_dtypes, or a long double
        return Array(array.astype(np.float64), "float64")
    raise ValueError(f"it holds the dtype {array.dtype}; convert that to a numeric one")


def device_of(value: Any) -> int | None:
    index = getattr(getattr(value, "device", None), "index", None)
    return index if isinstance(index, int) else None


@functools.lru_cache(maxsize=64)  # numpy works a name out in Python, each time
def _name(dtype: np.dtype[Any]) -> str:
    return dtype.name


def _from_torch(tensor: Any, torch: Any) -> Array | None:
    if tensor.is_meta or tensor.is_nested:
        return None
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):  # a DTensor: this rank's shard
        tensor = tensor.to_local()
    if tensor.layout != torch.strided:
        if tensor.numel() > MAX_DENSE_VALUES:
            return None
        tensor = tensor.to_dense()
    if torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):
        return None  # a subclass that keeps its data elsewhere
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    tensor = tensor.cpu().resolve_conj().resolve_neg()
    dtype = str(tensor.dtype).removeprefix("torch.")
    if dtype not in DTYPES:
        tensor = tensor.to(torch.complex64 if tensor.is_complex() else torch.float32)
        dtype = str(tensor.dtype).removeprefix("torch.")
    if dtype.startswith(("bfloat", "float8")):
        tensor = tensor.view(torch.int16 if dtype == "bfloat16" else torch.uint8)
    return Array(tensor.numpy(), dtype)
