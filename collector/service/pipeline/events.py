"""What subscribers receive."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from collector.protocol.packets import Column, Spans
from collector.service.pipeline.labels import LabelTable


@attrs.frozen(kw_only=True)
class Event:
    """Something that happened in a run.

    The built-in kinds are `run_opened` and `run_closed`, whose `path` is the run's folder; `dump`,
    whose `path` is the complete file; `nan`, `fault`, `hang` and `recovered`; and `finding`, whose
    `name` is its text and whose `details` are its fields. Nodes may publish kinds of their own.
    """

    kind: str
    run: str
    rank: int | None = None
    step: int | None = None
    name: str | None = None
    path: Path | None = None
    details: Mapping[str, Any] = attrs.field(factory=dict)


class SpanBatch:
    """Spans of one client. Each column has one value for each span; -1 stands for none."""

    def __init__(self, spans: Spans, labels: LabelTable, *, run: str, rank: int) -> None:
        self.run = run
        self.rank = rank
        self.start_ns: Column = spans.start_ns
        self.duration_ns: Column = spans.duration_ns
        self.self_ns: Column = spans.column("self_ns")
        self.step: Column = spans.column("step")
        self.device: Column = spans.column("device")
        self.stream: Column = spans.column("stream")
        self._label = spans.label
        self._labels = labels

    def __len__(self) -> int:
        return len(self.start_ns)

    def __repr__(self) -> str:
        return f"<SpanBatch of {len(self)} spans, run {self.run!r}, rank {self.rank}>"

    @functools.cached_property
    def names(self) -> list[str]:
        return self._texts("name")

    @functools.cached_property
    def kinds(self) -> list[str]:
        return self._texts("kind")

    def _texts(self, field: str) -> list[str]:
        ids, rows = np.unique(self._label, return_inverse=True)
        texts = np.array([getattr(self._labels[each], field) for each in ids.tolist()], object)
        return list(texts[rows])
