"""The header of a safetensors file. Its library writes only whole tensors, and ours stream."""

import json
from collections.abc import Sequence

from collector.nodes import Tensor

_DTYPES = {
    "bool": "BOOL",
    "int8": "I8",
    "int16": "I16",
    "int32": "I32",
    "int64": "I64",
    "uint8": "U8",
    "uint16": "U16",
    "uint32": "U32",
    "uint64": "U64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "bfloat16": "BF16",
    "float16": "F16",
    "float32": "F32",
    "float64": "F64",
    "complex64": "C64",
}


def header(tensors: Sequence[Tensor], metadata: dict[str, str]) -> bytes:
    entries: dict[str, object] = {}
    offset = 0
    for tensor in tensors:
        dtype, shape = tensor.dtype, tensor.shape
        if dtype == "complex128":  # the format has no such type
            dtype, shape = "float64", (*shape, 2)
            metadata = {**metadata, f"{tensor.name}.dtype": tensor.dtype}
        offsets = [offset, offset := offset + tensor.size_bytes]
        entries[tensor.name] = {"dtype": _DTYPES[dtype], "shape": shape, "data_offsets": offsets}
    text = json.dumps({**entries, "__metadata__": metadata}).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
