"""Hands spans and events to the application. Publishing never waits for a subscriber."""

import collections
import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterable

from collector.protocol.packets import Spans
from collector.service.pipeline.events import Event, SpanBatch
from collector.service.pipeline.labels import LabelColumn, LabelTable
from collector.service.pipeline.run_figures import TROUBLES, RecentRuns

MAX_BACKLOG_BYTES = 32 << 20
MAX_EVENTS = 4096
PATIENCE_S = 10.0  # at shutdown, for all subscribers together
_SPAN_BYTES = 96
_BATCH_BYTES = 2048

_log = logging.getLogger("collector")


class Subscription:
    """One subscriber, with a thread and a bounded backlog of its own.

    `missed` counts the spans that it did not get: its backlog was full, its callback raised, or it
    was cancelled with batches still waiting.
    """

    def __init__(
        self,
        deliver: Callable[[SpanBatch], None],
        interrupt: Callable[[], None],
        kinds: frozenset[str] | None,
    ) -> None:
        self.missed = 0
        self._kinds = kinds
        self._deliver = deliver
        self._interrupt = interrupt
        self._backlog: collections.deque[SpanBatch] = collections.deque()
        self._backlog_bytes = 0
        self._changed = threading.Condition()
        self._is_open = True
        self._has_failed = False
        self._in_call: SpanBatch | None = None
        self._thread = threading.Thread(target=self._run, name="collector-subscriber", daemon=True)
        self._thread.start()

    def cancel(self) -> None:
        """Stops delivery. A call that has begun may finish."""
        with self._changed:
            self._is_open = False
            self.missed += sum(map(len, self._backlog))
            self._backlog.clear()
            self._changed.notify_all()

    def _offer(self, batch: SpanBatch) -> None:
        with self._changed:
            if not self._is_open:
                return
            if self._backlog_bytes >= MAX_BACKLOG_BYTES:
                self.missed += len(batch)
                return
            self._backlog.append(batch)
            self._backlog_bytes += _size_bytes(batch)
            self._changed.notify_all()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog or not self._is_open)
                if not self._backlog:
                    return
                batch = self._backlog.popleft()
                self._backlog_bytes -= _size_bytes(batch)
                self._in_call = batch
            failed = False
            try:
                self._deliver(batch)
            except BaseException:
                failed = True
                if not self._has_failed and self._in_call is not None:
                    _log.exception("a subscriber failed; what it misses is counted in .missed")
                self._has_failed = True
            with self._changed:
                if failed and self._in_call is not None:
                    self.missed += len(batch)
                self._in_call = None
                self._changed.notify_all()

    def _drain(self, deadline: float) -> None:
        """Delivers the backlog until `deadline`, and counts the rest as missed."""
        with self._changed:
            self._is_open = False
            self._changed.notify_all()
            self._changed.wait_for(
                lambda: not self._backlog and self._in_call is None, deadline - time.monotonic()
            )
        self._abort()
        self._thread.join(0.1)  # at once, unless a plain callback is stuck

    def _abort(self) -> None:
        self.cancel()
        with self._changed:
            in_call, self._in_call = self._in_call, None
            if in_call is not None:
                self.missed += len(in_call)
            self._changed.notify_all()
        if in_call is not None:
            self._interrupt()


def _size_bytes(batch: SpanBatch) -> int:
    return _BATCH_BYTES + _SPAN_BYTES * len(batch)


class Hub:
    """Everything that is published passes through here. Any thread may call it."""

    def __init__(self) -> None:
        self._subscriptions: list[Subscription] = []
        self._lock = threading.Lock()
        self._events: collections.deque[Event] = collections.deque(maxlen=MAX_EVENTS)
        self._event_count = 0
        self._wakers: list[Callable[[], None]] = []
        self.is_closed = False
        self.counts: collections.Counter[str] = collections.Counter()  # of events, by kind
        self.recent_runs = RecentRuns()
        self.has_listeners = False  # something has asked for events

    def add(self, subscription: Subscription) -> None:
        with self._lock:
            busy = [each for each in self._subscriptions if each._thread.is_alive()]
            self._subscriptions = [*busy, subscription]

    def publish_spans(self, spans: Spans, source: "SpanSource") -> None:
        for subscription in self._subscriptions:
            if subscription._is_open and (batch := source.batch(spans, subscription._kinds)):
                subscription._offer(batch)

    def publish(self, event: Event) -> None:
        with self._lock:
            self._events.append(event)
            self._event_count += 1
            self.counts[event.kind] += 1
        if event.kind in TROUBLES:
            self.recent_runs.note(event.run, trouble=event.kind)
        if event.kind in (*TROUBLES, "recovered"):
            _log.warning("run %r: rank %s: %s: %r", event.run, event.rank, event.kind, event.name)
        self._wake()

    def next_event(self, position: int, wake: Callable[[], None]) -> tuple[int, Event | None]:
        """The first kept event from `position`, and its own. With none, `wake` is called later."""
        with self._lock:
            oldest = self._event_count - len(self._events)
            position = max(position, oldest)
            if position < self._event_count:
                return position, self._events[position - oldest]
            if not self.is_closed:
                self._wakers.append(wake)
            return position, None

    def forget(self, wake: Callable[[], None]) -> None:
        with self._lock, contextlib.suppress(ValueError):
            self._wakers.remove(wake)

    def close(self) -> None:
        """Ends the events, and waits for the subscribers to take their backlogs."""
        with self._lock:
            self.is_closed = True
        self._wake()
        deadline = time.monotonic() + PATIENCE_S
        for subscription in self._subscriptions:
            subscription._drain(deadline)

    def abort(self) -> None:
        """Gives up on the subscribers' backlogs."""
        for subscription in self._subscriptions:
            subscription._abort()

    def _wake(self) -> None:
        with self._lock:
            wakers, self._wakers = self._wakers, []
        for wake in wakers:
            wake()


class SpanSource:
    """Makes subscribers' batches from one client's packets."""

    def __init__(self, labels: LabelTable, run: str, rank: int) -> None:
        self._labels = labels
        self._run = run
        self.rank = rank
        self._wanted: dict[frozenset[str], LabelColumn] = {}

    def batch(self, spans: Spans, kinds: Iterable[str] | None) -> SpanBatch:
        if kinds is not None:
            key = frozenset(kinds)
            if key not in self._wanted:
                self._wanted[key] = self._labels.derive(lambda label: label.kind in key, bool)
            spans = spans.select(self._wanted[key][spans.label])
        for column in spans.columns().values():
            column.flags.writeable = False  # subscribers share them
        return SpanBatch(spans, self._labels, run=self._run, rank=self.rank)
