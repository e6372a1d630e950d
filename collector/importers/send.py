"""Sends a trace through the service's socket, so that the nodes treat it like a live job."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from collector.client.connection import Connection
from collector.errors import ServiceError
from collector.importers.trace import Trace, nearest
from collector.protocol.capture import CaptureOptions
from collector.protocol.kinds import ENCLOSING_KINDS, IN_RANGE, NONE
from collector.protocol.packets import (
    Counts,
    Flush,
    Flushed,
    Goodbye,
    Hello,
    Label,
    Labels,
    Note,
    Rule,
    Spans,
    Welcome,
)

BATCH_SPANS = 32_768
MAX_TEXT_CHARS = 16_384
_BATCH_CHARS = 1 << 20
_PATIENCE_S = 120.0


def send(trace: Trace, path: str, *, run: str, capture: Mapping[str, Any]) -> Counts:
    """Returns once the trace is on disk. Raises ServiceError."""
    with Connection(path) as connection:
        connection.send(
            Hello(
                client=int.from_bytes(os.urandom(8)) >> 1,
                run=run,
                rank=trace.rank or 0,
                command=trace.path.name,
                imported=True,
                capture=dict(capture),
            )
        )
        options = CaptureOptions()
        while isinstance(packet := connection.expect((Rule, Welcome), _PATIENCE_S), Rule):
            options = CaptureOptions.parse(packet.capture)
        for note in trace.notes:
            connection.send(Note(text=f"{trace.path.name}: {note}"[:4096]))
        _send_labels(trace, connection)
        columns = {**trace.spans, **_range_flags(trace, options.range)}
        spans = Spans(**columns)
        for at in range(0, len(spans), BATCH_SPANS):
            connection.send(spans.select(slice(at, at + BATCH_SPANS)))
        connection.send(Flush())
        flushed = connection.expect(Flushed, _PATIENCE_S)
        if flushed.error:
            raise ServiceError(f"the run could not be synced: {flushed.error}. Check the disk.")
        connection.send(Goodbye())
        connection.wait_closed(_PATIENCE_S)
    return flushed.spans


def _send_labels(trace: Trace, connection: Connection) -> None:
    labels, size = [], 0
    for number in np.unique(trace.spans["label"]).tolist():
        texts = {k: text[:MAX_TEXT_CHARS] for k, text in trace.labels[number]._asdict().items()}
        labels.append(Label(id=number, **texts))
        size += 100 + sum(map(len, texts.values()))
        if size >= _BATCH_CHARS:
            connection.send(Labels(labels=tuple(labels)))
            labels, size = [], 0
    connection.send(Labels(labels=tuple(labels)))


def _range_flags(trace: Trace, name: str | None) -> dict[str, Any]:
    """Marks what lies under the rule's range, as a live job does. A kernel is under its launch."""
    if name is None:
        return {}
    named = np.array([each.name == name and each.kind in ENCLOSING_KINDS for each in trace.labels])
    parent = trace.spans["parent"]
    above = nearest(named[trace.spans["label"]], np.where(parent == NONE, NONE, parent - 1))
    return {"flags": np.where(above == NONE, 0, IN_RANGE).astype(np.uint8)}
