"""Collects device kernels through Kineto, a step or a short window at a time.

Kineto keeps all that it sees until it stops, and slows the job while it runs. So each window is
handed over and freed, and windows are spaced to keep their cost to a small share of the job's time.
"""

import os
import threading
from time import monotonic_ns
from typing import Any

import torch

from collector.client.instrument import (
    Instrument,
    complete,
    ignoring,
    let_through,
)
from collector.frameworks.pytorch.device import kineto_events
from collector.frameworks.pytorch.device.accelerator import accelerator_in_use
from collector.frameworks.pytorch.hooks import safely
from collector.vocabulary.kinds import DEVICE_KINDS, NONE

COST_SHARE = 0.03
ALLOWANCE_NS = 1_000_000_000  # so that a short job is seen whole
SHORT_WINDOW_NS = 200_000_000  # outside steps
LONGEST_WINDOW_NS = 10_000_000_000  # a longer step is cut, to bound Kineto's memory
_SLOWDOWN = 0.5  # the part of a window's length that is taken to be Kineto's doing


class DeviceWindows:
    """Opens and closes the windows of time in which Kineto collects kernels.

    Its methods are called on the job's threads, where no operator is running.
    """

    def __init__(self, instrument: Instrument) -> None:
        self.is_busy = False  # in Kineto's own start or stop
        self.job_profiles = False
        self._instrument = instrument
        self._profile: Any = None
        self._owner = 0
        self._step = NONE
        self._start_ns = 0
        self._due_ns = monotonic_ns() - int(ALLOWANCE_NS / COST_SHARE)
        self._has_failed = False
        self._lock = threading.RLock()
        instrument.steps.on_begin(lambda: safely(self.open))
        instrument.steps.on_end(lambda: self._profile and safely(self.close))

    @property
    def is_open(self) -> bool:
        return self._profile is not None

    def before_call(self) -> None:
        """An outermost module is about to run. Steps have windows of their own."""
        instrument = self._instrument
        if self._profile is not None:
            longest = SHORT_WINDOW_NS if self._step == NONE else LONGEST_WINDOW_NS
            if monotonic_ns() - self._start_ns < longest and instrument.is_recording:
                return
            self.close()
        elif instrument.steps.current != NONE and instrument.steps.current != self._step:
            return  # this step was passed over, and half of it would mislead
        self.open()

    def after_call(self) -> None:
        # Only the thread that opened a window can close it, and another may never come back.
        if self._step == NONE and threading.current_thread() is not threading.main_thread():
            self.close()

    def open(self) -> None:
        if self._profile is not None or not self._is_wanted():
            return
        accelerator = accelerator_in_use()
        device = None if accelerator is None else accelerator[0]
        if device == "npu":
            self._give_up("Ascend's kernels cannot be collected live. Import torch_npu's trace.")
        elif _can_switch(device):
            with self._lock:
                if self._profile is None and not self.is_busy:
                    self._start(device)

    def _start(self, device: str | None) -> None:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # else it writes to the job's stderr
        was_profiling = torch.autograd._profiler_enabled()
        try:
            self.is_busy = True
            profile = torch.autograd.profiler.profile(
                use_device=device, use_kineto=True, record_shapes=True
            )
            profile.__enter__()
            self._owner, self._step = threading.get_ident(), self._instrument.steps.current
            self._start_ns = monotonic_ns()
            self._profile = profile
        except BaseException as error:
            if not was_profiling:
                complete(_stop_kineto)
            self._fail(error)
        finally:
            self.is_busy = False

    def close(self) -> None:
        profile, instrument = self._profile, self._instrument
        if profile is None or self._owner != threading.get_ident():
            return
        if not _can_switch(profile.use_device):
            return
        ending_ns = monotonic_ns()
        try:
            self._profile, self.is_busy = None, True
            profile.__exit__(None, None, None)  # waits for the device
            events, offset = profile.kineto_results.events(), instrument.process.epoch_offset_ns()
            tasks = kineto_events.device_tasks(events, self._step, offset)
        except BaseException as error:
            complete(_stop_kineto)
            self._fail(error)
            return
        finally:
            self.is_busy = False
        end_ns = ending_ns
        if tasks is not None:
            instrument.spans.add(tasks.labels, tasks.columns)
            end_ns = max(end_ns, tasks.end_ns)
        step = None if self._step == NONE else self._step
        instrument.add_row(
            "windows", time_ns=self._start_ns, step=step, duration_ns=end_ns - self._start_ns
        )
        cost_ns = monotonic_ns() - ending_ns + _SLOWDOWN * (ending_ns - self._start_ns)
        saved_up_ns = ending_ns - int(ALLOWANCE_NS / COST_SHARE)
        self._due_ns = max(self._due_ns, saved_up_ns) + int(cost_ns / COST_SHARE)

    def _is_wanted(self) -> bool:
        instrument, options = self._instrument, self._instrument.options
        if options.device_kernels == "off" or self.job_profiles or self._has_failed:
            return False
        if instrument.process.is_helper or not instrument.is_recording_launches:
            return False
        if instrument.spans.kinds.isdisjoint((*DEVICE_KINDS, "communication")):
            return False
        if options.device_kernels == "on":
            return True
        # Who names steps or launches wants those, and not a sample of them.
        is_asked_for = options.steps or options.num_steps or options.launch_count
        return bool(is_asked_for or monotonic_ns() >= self._due_ns) and bool(accelerator_in_use())

    def _fail(self, error: BaseException) -> None:
        let_through(error)
        self._give_up(f"device kernels are not collected: Kineto failed ({error!r:.200}).")

    def _give_up(self, text: str) -> None:
        self._has_failed = True
        self._instrument.note(text)


def _stop_kineto() -> None:
    """For a window whose start or end was cut short. What it held is not handed over."""
    with ignoring(RuntimeError):
        if torch.autograd._profiler_enabled():
            torch.autograd._disable_profiler()
    torch.autograd.profiler._run_on_profiler_stop()


def _can_switch(device: str | None) -> bool:
    """Not in a backward pass, which restores the profiler's state, nor in a graph's capture."""
    if torch._C._current_graph_task_id() != -1:
        return False
    return device != "cuda" or not torch.cuda.is_current_stream_capturing()
