"""Microseconds written as text, to exact nanoseconds."""

import decimal
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

NO_TIME = np.iinfo(np.int64).min
_LIMIT_NS = 2**62  # so that a start plus a duration still fits


def from_json(values: Sequence[Any]) -> NDArray[np.int64]:
    """From raw JSON numbers or strings. What is not a time gives NO_TIME."""
    joined = b"\0".join(values).translate(None, b'" ').decode().replace("\\t", "")
    return from_text(pc.split_pattern(pa.array([joined]), "\0").flatten()[: len(values)])


def from_text(texts: pa.Array) -> NDArray[np.int64]:
    if pc.all(pc.ascii_is_decimal(texts)).as_py() and pc.max(pc.binary_length(texts)).as_py() <= 16:
        whole = pc.cast(texts, pa.int64()).to_numpy()
        return np.where(whole < _LIMIT_NS // 1000, whole * 1000, NO_TIME)
    try:
        if len(texts) and pc.max(pc.binary_length(texts)).as_py() > 24:
            raise pa.ArrowInvalid
        if pc.any(pc.match_substring(texts, "e", ignore_case=True)).as_py():
            raise pa.ArrowInvalid  # Arrow's unchecked cast would wrap a large exponent around
        fine = pc.cast(texts, pa.decimal128(38, 6), safe=False)
        rounded = pc.cast(pc.round(fine, 3), pa.decimal128(38, 3))
    except pa.ArrowInvalid:
        return np.array([parse(text) for text in texts.to_pylist()], np.int64)
    words = np.frombuffer(rounded.buffers()[1], np.int64, 2 * len(texts))
    low, high = words[::2], words[1::2]
    return np.where((high == low >> 63) & (low > -_LIMIT_NS) & (low < _LIMIT_NS), low, NO_TIME)


def parse(text: str) -> int:
    try:
        value = decimal.Decimal(text).scaleb(3)
        return round(value) if abs(value) < _LIMIT_NS else int(NO_TIME)
    except (ArithmeticError, ValueError):
        return int(NO_TIME)
