"""`dump`: tensors go through the staging ring in chunks."""

import functools
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collector.client import identity
from collector.client.recorder import Recorder
from collector.client.warn import warn_once
from collector.client.writer import MAX_NAME_CHARS
from collector.protocol import codec
from collector.protocol.dtypes import DTYPES
from collector.protocol.kinds import NONE
from collector.protocol.memory import DUMPS, tail_word
from collector.protocol.packets import Dump, Tensor

CHUNK_BYTES = 4 << 20
STALL_TIMEOUT_S = 5.0  # how long a dump waits for a service that frees no room
MAX_TENSORS = 4096


def dump(
    recorder: Recorder,
    name: str,
    inputs: Any,
    outputs: Any,
    device: int | None,
    physical_device: int | str | None,
) -> None:
    """Copies the tensors out of the job. It never raises: a dump that fails is counted."""
    writer = recorder.writer
    time_ns = time.monotonic_ns()
    try:
        name = str(name)[:MAX_NAME_CHARS]
        logical = NONE if device is None else range(2**31)[device]
        if not _is_captured(recorder, name, logical):
            writer.count("dumps_filtered")
            return
        arrays = {**_arrays("input", inputs), **_arrays("output", outputs)}
        if len(arrays) > MAX_TENSORS:
            raise ValueError(f"it has over {MAX_TENSORS} tensors")
    except Exception as error:  # converting a foreign tensor may raise anything
        warn_once("dump", f"the dump of {name!r} was dropped: {error}")
        writer.count("dumps_dropped")
        return
    if physical_device is None:
        physical_device = "" if logical == NONE else identity.physical_device(logical)
    header = Dump(
        name=name,
        call=next(recorder.dump_calls),
        time_ns=time_ns,
        step=recorder.step,
        device=logical,
        physical_device=str(physical_device)[:MAX_NAME_CHARS],
        decided=recorder.dump_rule is not None,
        tensors=tuple(
            Tensor(name=n, dtype=_name(a.dtype), shape=a.shape) for n, a in arrays.items()
        ),
    )
    with writer.guards[DUMPS] as alone:
        if not (alone and _stage(recorder, codec.encode(header))):
            writer.count("dumps_dropped")
            return
        # From here the service counts the dump: as dropped, if its bytes stop short.
        for array in arrays.values():
            for chunk in _chunks(array):
                prefix = codec.chunk_prefix(len(chunk), writer.rings[DUMPS].head)
                if not _stage(recorder, prefix, chunk):
                    return


def _is_captured(recorder: Recorder, name: str, device: int) -> bool:
    rule = recorder.dump_rule
    if rule is None:
        return True
    scope = recorder.scope()
    if scope.captured is not None:
        return scope.captured
    recorder.writer.label(name, "op")  # so that the service can suggest it if nothing matches
    return recorder.gate.admits_launches(recorder.step) and rule.decide(
        name, device, scope.in_range
    )


def _arrays(role: str, given: Any) -> dict[str, NDArray[Any]]:
    arrays = {}
    for index, value in enumerate(given if isinstance(given, list | tuple) else [given]):
        if value is None:
            continue  # an optional argument: the others keep their numbers
        array = arrays[f"{role}.{index}"] = np.asarray(value)
        if _name(array.dtype) not in DTYPES:
            raise ValueError(f"{role} {index} has dtype {array.dtype}; convert it to a numeric one")
    return arrays


@functools.lru_cache(maxsize=64)  # numpy works a name out in Python, each time
def _name(dtype: np.dtype[Any]) -> str:
    return dtype.name


def _chunks(array: NDArray[Any]) -> Iterator[memoryview]:
    """The array's bytes, little-endian in C order, copying at most one chunk at a time."""
    if array.flags.c_contiguous:
        array = array.reshape(-1)
    if array.nbytes <= CHUNK_BYTES:
        if array.size:
            little = array.dtype.newbyteorder("<") if array.dtype.byteorder == ">" else array.dtype
            yield np.ascontiguousarray(array, little).reshape(-1).view(np.uint8).data
    elif (rows := CHUNK_BYTES // (array.nbytes // len(array))) == 0:
        for row in array:
            yield from _chunks(row)
    else:
        for at in range(0, len(array), rows):
            yield from _chunks(array[at : at + rows])


def _stage(recorder: Recorder, *pieces: bytes | memoryview) -> bool:
    """Waits for room for as long as the service keeps freeing some."""
    writer = recorder.writer
    ring = writer.rings[DUMPS]
    most = ring.size - sum(map(len, pieces))
    if ring.used > most and not writer.blocks:
        tail = writer.words[tail_word(DUMPS)]
        deadline = time.monotonic() + STALL_TIMEOUT_S

        def is_progressing() -> bool:
            nonlocal tail, deadline
            if tail != (tail := writer.words[tail_word(DUMPS)]):
                deadline = time.monotonic() + STALL_TIMEOUT_S
            # One stall costs the job one timeout, not one for each dump.
            waited = tail == recorder.dump_stalled_at
            return not waited and writer.link.lost_at is None and time.monotonic() < deadline

        if not writer.wait(lambda: ring.used <= most, is_progressing):
            recorder.dump_stalled_at = tail
    return writer.write(DUMPS, *pieces)
