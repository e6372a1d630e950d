"""Dumps as numpy's files, and in Ascend's format."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collector.analysis.numerics.dumps import Dumped
from collector.errors import InputError
from collector.formats import ascend_dump
from collector.store.layout import safe_name

Arrays = dict[str, NDArray[Any]]
_DATA_TYPES = {name: number for number, name in ascend_dump.DATA_TYPES.items()}


def write_dumps(
    calls: Sequence[Dumped], folder: Path, write: Callable[[Dumped, Arrays, Path], None]
) -> list[str]:
    """Into a folder for each rank and step. Returns why some could not be read."""
    calls = [each for each in calls if each.path is not None]
    if not calls:
        raise InputError("there are no tensors to export. Record some with --dump tensors.")
    problems = []
    processes = {each.rank: set[int]() for each in calls}
    for each in calls:
        processes[each.rank].add(each.client)
    for each in calls:
        try:
            arrays = each.load()
        except InputError as error:
            problems.append(str(error))
            continue
        process = f"-{each.client & 0xFFFFFFFF:08x}" if len(processes[each.rank]) > 1 else ""
        own = folder / f"rank{each.rank}{process}" / ("" if each.step is None else str(each.step))
        own.mkdir(parents=True, exist_ok=True)
        write(each, arrays, own)
    return problems


def write_npy(call: Dumped, arrays: Arrays, folder: Path) -> None:
    """The format has no bfloat16 or float8. float32 holds their values exactly."""
    for name, array in arrays.items():
        is_narrow = array.dtype.name.startswith(("bfloat", "float8"))
        path = folder / f"{call.call:06}-{_plain(call.name)}.{safe_name(name)}.npy"
        np.save(path, array.astype(np.float32) if is_narrow else array)


def write_ascend(call: Dumped, arrays: Arrays, folder: Path) -> None:
    try:
        known = dict(json.loads(call.arguments or "{}"))
        formats = {name: abs(int(number)) for name, number in known.get("formats", {}).items()}
        task, stream = abs(int(known.get("task", call.call))), abs(int(known.get("stream", 0)))
    except (ValueError, TypeError, AttributeError, OverflowError):
        known, formats, task, stream = {}, {}, call.call, 0
    names = sorted(arrays, key=lambda name: name.startswith("output."))
    blocks = [
        ascend_dump.Block(
            side="output" if name.startswith("output.") else "input",
            data_type=_DATA_TYPES[arrays[name].dtype.name],
            format=formats.get(name, ascend_dump.ND),
            shape=arrays[name].shape,
            size_bytes=arrays[name].nbytes,
        )
        for name in names
    ]
    time_us = max(0, call.time_ns // 1000)
    header = ascend_dump.encode(call.name, time_us, blocks)
    op_type = _plain(str(known.get("op_type", call.name.rpartition(":")[2])))
    while (path := folder / f"{op_type}.{_plain(call.name)}.{task}.{stream}.{time_us}").exists():
        time_us += 1
    with open(path, "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name in names:
            file.write(arrays[name].reshape(-1).view(np.uint8).data)


def _plain(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", text)[:80] or "_"
