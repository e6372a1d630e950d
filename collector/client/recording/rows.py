"""Marks, memory samples and fusions. Arguments are checked whether or not there is a service."""

import operator
import time
from collections.abc import Mapping, Sequence
from typing import Any

from collector.client.process.interrupts import let_through
from collector.client.recording.recorder import Recorder
from collector.errors import InputError, suggest
from collector.vocabulary.kinds import MARKS, MAX_NAME_CHARS, NONE

MAX_ORIGINALS = 1024


def mark(
    recorder: Recorder | None, name: str, time_ns: int | None, numbers: Mapping[str, int | None]
) -> None:
    if name not in MARKS:
        raise InputError(f"there is no mark {name!r}. {suggest(str(name), MARKS)}")
    _add_timed(recorder, "marks", time_ns, numbers, name=name)


def add_memory(
    recorder: Recorder | None,
    size_bytes: int,
    device: int | None,
    component: str,
    time_ns: int | None,
) -> None:
    numbers = {"size_bytes": size_bytes, "device": device}
    _add_timed(recorder, "memory", time_ns, numbers, component=_text(component))


def add_fusion(
    recorder: Recorder | None,
    name: str,
    originals: Sequence[str],
    model_name: str,
    numbers: Mapping[str, int | None],
) -> None:
    if isinstance(originals, str) or len(originals) > MAX_ORIGINALS:
        raise InputError(f"originals must be a list of up to {MAX_ORIGINALS:,} operators' names.")
    row = _checked(numbers) | {"name": _text(name), "model_name": _text(model_name) or None}
    if recorder is not None:
        recorder.add_row("fusions", originals=list(map(_text, originals)), **row)


def _add_timed(
    recorder: Recorder | None,
    table: str,
    time_ns: int | None,
    numbers: Mapping[str, int | None],
    **texts: str,
) -> None:
    row = _checked({**numbers, "time_ns": time.monotonic_ns() if time_ns is None else time_ns})
    if recorder is not None:
        step = recorder.step if row.get("step") is None else row["step"]
        if recorder.gate.admits(step):
            recorder.add_row(table, **{**row, **texts, "step": None if step == NONE else step})


def _checked(numbers: Mapping[str, Any]) -> dict[str, Any]:
    checked = {}
    for name, value in numbers.items():
        try:
            checked[name] = None if value is None else operator.index(value)
            if value is not None and not 0 <= value < 2 ** (31 if name == "device" else 62):
                raise TypeError
        except TypeError as error:
            let_through(error)
            raise InputError(f"{name} must be a whole number, 0 or more, not {value!r}.") from None
    return checked


def _text(value: object) -> str:
    return str(value)[:MAX_NAME_CHARS]
