"""What a client did last, kept in case it dies or hangs."""

import collections
import copy
from typing import Any

import numpy as np

from collector.nodes import UNFINISHED, Context, Rows, Spans
from collector.vocabulary.names import GARBAGE_COLLECTION

KEPT_SPANS = 2048  # the latest, and up to as many before them
KEPT_BATCHES = 8
LAST_OPERATORS = 5
MAX_SHOWN_SPANS = 512

Described = dict[str, Any]


class RecentWork:
    """One client's latest spans, its step and its last memory samples."""

    def __init__(self, context: Context) -> None:
        self.has_steps = False
        self.step = -1
        self._finished_step = -1
        self.memory: dict[tuple[object, object], Described] = {}
        self.unfinished: list[Spans] = []
        self._labels = context.labels
        self._recent: collections.deque[Spans] = collections.deque(maxlen=KEPT_BATCHES)
        self._is_operator = context.labels.derive(
            lambda label: label.kind in ("op", "kernel"), bool
        )
        self._is_step = context.labels.derive(lambda label: label.kind == "step", bool)
        self._is_work = context.labels.derive(lambda label: label.name != GARBAGE_COLLECTION, bool)

    def add_spans(self, spans: Spans) -> bool:
        """Returns whether they are finished ones."""
        if not len(spans):
            return False
        if spans.column("flags")[-1] & UNFINISHED:
            self.unfinished = [*self.unfinished[-KEPT_BATCHES:], spans]
            return False
        tail = spans.select(np.arange(max(0, len(spans) - KEPT_SPANS), len(spans)))
        self.note_steps(tail)
        steps = spans.column("step")[self._is_step[spans.label]]
        self._finished_step = int(steps.max(initial=self._finished_step))
        if self._is_work[tail.label].any():
            self._recent.append(tail)
            while sum(map(len, self._recent)) > 2 * KEPT_SPANS:
                self._recent.popleft()
        return True

    def step_before(self, open_spans: list[Described]) -> int | None:
        """The latest step, if it has ended and the process is in no other that is known."""
        is_in_one = any(span["step"] >= 0 for span in open_spans)
        return self.step if 0 <= self.step == self._finished_step and not is_in_one else None

    def note_steps(self, spans: Spans) -> None:
        """A garbage collection comes at any moment, so it does not show that a step has begun."""
        steps = spans.column("step")[self._is_work[spans.label]]
        if (step := int(steps.max(initial=-1))) >= 0:
            self.has_steps, self.step = True, max(self.step, step)

    def add_memory(self, rows: Rows) -> None:
        devices, components, sizes = (
            rows.columns.get(name, [None] * len(rows))
            for name in ("device", "component", "size_bytes")
        )
        latest = dict(zip(zip(devices, components, strict=True), sizes, strict=True))
        for (device, component), size_bytes in latest.items():
            if component in ("process", "device") and len(self.memory) < 256:
                self.memory[device, component] = {
                    "device": device,
                    "component": component,
                    "size_bytes": size_bytes,
                }

    def summary(self, open_spans: list[Described]) -> Described:
        """`open_spans` by thread, each from the outermost in, with what came before them."""
        threads = collections.defaultdict(list)
        for span in sorted(open_spans, key=lambda span: span["start_ns"])[:MAX_SHOWN_SPANS]:
            threads[span["thread"]].append(span)
        shown = {span["id"] for span in open_spans} - {-1}
        finished = [
            span
            for batch in self._recent
            for span in self.describe(
                batch.select(np.flatnonzero(self._is_operator[batch.label])[-64:])
            )
            if span["id"] not in shown
        ]
        finished.sort(key=lambda span: span["start_ns"] + span["duration_ns"])
        return {
            "threads": [{"thread": thread, "spans": spans} for thread, spans in threads.items()],
            "last_operators": finished[-LAST_OPERATORS:],
            "memory": list(self.memory.values()),
        }

    def forget_after(self, time_ns: int) -> "RecentWork":
        """A copy as it was then. A report arrives after the spans of a job that has gone on."""
        earlier = copy.copy(self)
        earlier._recent = collections.deque(
            batch.select(batch.start_ns <= time_ns) for batch in self._recent
        )
        return earlier

    def spans(self) -> list[Described]:
        return [span for batch in self._recent for span in self.describe(batch)]

    def lineage(self, span_id: int) -> list[Described]:
        """A recent span and those around it."""
        by_id = {span["id"]: span for span in self.spans()}
        found = []
        while span_id >= 0 and (span := by_id.pop(span_id, None)) is not None:
            found.append(span)
            span_id = span["parent"]
        return found

    def describe(self, spans: Spans) -> list[Described]:
        names = ("id", "parent", "thread", "step", "start_ns", "duration_ns")
        found = []
        for number, *values in zip(
            spans.label.tolist(), *(spans.column(n).tolist() for n in names), strict=True
        ):
            try:
                label = self._labels[number]
            except KeyError:
                continue  # an open slot is the job's to scribble on
            texts = {"name": label.name[:512], "kind": label.kind, "shapes": label.shapes[:512]}
            found.append(texts | dict(zip(names, values, strict=True)))
        return found
