"""Decides whether a process is hung, from what it records and from its file of stacks.

A process makes progress while spans start or end. If it has steps or collectives, only the thread
that runs them counts: a thread that sends metrics goes on while the training is stuck.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from collector.nodes import Context, Spans
from collector.vocabulary.names import GARBAGE_COLLECTION

from . import stack_text
from .recent_work import Described

BUSY_PATIENCE = 3  # timeouts, for a thread that computes in Python outside every span
LEAST_EXIT_S = 3.0  # a healthy exit with torch loaded takes a second or two


class Stall(NamedTuple):
    """A time without progress that is long enough to report."""

    seconds: float
    thread: int | None  # the one that is stuck, if the others are known not to matter
    is_busy: bool  # it computes in Python, so it may only be slow
    waits_for_the_busy: bool  # the same holds for the processes that it waits for
    is_in_a_span: bool
    others_work: bool
    is_exiting: bool
    may_wait_for_threads: bool  # for those that work, though its stack does not say so

    @property
    def may_be_slow(self) -> bool:
        """Readers leave the report of such a stall out once it has gone on."""
        computes = self.is_busy or self.waits_for_the_busy
        return (computes and not self.is_in_a_span) or self.may_wait_for_threads


class Watch:
    """One process's progress. Times are on its own clock."""

    def __init__(self, context: Context) -> None:
        self.progress_ns = context.client.now_ns()
        self.latest_start_ns = 0  # of a finished span that counts as progress
        self.stacks = ""  # the latest text that was whole
        self.pid = context.client.pid
        self._has_busy_workers = False  # it waits for processes that compute in Python
        self._now_ns = context.client.now_ns
        self._main_thread: int | None = None  # the one that runs the steps or the collectives
        self._idle_ns = 0  # when it last waited for a request or a task
        self._excused_ns = 0  # when the ranks that it waits for were last seen at work
        self._others_ns = 0  # the other threads' latest progress
        self._signs = stack_text.Signs()
        self._busy_at_ns: dict[int, int] = {}  # when each thread was last told to be busy
        derive = context.labels.derive
        self._leads = derive(lambda n: n.kind == "step" or n.name.startswith("c10d::"), bool)
        # A job that is stuck in a loop of its own still collects garbage.
        self._is_work = derive(lambda label: label.name != GARBAGE_COLLECTION, bool)

    def note_progress(self) -> None:
        self.progress_ns = self._now_ns()

    def add_spans(self, spans: Spans) -> None:
        """Takes finished spans."""
        self._find_main_thread(spans)
        is_work = self._is_work[spans.label]
        counts = is_work & self._counts(spans.column("thread"))
        if counts.any():
            starts = spans.start_ns if counts.all() else spans.start_ns[counts]
            self.latest_start_ns = max(self.latest_start_ns, int(starts.max()))
            self.note_progress()
        elif is_work.any():
            self._others_ns = self._now_ns()

    def add_stacks(self, text: str) -> None:
        if not stack_text.is_whole(text):
            return
        before, self.stacks, self._signs = self._signs, text, stack_text.signs(text)
        if busy := self._signs.busy_threads:
            self._busy_at_ns = dict.fromkeys(busy, self._now_ns())
        if self._signs.is_exiting and not before.is_exiting:
            self._main_thread = self.pid  # the process's first thread runs the exit handlers
            self.note_progress()
        elif self._signs.unrecorded != before.unrecorded and not self._signs.is_exiting:
            self.note_progress()

    @property
    def waits_for_processes(self) -> bool:
        thread = self._main_thread or self.pid
        is_in_waitpid = thread in self._signs.waiting_for_children
        return is_in_waitpid or stack_text.waits_for_processes(self._own_frames(thread))

    def is_at_work(self, timeout_s: float) -> bool:
        """Whether it makes progress, or computes and is not yet overdue."""
        patience_s = timeout_s * (BUSY_PATIENCE if self.computes(timeout_s) else 1)
        return self._now_ns() - self.progress_ns < patience_s * 1e9

    def computes(self, timeout_s: float) -> bool:
        return self._is_busy(self._main_thread, timeout_s) or self._has_busy_workers

    def excuse(self) -> None:
        """For a moment, which covers the time that the end of its wait takes to be told."""
        self._excused_ns = self._now_ns()

    def add_workers(self, workers: Iterable["Watch"]) -> None:
        """While it waits for other processes, their progress is its own."""
        self._has_busy_workers = False
        if self.waits_for_processes:
            self._has_busy_workers = self._signs.has_busy_children
            for worker in workers:
                self.progress_ns = max(self.progress_ns, worker.progress_ns)
                self._has_busy_workers |= bool(worker._signs.busy_threads)

    def add_open_spans(self, spans: Spans) -> None:
        self._find_main_thread(spans)
        work = spans.select(self._is_work[spans.label])
        counts = self._counts(work.column("thread"))
        self.progress_ns = int(work.start_ns[counts].max(initial=self.progress_ns))
        self._others_ns = int(work.start_ns[~counts].max(initial=self._others_ns))

    def stall(self, open_spans: list[Described], timeout_s: float, has_loop: bool) -> Stall | None:
        """`has_loop`: it is known to run steps or collectives, so that a rest is no idle time."""
        inside = {span["thread"] for span in open_spans if span["name"] != GARBAGE_COLLECTION}
        thread = self._main_thread if self._is_on_its_own(inside) else None
        if thread is None:
            self.progress_ns = max(self.progress_ns, self._others_ns)
        if stack_text.waits_for_a_cell(self._own_frames(self._main_thread or self.pid)):
            self.note_progress()
        now_ns, signs = self._now_ns(), self._signs
        if not inside and self._is_idle():
            self._idle_ns = now_ns
        if not (inside or has_loop or signs.is_exiting):
            return None  # a server that waits for requests, say
        if now_ns - self._excused_ns < timeout_s / 2 * 1e9:
            return None
        is_busy = self._is_busy(thread, timeout_s)
        is_in_a_span = bool(inside) if thread is None else thread in inside
        seconds = (now_ns - max(self.progress_ns, self._idle_ns)) / 1e9
        is_patient = (is_busy or self._has_busy_workers) and not is_in_a_span
        patience_s = timeout_s * (BUSY_PATIENCE if is_patient else 1)
        if seconds < patience_s or (signs.is_exiting and seconds < LEAST_EXIT_S):
            return None
        others_work = now_ns - self._others_ns < timeout_s * 1e9
        is_waiting = thread is not None and stack_text.waits_on_a_condition(
            self._own_frames(thread)
        )
        return Stall(
            seconds=seconds,
            thread=thread,
            is_busy=is_busy,
            waits_for_the_busy=self._has_busy_workers,
            is_in_a_span=is_in_a_span,
            others_work=others_work,
            is_exiting=signs.is_exiting,
            may_wait_for_threads=others_work and is_waiting and not is_in_a_span,
        )

    def _is_busy(self, thread: int | None, timeout_s: float) -> bool:
        """One sample can miss a busy thread, as on a machine that gives it no core for a moment."""
        since_ns = self._now_ns() - timeout_s / 2 * 1e9
        busy = [each for each, ns in self._busy_at_ns.items() if ns > since_ns]
        return bool(busy) if thread is None else thread in busy

    def _is_idle(self) -> bool:
        """A server on a side thread, as for metrics, says nothing of the thread that trains."""
        stacks = {each["thread"]: each["frames"] for each in stack_text.stacks(self.stacks)}
        own = stacks.pop(self._main_thread or self.pid, None) or stacks.pop(self.pid, [])
        if stack_text.is_idle(own):
            return True
        joins = stack_text.waits_for_threads(own)
        return bool(stacks) and joins and all(map(stack_text.is_idle, stacks.values()))

    def _find_main_thread(self, spans: Spans) -> None:
        threads = spans.column("thread")[self._leads[spans.label]]
        if len(threads) and threads[-1] >= 0 and not self._signs.is_exiting:
            self._main_thread = int(threads[-1])

    def _counts(self, threads: "np.ndarray") -> "np.ndarray":
        """Which of these threads' spans are progress. A device's have no thread."""
        if self._main_thread is None:
            return np.ones(len(threads), bool)
        counts: np.ndarray = (threads == self._main_thread) | (threads < 0)
        return counts

    def _is_on_its_own(self, inside: set[int]) -> bool:
        """Whether the main thread is alive, and not waiting for the work of other threads."""
        if self._main_thread is None:
            return False
        if not stack_text.stacks(self.stacks):
            return self._main_thread in inside
        frames = self._own_frames(self._main_thread)
        return bool(frames) and not stack_text.waits_for_threads(frames)

    def _own_frames(self, thread: int) -> list[str]:
        stacks = stack_text.stacks(self.stacks)
        return next((each["frames"] for each in stacks if each["thread"] == thread), [])
