"""Reads a dump's safetensors file. Its library has no numpy form for bfloat16 or float8."""

import json
import math
import mmap
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from collector.errors import InputError
from collector.vocabulary.dtypes import DTYPES, SAFETENSORS_NAMES

MAX_HEADER_BYTES = 64 << 20
_BY_CODE = {code: name for name, code in SAFETENSORS_NAMES.items()}


def load_dump(path: str | os.PathLike[str]) -> dict[str, NDArray[Any]]:
    """A dump's tensors by name. They are mapped, so only what is used is read.

    Raises InputError for a file that is missing, cut or damaged.
    """
    try:
        with open(path, "rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        start = 8 + int.from_bytes(data[:8], "little")
        if start > min(len(data), MAX_HEADER_BYTES):
            raise ValueError("its header claims more bytes than it has")
        header = json.loads(data[8:start])
        metadata = header.pop("__metadata__", {})
        return {
            name: _array(data, start, entry, metadata.get(f"{name}.dtype"))
            for name, entry in header.items()
        }
    except OSError as error:
        raise InputError(f"cannot read the dump {path}: {error.strerror}.") from None
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        raise InputError(f"the dump {path} is cut or damaged: {error!s:.100}.") from None


def data_bytes(path: os.PathLike[str]) -> int | None:
    """The size of what follows a dump's header. None if the file cannot be read."""
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fstat(file.fileno()).st_size - 8 - int.from_bytes(file.read(8), "little")
    except OSError:
        return None


def load_checked(path: str, checksums: Mapping[str, str]) -> dict[str, NDArray[Any]]:
    tensors = load_dump(path)
    for name, checksum in checksums.items():
        found = tensors.get(name)
        if (
            found is None
            or xxhash.xxh3_64_hexdigest(found.reshape(-1).view(np.uint8).data) != checksum
        ):
            raise InputError(f"the dump {path} is damaged: {name} fails its checksum.")
    return tensors


def _array(
    data: mmap.mmap, start: int, entry: dict[str, Any], real_dtype: str | None
) -> NDArray[Any]:
    name, shape, (first, end) = _BY_CODE[entry["dtype"]], entry["shape"], entry["data_offsets"]
    if not 0 <= first <= end <= len(data) - start:
        raise ValueError("its header claims more bytes than it has")
    if end - first != math.prod(shape) * DTYPES[name]:
        raise ValueError("a tensor's shape does not fit its size")
    if real_dtype == "complex128":
        name, shape = real_dtype, shape[:-1]
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes  # noqa: F401 - it teaches numpy their names, and is slow to import
    return np.frombuffer(data, name, math.prod(shape), start + first).reshape(shape)
