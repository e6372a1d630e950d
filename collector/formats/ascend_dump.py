"""Ascend's tensor dump: a u64 length, a DumpData protobuf message, and then the raw tensors.

The few fields are read and written here, since a protobuf library would need the vendor's schema.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import attrs

# An operator's type, its name, its task, its stream and its time.
FILE_NAME = re.compile(r"([^.]+)\.(.+)\.([0-9]+)\.([0-9]+)\.([0-9]{1,16})")
DATA_TYPES = {
    1: "float32",
    2: "float16",
    3: "int8",
    4: "uint8",
    5: "int16",
    6: "uint16",
    7: "int32",
    8: "int64",
    9: "uint32",
    10: "uint64",
    11: "bool",
    12: "float64",
    16: "complex64",
    17: "complex128",
    27: "bfloat16",
    34: "float8_e5m2",
    35: "float8_e4m3fn",
}
ND = 2  # a missing format means NCHW, so this one is always written
_LISTS = {"input": 4, "output": 3}  # in the order of the data
_SIZES = {"input": 5, "output": 6}


@attrs.frozen(kw_only=True)
class Block:
    """One tensor of a dump file, as its header describes it."""

    side: str
    data_type: int
    format: int
    shape: tuple[int, ...]
    size_bytes: int


def decode(message: bytes) -> tuple[str, int, list[Block]]:
    """The operator's name, the time in microseconds, and the blocks. Raises ValueError."""
    fields = list(_fields(message))
    blocks = [
        _block(side, value)
        for side, wanted in _LISTS.items()
        for number, value in fields
        if number == wanted and isinstance(value, bytes)
    ]
    name, time_us = dict(fields).get(6, b""), dict(fields).get(2, 0)
    if not isinstance(name, bytes) or not isinstance(time_us, int):
        raise ValueError("a field has the wrong type")
    return name.decode(errors="replace"), time_us, blocks


def encode(name: str, time_us: int, blocks: Sequence[Block]) -> bytes:
    message = _field(1, b"2.0") + _field(2, time_us)
    for each in sorted(blocks, key=lambda each: _LISTS[each.side]):
        shape = _field(1, b"".join(map(_varint, each.shape))) if each.shape else b""
        own = _field(1, each.data_type) + _field(2, each.format) + _field(3, shape)
        message += _field(_LISTS[each.side], own + _field(_SIZES[each.side], each.size_bytes))
    return message + _field(6, name.encode(errors="replace"))


def _block(side: str, message: bytes) -> Block:
    fields = dict(_fields(message))
    data_type, layout, size_bytes = (fields.get(number, 0) for number in (1, 2, _SIZES[side]))
    dims = fields.get(3, b"")
    if not (
        isinstance(data_type, int)
        and isinstance(layout, int)
        and isinstance(size_bytes, int)
        and isinstance(dims, bytes)
    ):
        raise ValueError("a field has the wrong type")
    shape: list[int] = []
    for number, value in _fields(dims):
        if number == 1 and isinstance(value, int):
            shape.append(value)
        elif number == 1 and isinstance(value, bytes):  # packed, as proto3 writes them
            at = 0
            while at < len(value):
                length, at = _read_varint(value, at)
                shape.append(length)
    return Block(
        side=side, data_type=data_type, format=layout, shape=tuple(shape), size_bytes=size_bytes
    )


def _fields(message: bytes) -> Iterator[tuple[int, int | bytes]]:
    at = 0
    while at < len(message):
        tag, at = _read_varint(message, at)
        if tag & 7 == 0:
            value, at = _read_varint(message, at)
            yield tag >> 3, value
            continue
        length, at = (
            _read_varint(message, at) if tag & 7 == 2 else ({1: 8, 5: 4}.get(tag & 7, -1), at)
        )
        if not 0 <= length <= len(message) - at:
            raise ValueError("its header is not a DumpData message")
        yield tag >> 3, message[at : (at := at + length)]


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for place, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, at + place + 1
    raise ValueError("its header is not a DumpData message")


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def _field(number: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    return _varint(number << 3 | 2) + _varint(len(value)) + value


def process_folder(dump: Path) -> Path:
    """One process's dumps lie in a numbered folder for each step."""
    return dump.parent.parent if dump.parent.name.isdecimal() else dump.parent
