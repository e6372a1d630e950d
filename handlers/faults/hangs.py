"""Decides whether a process is hung, from what it records and from its file of stacks.

A process makes progress while spans start or end. If it has steps or collectives, only the thread
that runs them counts: a thread that sends metrics goes on while the training is stuck.

While that thread waits for other threads or processes, the progress of those is its own. Where it
is not known which they are, they are a pool's workers, and those whose work began with the wait.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from collector.nodes import Context, Spans
from collector.vocabulary.names import GARBAGE_COLLECTION

from . import stack_text
from .recent_work import Described
from .streaks import Streaks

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
    may_wait_for_others: bool  # for threads or children that work, though its stack does not say so

    @property
    def may_be_slow(self) -> bool:
        """Readers leave the report of such a stall out once it has gone on."""
        computes = self.is_busy or self.waits_for_the_busy
        return (computes and not self.is_in_a_span) or self.may_wait_for_others


class Watch:
    """One process's progress. Times are on its own clock."""

    def __init__(self, context: Context, parents: tuple[int, ...]) -> None:
        self.progress_ns = context.client.now_ns()
        self._own_ns = self.progress_ns  # the same, without that of those it waits for
        self._parents = parents
        self.latest_start_ns = 0  # of a finished span that counts as progress
        self.stacks = ""  # the latest text that was whole
        self.pid = context.client.pid
        self._has_busy_workers = False  # it waits for processes that compute in Python
        self._now_ns = context.client.now_ns
        self._main_thread: int | None = None  # the one that runs the steps or the collectives
        self._idle_ns = 0  # when it last waited for a request or a task
        self._excused_ns = 0  # when the ranks that it waits for were last seen at work
        self._others_ns: dict[int, int] = {}  # each other thread's latest progress
        self._of_threads, self._of_workers = Streaks(), Streaks()
        self._may_wait_for_workers = False  # for some whose progress does not count
        self._new_workers_work = False
        self._frames: dict[int, list[str]] | None = None  # of `stacks`, once they are read
        self._signs = stack_text.Signs()
        self._busy_at_ns: dict[int, int] = {}  # when each thread was last told to be busy
        derive = context.labels.derive
        self._leads = derive(lambda n: n.kind == "step" or n.name.startswith("c10d::"), bool)
        # A job that is stuck in a loop of its own still collects garbage.
        self._is_work = derive(lambda label: label.name != GARBAGE_COLLECTION, bool)

    def note_progress(self) -> None:
        self.progress_ns = self._own_ns = self._now_ns()

    def add_spans(self, spans: Spans) -> None:
        """Takes finished spans."""
        self._find_main_thread(spans)
        is_work = self._is_work[spans.label]
        counts = is_work & self._counts(spans.column("thread"))
        if counts.any():
            starts = spans.start_ns if counts.all() else spans.start_ns[counts]
            self.latest_start_ns = max(self.latest_start_ns, int(starts.max()))
            self.note_progress()
        if (is_others := is_work & ~counts).any():
            threads = np.unique(spans.column("thread")[is_others]).tolist()
            self._others_ns |= dict.fromkeys(threads, self._now_ns())

    def add_stacks(self, text: str) -> None:
        if not stack_text.is_whole(text):
            return
        before, self.stacks, self._signs = self._signs, text, stack_text.signs(text)
        self._frames = None
        if busy := self._signs.busy_threads:
            self._busy_at_ns = dict.fromkeys(busy, self._now_ns())
        if self._signs.is_exiting and not before.is_exiting:
            self._main_thread = self.pid  # the process's first thread runs the exit handlers
            self.note_progress()
        elif self._signs.unrecorded != before.unrecorded and not self._signs.is_exiting:
            # That count is of all threads, and one that sits in a wait has added nothing to it.
            child = self._awaited_child
            if child is None or child != before.awaited_children.get(self._main_thread or self.pid):
                self.note_progress()

    @property
    def _awaited_child(self) -> int | None:
        return self._signs.awaited_children.get(self._main_thread or self.pid)

    @property
    def waits_for_processes(self) -> bool:
        thread = self._main_thread or self.pid
        is_in_waitpid = thread in self._signs.waiting_for_children or bool(self._awaited_child)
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

    def awaited_among(self, workers: Iterable["Watch"]) -> list["Watch"]:
        """The child that it waits for, with its descendants. All, if that is not known."""
        child = self._awaited_child
        return [each for each in workers if child is None or child in (each.pid, *each._parents)]

    def add_workers(self, descendants: Iterable["Watch"], timeout_s: float) -> None:
        """While it waits for other processes, their progress is its own."""
        workers, since_ns = list(descendants), self._now_ns() - timeout_s * 1e9
        self._of_workers.update({each.pid: each.progress_ns for each in workers}, timeout_s)
        at_work = [n for n in workers if n.progress_ns > since_ns or n._signs.busy_threads]
        new = [each for each in workers if self._of_workers.is_new(each.pid, self._own_ns)]
        self._new_workers_work = any(each in new for each in at_work)
        self._has_busy_workers = self._may_wait_for_workers = False
        if not self.waits_for_processes:
            return
        awaited = self.awaited_among(workers) if self._awaited_child else []
        if not self._awaited_child or any(each._waits_in_turn(since_ns) for each in awaited):
            awaited += new + [n for n in workers if stack_text.serves_a_pool(n._own_frames(n.pid))]
            self._may_wait_for_workers = bool(at_work)
        self._has_busy_workers = self._signs.has_busy_children
        for worker in awaited:
            self.progress_ns = max(self.progress_ns, worker.progress_ns, worker._excused_ns)
            self._has_busy_workers |= bool(worker._signs.busy_threads)

    def _waits_in_turn(self, since_ns: float) -> bool:
        """For what may be a sibling's work: in a queue, or in a collective."""
        frames = self._own_frames(self._main_thread or self.pid)
        is_in_a_collective = self._excused_ns > since_ns or stack_text.is_in_a_collective(frames)
        return is_in_a_collective or stack_text.waits_for_anybody(frames)

    def add_open_spans(self, spans: Spans) -> None:
        self._find_main_thread(spans)
        work = spans.select(self._is_work[spans.label])
        threads = work.column("thread")
        counts = self._counts(threads)
        self._own_ns = int(work.start_ns[counts].max(initial=self._own_ns))
        self.progress_ns = max(self.progress_ns, self._own_ns)
        for thread, ns in zip(threads[~counts].tolist(), work.start_ns[~counts], strict=True):
            self._others_ns[thread] = max(self._others_ns.get(thread, 0), int(ns))

    def stall(self, open_spans: list[Described], timeout_s: float, has_loop: bool) -> Stall | None:
        """`has_loop`: it is known to run steps or collectives, so that a rest is no idle time."""
        inside = {span["thread"] for span in open_spans if span["name"] != GARBAGE_COLLECTION}
        thread = self._main_thread if self._is_on_its_own(inside) else None
        others_work, may_wait_for_threads = self._add_threads(thread is None, timeout_s)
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
        is_waiting = thread is not None and stack_text.waits_on_a_condition(
            self._own_frames(thread)
        )
        may_wait_for_threads |= others_work and is_waiting and not is_in_a_span
        # A loop that polls a child and sleeps has no telling stack.
        is_in_its_own_code = all(n["kind"] in ("step", "range") for n in open_spans)
        may_poll = self._new_workers_work and is_in_its_own_code and not self.waits_for_processes
        return Stall(
            seconds=seconds,
            thread=thread,
            is_busy=is_busy,
            waits_for_the_busy=self._has_busy_workers,
            is_in_a_span=is_in_a_span,
            others_work=others_work,
            is_exiting=signs.is_exiting,
            may_wait_for_others=may_wait_for_threads or self._may_wait_for_workers or may_poll,
        )

    def _add_threads(self, is_waiting: bool, timeout_s: float) -> tuple[bool, bool]:
        """Returns whether others work, and whether it may wait for some that do not count."""
        self._of_threads.update(latest := self._others_ns, timeout_s)
        since_ns = self._now_ns() - timeout_s * 1e9
        self._others_ns = {thread: ns for thread, ns in latest.items() if ns > since_ns}
        if not is_waiting:
            return bool(self._others_ns), False
        main = self._main_thread or self.pid
        joined = self._signs.joined_threads.get(main, ())
        is_known = bool(joined) and not any(
            stack_text.waits_for_anybody(self._own_frames(each)) for each in joined
        )
        is_alive = self._main_thread is not None and bool(self._own_frames(main))

        def counts(thread: int) -> bool:
            if thread in joined or not is_alive:
                return True
            # One with no stack, such as autograd's, works only when it is told to.
            frames = self._own_frames(thread)
            is_told = not frames or stack_text.serves_a_pool(frames)
            return not is_known and (is_told or self._of_threads.is_new(thread, self._own_ns))

        self.progress_ns = max([self.progress_ns, *(ns for n, ns in latest.items() if counts(n))])
        return bool(self._others_ns), bool(self._others_ns) and not is_known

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
        if self._frames is None:
            self._frames = {n["thread"]: n["frames"] for n in stack_text.stacks(self.stacks)[::-1]}
        return self._frames.get(thread, [])
