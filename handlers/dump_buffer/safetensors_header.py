"""The header of a safetensors file. Its library writes only whole tensors, and ours stream."""

import json
from collections.abc import Sequence

from collector.nodes import SAFETENSORS_NAMES, Tensor


def header(tensors: Sequence[Tensor], metadata: dict[str, str]) -> bytes:
    entries: dict[str, object] = {}
    offset = 0
    for tensor in tensors:
        dtype, shape = tensor.dtype, tensor.shape
        if dtype == "complex128":  # the format has no such type
            dtype, shape = "float64", (*shape, 2)
            metadata = {**metadata, f"{tensor.name}.dtype": tensor.dtype}
        offsets = [offset, offset := offset + tensor.size_bytes]
        entries[tensor.name] = {
            "dtype": SAFETENSORS_NAMES[dtype],
            "shape": shape,
            "data_offsets": offsets,
        }
    text = json.dumps({**entries, "__metadata__": metadata}).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
