"""How a client's last steps divide into phases, for metrics."""

import collections
import re

import numpy as np

from collector.protocol.packets import Column, Label, Spans
from collector.service.pipeline.labels import LabelTable
from collector.vocabulary.phases import OTHER, PATTERNS

MAX_SPANS, MAX_BATCHES, STEPS = 20_000, 256, 16
_PATTERNS = [re.compile(each) for each in PATTERNS.values()]
_STEP = len(_PATTERNS) + 1


def _code(label: Label) -> int:
    """One more than its place in PATTERNS, or 0. A backward pass's range covers its many nodes."""
    if label.kind not in ("range", "module"):
        return _STEP if label.kind == "step" else 0
    text = f"{label.kind}:{label.name}"
    return next((at for at, each in enumerate(_PATTERNS, 1) if each.search(text)), 0)


class RecentPhases:
    """Keeps the latest spans that show a phase, and adds them up only when it is asked."""

    def __init__(self, labels: LabelTable) -> None:
        self._codes = labels.derive(_code, np.int8)
        self._batches: collections.deque[Column] = collections.deque()
        self._count = 0

    def add(self, spans: Spans, used_labels: Column) -> None:
        if not self._codes[used_labels].any():
            return
        codes = self._codes[spans.label]
        rows = np.flatnonzero(codes)[-MAX_SPANS:]
        start, threads = spans.start_ns[rows], spans.column("thread")[rows]
        self._batches.append(
            np.stack([codes[rows], threads, start, start + spans.duration_ns[rows]])
        )
        self._count += len(rows)
        while self._count > MAX_SPANS or len(self._batches) > MAX_BATCHES:
            self._count -= self._batches.popleft().shape[1]

    def seconds_a_step(self) -> dict[str, float]:
        """The mean of the last steps, each with what came before it. It takes two."""
        code, thread, start, end = np.hstack([np.empty((4, 0), np.int64), *self._batches])
        ends = np.sort(end[code == _STEP])[-STEPS - 1 :]
        if len(ends) < 2:
            return {}
        is_own = thread == thread[code == _STEP][-1]
        start, end = start.clip(ends[0], ends[-1]), end.clip(ends[0], ends[-1])
        found, covered = {}, 0
        for number, name in enumerate(PATTERNS, 1):
            rows = is_own & (code <= number)
            before, covered = covered, _covered(start[rows], end[rows])
            found[name] = covered - before
        found[OTHER] = int(ends[-1] - ends[0]) - covered
        return {name: ns / (len(ends) - 1) / 1e9 for name, ns in found.items()}


def _covered(start: Column, end: Column) -> int:
    order = np.argsort(start)
    start, reach = start[order], np.maximum.accumulate(end[order])
    return int((reach - np.maximum(start, np.append(start[:1], reach[:-1]))).clip(0).sum())
