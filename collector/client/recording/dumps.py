"""`dump`: tensors go through the staging ring in chunks."""

import functools
import operator
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collector.client.process import identity
from collector.client.process.interrupts import let_through
from collector.client.process.warn import warn_once
from collector.client.recording.arrays import Array, as_array, device_of
from collector.client.recording.recorder import Recorder
from collector.protocol import codec
from collector.protocol.packets import Dump, Tensor
from collector.protocol.shm.layout import DUMPS, tail_word
from collector.vocabulary.kinds import MAX_NAME_CHARS, NONE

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
    name = str(name)[:MAX_NAME_CHARS]
    values = {**_numbered("input", inputs), **_numbered("output", outputs)}
    if is_captured(recorder, name, NONE if not isinstance(device, int) else device):
        send_dump(recorder, name, values, device=device, physical_device=physical_device)


@functools.cache
def untraced_dump() -> Callable[..., None]:
    """For a job that has loaded torch.compile, which would otherwise compile this module."""
    return sys.modules["torch"].compiler.disable(dump)  # type: ignore[no-any-return]


def send_dump(
    recorder: Recorder,
    name: str,
    values: Mapping[str, Any],
    *,
    device: int | None = None,
    physical_device: int | str | None = None,
    **fields: Any,
) -> int | None:
    """Copies the tensors out of the job and returns the call's number. A failure is counted."""
    writer, time_ns = recorder.writer, time.monotonic_ns()
    try:
        if len(values) > MAX_TENSORS:
            raise ValueError(f"it has over {MAX_TENSORS:,} tensors")
        arrays = {key: array for key, value in values.items() if (array := as_array(value))}
        if device is None:
            device = next((d for d in map(device_of, values.values()) if d is not None), None)
        logical = NONE if device is None else operator.index(device)
        if not NONE <= logical < 2**31:  # torch also says -1 for the host
            raise ValueError(f"device must be a number from 0, or -1 for the host, not {device}")
    except Exception as error:  # converting a foreign tensor may raise anything
        let_through(error)
        warn_once("dump", f"the dump of {name!r} was dropped: {error}")
        writer.count("dumps_dropped")
        return None
    if len(arrays) < len(values):
        warn_once(
            "no data", "meta, nested, subclass and huge sparse tensors are left out of dumps."
        )
    if physical_device is None:
        physical_device = "" if logical == NONE else identity.physical_device(logical)
    fields = {key: v[:MAX_NAME_CHARS] if isinstance(v, str) else v for key, v in fields.items()}
    header = Dump(
        name=name[:MAX_NAME_CHARS],
        call=next(recorder.dump_calls),
        time_ns=time_ns,
        device=logical,
        physical_device=str(physical_device)[:MAX_NAME_CHARS],
        decided=True,
        tensors=tuple(Tensor(name=n, dtype=a.dtype, shape=a.data.shape) for n, a in arrays.items()),
        **{"step": recorder.step, "stats_only": recorder.options.dump == "stats", **fields},
    )
    is_whole = writer.alone(DUMPS, _stage_dump, recorder, header, arrays.values())
    if is_whole is None:
        writer.count("dumps_dropped")
    return header.call if is_whole else None


def _stage_dump(recorder: Recorder, header: Dump, arrays: Iterable[Array]) -> bool | None:
    """Returns whether all of it found room, or None if not even its header did."""
    writer = recorder.writer
    if not _stage(recorder, codec.encode(header)):
        return None
    # From here the service counts the dump: as dropped, if its bytes stop short.
    writer.count("dumps_sent")
    for array in arrays:
        for chunk in _chunks(array.data):
            prefix = codec.chunk_prefix(len(chunk), writer.rings[DUMPS].head)
            if not _stage(recorder, prefix, chunk):
                return False
    return True


def is_captured(recorder: Recorder, name: str, device: int = NONE) -> bool:
    """Applies the launch rule to a dump, and counts it if it is filtered."""
    rule = recorder.dump_rule
    if rule is None:
        return True
    scope = recorder.scope()
    captured = scope.captured
    if captured is None:
        recorder.writer.label(name, "op")  # so that the service can suggest it if nothing matches
        is_counted = recorder.gate.admits_launches(recorder.step)
        captured = is_counted and rule.decide(name, device, scope.in_range)
    recorder.writer.count("dumps_filtered", not captured)
    return captured


def _numbered(role: str, given: Any) -> dict[str, Any]:
    """None is an optional argument: the others keep their numbers."""
    listed = given if isinstance(given, list | tuple) else [given]
    return {f"{role}.{index}": value for index, value in enumerate(listed) if value is not None}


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
            before, tail = tail, writer.words[tail_word(DUMPS)]
            if tail != before:
                deadline = time.monotonic() + STALL_TIMEOUT_S
            # One stall costs the job one timeout, not one for each dump.
            waited = tail == recorder.dump_stalled_at
            return not waited and writer.link.lost_at is None and time.monotonic() < deadline

        if not writer.wait(lambda: ring.used <= most, is_progressing):
            recorder.dump_stalled_at = tail
    return writer.write(DUMPS, *pieces)
