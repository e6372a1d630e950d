"""One window: an interval of time in which Kineto runs, from its start to handing over its tasks.

A thread of ours runs Kineto, waits for the device, and reads the events. The job only says when.
"""

from collections.abc import Callable
from time import monotonic_ns
from typing import Any

import numpy as np

from collector.client.instrument import Flag, Instrument, start_thread
from collector.frameworks.pytorch.device import kineto_events, kineto_session
from collector.frameworks.pytorch.device.accelerator import Accelerator
from collector.frameworks.pytorch.device.caller_log import CallerLog
from collector.frameworks.pytorch.device.compiled_kernels import name_compiled_kernels
from collector.frameworks.pytorch.device.coverage import Covered, HostStep, cover
from collector.frameworks.pytorch.device.kineto_events import Batch, Numbers, Seen
from collector.frameworks.pytorch.device.records import STACK_SAMPLE
from collector.frameworks.pytorch.hooks import safely
from collector.vocabulary.kinds import NONE
from collector.vocabulary.names import KINETO, LOST_KERNELS

POLL_INTERVAL_S = 0.02
MOST_SAMPLES = 400_000  # about ten seconds of them
_START_TIMEOUT_S = 60.0
_NO_LINE = (
    "some kernels that no operator launched have no line, as no sample met their launch. On an "
    "NVIDIA GPU, --device-kernels cupti gives each its line."
)


class Window:
    """The recording of kernels over some steps.

    In a *sample*, the first step only leads in. With `watches`, stacks are taken very often, so
    that launches which no operator makes get their lines.
    """

    def __init__(
        self,
        instrument: Instrument,
        log: CallerLog,
        accelerator: Accelerator,
        *,
        is_sample: bool,
        watches: bool,
    ) -> None:
        self.accelerator = accelerator
        self.is_sample = is_sample
        self.options = instrument.options
        self.steps: list[HostStep] = []
        self.ended = Flag()  # Kineto is off, and all is handed over
        self.failure: str | None = None
        self.jobs_error: Exception | None = None  # that only our wait has seen
        self.has_bare_launches = False
        self.closed_ns = 0
        self._instrument = instrument
        self._log = log
        self._samples, self._sample_count = (
            np.empty(MOST_SAMPLES if watches else 0, STACK_SAMPLE),
            0,
        )
        self._backlog_ns = 0
        self._has_started, self._is_closed = Flag(), Flag()
        self._has_a_thread = self._keeps_cut_step = False
        self._waits = True

    def open(self, backlog_ns: int, on_poll: Callable[[], None]) -> None:
        """`backlog_ns` is of a wait of ours that has just emptied the device's queue.

        `on_poll` is called on the window's thread, many times a second.
        """
        self._backlog_ns, began_ns = backlog_ns, monotonic_ns()
        settings = kineto_session.prepare(self.accelerator.name)
        name_compiled_kernels(is_on=True)
        self._log.start()
        self.begin_step()
        start_thread("window", self._run, settings, began_ns, on_poll)
        self._has_started.wait(_START_TIMEOUT_S)
        self.steps[0].start_ns = monotonic_ns()

    def begin_step(self) -> None:
        self.steps.append(HostStep(self._instrument.steps.current, monotonic_ns()))

    def close(self, *, waits: bool = True, keeps_cut_step: bool = False) -> None:
        """It returns at once, and may be called again. `waits` is for the window's thread."""
        if not self._is_closed.is_set:
            self.closed_ns, self._waits = monotonic_ns(), waits
            self._keeps_cut_step = keeps_cut_step
            self._log.stop()
            name_compiled_kernels(is_on=False)
            self._is_closed.set()
        if not self._has_a_thread:
            self.ended.set()

    def _run(self, settings: Any, began_ns: int, on_poll: Callable[[], None]) -> None:
        self._has_a_thread = True
        if self._is_closed.is_set:  # its opening was interrupted
            return self.ended.set()
        try:
            kineto_session.start(settings)
            self._has_started.set()
            if not self.is_sample:  # its first step counts, from when earlier kernels have ended
                self._backlog_ns += self._wait_for_the_device()
            while not self._is_closed.is_set:
                self._poll()
                safely(on_poll)
            if self._waits and self.failure is None:
                self._wait_for_the_device()
            self._hand_over()
        except Exception as error:
            self.failure = self.failure or f"Kineto failed ({error!r:.200})"
        finally:
            self.close()
            kineto_session.abandon()
            traced = {"time_ns": began_ns, "duration_ns": monotonic_ns() - began_ns}
            self._instrument.add_row("traced", **traced, tracer=KINETO)
            self._has_started.set()
            self.ended.set()

    def _poll(self) -> None:
        if len(free := self._samples[self._sample_count :]):
            self._sample_count += self._log.watch(free, POLL_INTERVAL_S)
        else:
            self._is_closed.wait(POLL_INTERVAL_S)

    def _wait_for_the_device(self) -> int:
        """Returns how long that took. An error that it meets is the job's, and ends the window."""
        began_ns = monotonic_ns()
        try:
            self.accelerator.wait()
        except Exception as error:
            self.failure = "the device has an error"
            self._instrument.process.report(error)
            if not _fails_again(self.accelerator):
                self.jobs_error = error  # its next call would have had it, and now will not
            raise
        return monotonic_ns() - began_ns

    def _hand_over(self) -> None:
        instrument, trace = self._instrument, self._log.stop_kineto()
        offset_ns, samples = (
            instrument.process.epoch_offset_ns(),
            self._samples[: self._sample_count],
        )
        seen = kineto_events.read(trace, offset_ns, self._log, samples).before(self.closed_ns)
        self.has_bare_launches = bool(len(seen.calls.columns["label"]))
        if instrument.options != self.options:
            return  # the service would judge its tasks by other options, and leave the time bare
        covered = self._worth_keeping(cover(self.steps, seen, self._backlog_ns, self.closed_ns))
        self._send_spans(seen, covered)
        if covered:
            instrument.add_rows(
                "windows",
                time_ns=[each.start_ns for each in covered],
                step=[None if each.step == NONE else each.step for each in covered],
                duration_ns=[_known_ns(each) for each in covered],
            )
        if len(seen.lost_ns):
            instrument.add_fact(LOST_KERNELS, str(len(seen.lost_ns)))

    def _worth_keeping(self, covered: list[Covered]) -> list[Covered]:
        last = self.steps[-1]
        if last.end_ns is None and last.step != NONE:
            is_of_use = covered[-1].is_own.any() and (self._keeps_cut_step or not self.is_sample)
            covered = covered if is_of_use else covered[:-1]
        # Before a sample's first step, the device ran kernels that have no record.
        return covered[1:] if self.is_sample and len(covered) > 1 else covered

    def _send_spans(self, seen: Seen, covered: list[Covered]) -> None:
        spans, tasks, calls = self._instrument.spans, seen.tasks.columns, seen.calls.columns
        call = tasks.pop("call")
        step, is_kept = np.full(len(call), NONE), np.full(len(call), not self.is_sample)
        for each in covered:
            step[each.is_own] = each.step
            is_kept |= each.is_own
        calls["id"] = spans.new_ids(len(calls["label"]))
        parent = np.where(call == NONE, tasks["parent"], np.append(calls["id"], NONE)[call])
        tasks.update(step=step, parent=parent)
        is_launcher = np.isin(np.arange(len(calls["id"])), call[is_kept])
        for batch in (seen.calls.select(is_launcher), seen.queue_waits, seen.allocations):
            self._send(batch, step=self._steps_at(batch.columns["start_ns"]))
        self._send(seen.tasks.select(is_kept))
        if self.options.lines == "on" and (calls["site"][is_launcher] == NONE).any():
            self._instrument.note(_NO_LINE)

    def _send(self, batch: Batch, **more: Numbers) -> None:
        if len(batch.columns["label"]):
            self._instrument.spans.add(batch.labels, batch.columns | more)

    def _steps_at(self, times_ns: Numbers) -> Numbers:
        begun = np.searchsorted([each.start_ns for each in self.steps], times_ns, "right")
        return np.array([each.step for each in self.steps])[np.maximum(begun - 1, 0)]


def _known_ns(covered: Covered) -> int:
    """With a kernel missing, what looks idle may not be. The row then says only that we looked."""
    return covered.end_ns - covered.start_ns if covered.has_every_kernel else 0


def _fails_again(accelerator: Accelerator) -> bool:
    """Most errors of a device stick, and every later call raises them."""
    try:
        accelerator.wait()
    except Exception:
        return True
    return False
