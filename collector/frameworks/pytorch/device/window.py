"""One window: a stretch of time in which Kineto runs, from its start to handing over its tasks."""

import threading
from collections.abc import Callable
from time import monotonic_ns
from typing import TypeVar

import numpy as np

from collector.client.instrument import Instrument, complete, give_to_the_job, let_through
from collector.frameworks.pytorch.device import kineto_events, kineto_session
from collector.frameworks.pytorch.device.accelerator import Accelerator
from collector.frameworks.pytorch.device.coverage import Covered, HostStep, cover
from collector.frameworks.pytorch.device.kineto_events import Seen
from collector.frameworks.pytorch.operators.observer import Observer
from collector.vocabulary.kinds import NONE
from collector.vocabulary.labels import Meaning
from collector.vocabulary.names import FULL_QUEUE, LOST_KERNELS, OWN_SAMPLING, OWN_WAIT

T = TypeVar("T")


class DeviceError(Exception):
    """Our wait for the device met an error of the job's, which has been reported."""


class Window:
    """The recording of kernels over some steps. Only the thread that opens it can close it.

    In a *sample*, a step is kept only if it shows the job as it runs when left alone.
    """

    def __init__(
        self,
        instrument: Instrument,
        observer: Observer,
        accelerator: Accelerator | None,
        *,
        is_sample: bool,
    ) -> None:
        self.accelerator = accelerator
        self.is_sample = is_sample
        self.owner = threading.get_ident()
        self.options = instrument.options
        self.steps: list[HostStep] = []
        self._instrument = instrument
        self._observer = observer
        self._backlog_ns = 0

    def open(self, backlog_ns: int) -> None:
        """`backlog_ns` is of a wait of ours that has just emptied the queue. Raises DeviceError."""
        self._backlog_ns = backlog_ns + self._wait()
        self._as_own_span(OWN_SAMPLING, self._start_kineto)
        self.begin_step()

    def begin_step(self) -> None:
        self.steps.append(HostStep(self._instrument.steps.current, monotonic_ns()))

    def close(self, *, waits: bool, keeps_cut_step: bool) -> int:
        """Hands over what it has seen, and returns how long it waited. Raises DeviceError."""
        closed_ns = monotonic_ns()
        waited_ns = self._wait() if waits else 0
        self._as_own_span(OWN_SAMPLING, lambda: self._hand_over(closed_ns, keeps_cut_step))
        return waited_ns

    def abandon(self) -> None:
        """Leaves Kineto off, whatever was cut short. It may be called again."""
        self._observer.log_operators(False)
        kineto_session.abandon()

    def _start_kineto(self) -> None:
        kineto_session.start(None if self.accelerator is None else self.accelerator.name)
        self._observer.log_operators(True)

    def _wait(self) -> int:
        if (accelerator := self.accelerator) is None:
            return 0
        began_ns = monotonic_ns()
        try:
            self._as_own_span(OWN_WAIT, accelerator.wait)
        except Exception as error:
            let_through(error)
            self._instrument.process.report(error)
            if not _fails_again(accelerator):
                give_to_the_job(error)  # its next call would have had it, and now will not
            raise DeviceError from None
        return monotonic_ns() - began_ns

    def _as_own_span(self, name: str, work: Callable[[], T]) -> T:
        spans = self._instrument.spans
        span = spans.new()
        try:
            if self._instrument.is_recording:
                spans.begin(span, Meaning(name, "range"), is_leaf=True)
            return work()
        finally:
            complete(spans.end, span)

    def _hand_over(self, closed_ns: int, keeps_cut_step: bool) -> None:
        instrument = self._instrument
        offset_ns = instrument.process.epoch_offset_ns()
        seen = kineto_events.read_events(
            kineto_session.stop(), offset_ns, self._observer.logged_span
        )
        self._observer.log_operators(False)
        if instrument.options != self.options:
            return  # the service would judge its tasks by other options, and leave the time bare
        covered = self._worth_keeping(
            cover(self.steps, seen, self._backlog_ns, closed_ns), keeps_cut_step
        )
        self._send_tasks(seen, covered)
        if covered:
            instrument.add_rows(
                "windows",
                time_ns=[each.start_ns for each in covered],
                step=[None if each.step == NONE else each.step for each in covered],
                duration_ns=[_known_ns(each) for each in covered],
            )
        if len(seen.lost_ns):
            instrument.add_fact(LOST_KERNELS, str(len(seen.lost_ns)))

    def _worth_keeping(self, covered: list[Covered], keeps_cut_step: bool) -> list[Covered]:
        last = self.steps[-1]
        if last.end_ns is None and last.step != NONE:
            is_of_use = covered[-1].is_own.any() and (keeps_cut_step or not self.is_sample)
            covered = covered if is_of_use else covered[:-1]
        if self.is_sample and len(covered) > 1:
            return covered[1:]  # the first began with an empty queue, and only leads in
        return covered

    def _send_tasks(self, seen: Seen, covered: list[Covered]) -> None:
        spans, tasks = self._instrument.spans, seen.tasks
        step = np.full(len(tasks.labels), NONE)
        is_kept = np.full(len(step), not self.is_sample)
        for each in covered:
            step[each.is_own] = each.step
            is_kept |= each.is_own
        tasks.columns["step"] = step
        spans.add(*tasks.select(is_kept))
        if seen.queue_waits:
            start_ns, duration_ns = np.array(seen.queue_waits).T
            began = np.searchsorted([each.start_ns for each in self.steps], start_ns, "right")
            step = np.array([each.step for each in self.steps])[np.maximum(began - 1, 0)]
            columns = {"start_ns": start_ns, "duration_ns": duration_ns, "step": step}
            spans.add([Meaning(FULL_QUEUE, "api")] * len(step), columns)


def _known_ns(covered: Covered) -> int:
    """With a kernel missing, what looks idle may not be. The row then says only that we looked."""
    return covered.end_ns - covered.start_ns if covered.has_every_kernel else 0


def _fails_again(accelerator: Accelerator) -> bool:
    """Most errors of a device stick, and every later call raises them."""
    try:
        accelerator.wait()
    except Exception as error:
        let_through(error)
        return True
    return False
