"""`add_spans`: spans that were timed elsewhere, such as on a device."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import ArrayLike

from collector.capture.launch_rule import LaunchRule
from collector.client.process.interrupts import let_through
from collector.client.recording.open_span import Scope
from collector.client.recording.recorder import Recorder
from collector.errors import InputError, suggest
from collector.protocol import codec
from collector.protocol.packets import SPAN_COLUMNS, Column, Spans, repeated
from collector.protocol.shm.layout import PACKETS
from collector.vocabulary.kinds import DECIDED, DEVICE_KINDS, HOST_KINDS, IN_RANGE, KINDS, NONE

Texts = str | Sequence[str]

BATCH_SPANS = 32_768


def add_spans(
    recorder: Recorder | None,
    kind: str,
    texts: dict[str, Texts],
    numbers: dict[str, ArrayLike | None],
    counters: Mapping[str, ArrayLike],
    attributes: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None,
) -> None:
    """Checks the arguments, whether or not there is a service, and records the spans.

    `texts` are the label's fields, in order and without its kind; `numbers` are span columns.
    """
    if kind not in KINDS:
        raise InputError(f"there is no span kind {kind!r}. {suggest(str(kind), KINDS)}")
    if kind in DEVICE_KINDS and numbers["device"] is None:
        numbers["device"] = 0
    if kind in HOST_KINDS:
        numbers["device"] = None
    count = np.size(numbers["start_ns"])  # type: ignore[arg-type]
    columns = {n: _column(n, value, count) for n, value in numbers.items() if value is not None}
    readings = {str(name): _readings(name, value, count) for name, value in counters.items()}
    for name, value in {**texts, "attributes": attributes or ""}.items():
        if not isinstance(value, str | Mapping) and len(value) != count:
            raise InputError(f"{name} has {len(value)} values for {count} spans. Give one or all.")
    if recorder is None or not count:
        return
    writer, scope = recorder.writer, recorder.scope()
    is_disabled = kind not in recorder.kinds and recorder.rule is None
    is_shut = "step" not in columns and not recorder.gate.admits(recorder.step)
    if is_disabled or is_shut or (scope.asked and not scope.captured):
        writer.count("spans_filtered", count)
        return
    context = {
        "step": recorder.step,
        "parent": recorder.enclosing().id,
        "thread": NONE if "device" in columns else threading.get_native_id(),
        "flags": DECIDED * scope.asked | IN_RANGE * scope.in_range,
    }
    for name, constant in context.items():
        if name not in columns and constant != NONE:
            columns[name] = repeated(name, constant, count)
    if readings or attributes:
        ids = columns["id"] = np.arange(count) + recorder.take_batch_ids(count)
        for name, values in readings.items():
            for at in range(0, count, BATCH_SPANS):
                some = ids[at : at + BATCH_SPANS].tolist()
                found = values[at : at + BATCH_SPANS].tolist()
                recorder.add_rows("counters", id=some, name=[name[:128]] * len(some), value=found)
        for at, span_id in enumerate(ids.tolist() if attributes else ()):
            own = attributes if isinstance(attributes, Mapping) else attributes[at]  # type: ignore[index]
            recorder.write_attributes(span_id, own)
    spans = Spans(label=_labels(recorder, kind, texts, count), **columns)  # type: ignore[arg-type]
    rule = recorder.rule
    if kind == "op" and rule is not None and not scope.asked and _counts(rule, scope):
        _send_chosen(recorder, rule, spans, texts["names"], scope.in_range)
    else:
        send_spans(recorder, spans)


def _counts(rule: LaunchRule, scope: Scope) -> bool:
    """Whether the job's own counters decide. Only the service can find a range by its time."""
    options = rule.options
    skips = options.launch_skip or options.launch_skip_before_match
    has_counters = bool(skips) or options.launch_count is not None
    return has_counters and (options.range is None or scope.in_range)


def _send_chosen(
    recorder: Recorder, rule: LaunchRule, spans: Spans, names: Texts, in_range: bool
) -> None:
    """Counts host operators together with those of `span` and of torch, in the order of starts."""
    steps = spans.column("step").tolist()
    is_kept, was_last = np.zeros(len(spans), bool), False
    for at in np.argsort(spans.start_ns, kind="stable").tolist():
        name = names if isinstance(names, str) else str(names[at])
        if recorder.gate.admits_launches(steps[at]) and rule.decide(name, NONE, in_range):
            is_kept[at], was_last = True, rule.finish()
    kept = spans.select(is_kept)
    recorder.writer.count("spans_filtered", len(spans) - len(kept))
    send_spans(recorder, attrs.evolve(kept, flags=kept.column("flags") | np.uint8(DECIDED)))
    if was_last:
        recorder.reach_launch_count(can_raise=True)


def send_spans(recorder: Recorder, spans: Spans) -> None:
    writer, count = recorder.writer, len(spans)
    if count > BATCH_SPANS and recorder.rule is not None:
        # The rule counts in the order of starts, and sees one batch at a time.
        spans = spans.select(np.argsort(spans.start_ns, kind="stable"))
    for at in range(0, count, BATCH_SPANS):
        batch = spans.select(slice(at, at + BATCH_SPANS))
        if not writer.alone(PACKETS, _write_batch, recorder, batch):
            writer.count("spans_dropped", len(batch))


def _write_batch(recorder: Recorder, batch: Spans) -> bool:
    total = recorder.batch_total + len(batch)
    if not recorder.writer.write(PACKETS, codec.encode(attrs.evolve(batch, total=total))):
        return False
    recorder.batch_total = total
    recorder.writer.count("spans_sent", len(batch))
    return True


def _column(name: str, value: ArrayLike, count: int) -> Column:
    array: Any = np.asarray(value)
    if array.shape not in ((), (count,)):
        raise InputError(f"{name} has shape {array.shape} for {count} spans. Give one or all.")
    if array.size:
        least, most = 0 if name == "duration_ns" else NONE, np.iinfo(SPAN_COLUMNS[name]).max
        least = -(2**62) if name == "start_ns" else least
        # A NaN fails both comparisons.
        if array.dtype.kind not in "iuf" or not (least <= array.min() and array.max() < most):
            raise InputError(f"{name} must hold whole numbers from {least} up. Check its values.")
        if array.dtype.kind == "f":
            array = np.rint(array)
    return np.broadcast_to(array.astype(SPAN_COLUMNS[name], copy=False), (count,))


def _readings(name: str, value: ArrayLike, count: int) -> Column:
    try:
        return np.broadcast_to(np.asarray(value, np.float64), (count,))
    except (TypeError, ValueError) as error:
        let_through(error)
        raise InputError(f"the counter {name!r} needs one number, or one for each span.") from None


def _labels(recorder: Recorder, kind: str, texts: dict[str, Texts], count: int) -> Column:
    varying = [name for name, value in texts.items() if not isinstance(value, str)]

    class Ids(dict[Any, int]):
        """The id of the label for each combination of texts, made at first use."""

        def __missing__(self, key: Any) -> int:
            values = key if len(varying) != 1 else (key,)
            fields = {**texts, **dict(zip(varying, values, strict=True))}
            name, *details = (str(field) for field in fields.values())
            self[key] = number = recorder.writer.label(name, kind, *details)
            return number

    if not varying:
        return repeated("label", Ids()[()], count)
    keys = texts[varying[0]] if len(varying) == 1 else zip(*map(texts.get, varying), strict=True)
    return np.fromiter(map(Ids().__getitem__, keys), np.int32, count)
