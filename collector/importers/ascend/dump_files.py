"""Files of Ascend's tensor dump, as dump packets. Their data is read only as it is sent."""

import collections
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from collector.formats import ascend_dump
from collector.importers.trace import Trace
from collector.protocol.packets import Dump, DumpChunk, Packet, Tensor
from collector.vocabulary.dtypes import DTYPES, MAX_DIMENSIONS
from collector.vocabulary.kinds import NONE

MAX_HEADER_BYTES = 16 << 20
CHUNK_BYTES = 4 << 20
_AS_BYTES = "a tensor of unknown type, or whose shape does not fit its size, was kept as bytes"


def is_dump(path: Path, start: bytes) -> bool:
    """By its name, so that a damaged one is reported, or by the version that opens its header."""
    has_a_length = b"\0" in start[:8]  # no text begins so
    is_named_so = bool(ascend_dump.FILE_NAME.fullmatch(path.name))
    return has_a_length and (is_named_so or start[8:13] == b"\x0a\x032.0")


def add_dumps(trace: Trace, paths: Sequence[Path]) -> None:
    defects: collections.Counter[str] = collections.Counter()
    found = []
    for path in paths:
        try:
            found.append(_header(path, defects))
        except (ValueError, OSError) as error:
            trace.notes.append(f"the dump {path} was skipped: {error}.")
    for call, (fields, path, start) in enumerate(
        sorted(found, key=lambda each: each[0]["time_ns"])
    ):
        trace.dumps.append((Dump(call=call, **fields), path, start))
    trace.note(defects)


def _header(path: Path, defects: collections.Counter[str]) -> tuple[dict[str, Any], Path, int]:
    with open(path, "rb") as file:
        length, size = int.from_bytes(file.read(8), "little"), path.stat().st_size
        if length > min(size - 8, MAX_HEADER_BYTES):
            raise ValueError("its header claims more bytes than it has")
        name, time_us, blocks = ascend_dump.decode(file.read(length))
    if sum(each.size_bytes for each in blocks) > size - 8 - length:
        raise ValueError("its header claims more bytes than it has")
    tensors: list[Tensor] = []
    formats: dict[str, int] = {}
    counts: collections.Counter[str] = collections.Counter()
    for each in blocks[:4096]:
        dtype, shape = ascend_dump.DATA_TYPES.get(each.data_type, ""), each.shape
        is_odd = not dtype or len(shape) > MAX_DIMENSIONS or max(shape, default=0) >= 2**62
        if is_odd or math.prod(shape) * DTYPES[dtype] != each.size_bytes:
            dtype, shape = "uint8", (each.size_bytes,)
            defects[_AS_BYTES] += each.size_bytes > 0
        tensors.append(Tensor(name=f"{each.side}.{counts[each.side]}", dtype=dtype, shape=shape))
        counts[each.side] += 1
        if each.format != ascend_dump.ND and len(formats) < 100:
            formats[tensors[-1].name] = each.format
    named = ascend_dump.FILE_NAME.fullmatch(path.name)
    arguments = {"op_type": named[1], "task": named[3], "stream": named[4]} if named else {}
    time_us = time_us or (int(named[5]) if named else 0)
    step = path.parent.name  # the vendor files dumps by iteration
    fields = {
        "name": (name or (named[2] if named else path.name))[:4096],
        "time_ns": min(time_us * 1000, 2**62),
        "step": int(step) if step.isdecimal() and len(step) < 10 else NONE,
        "tensors": tuple(tensors),
        "arguments": json.dumps(arguments | {"formats": formats}),
    }
    return fields, path, 8 + length


def dump_packets(dump: Dump, path: Path, start: int) -> Iterator[Packet]:
    yield dump
    with open(path, "rb") as file:
        file.seek(start)
        for at in range(0, dump.size_bytes, CHUNK_BYTES):
            yield DumpChunk(data=memoryview(file.read(min(CHUNK_BYTES, dump.size_bytes - at))))
