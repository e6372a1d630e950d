"""What `collector run` does around its command: a service before it, and a summary after."""

import contextlib
import json
import os
import shlex
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from collector.capture.options import CaptureOptions
from collector.client.process import identity
from collector.errors import CollectorError, ServiceError
from collector.formats.oom_killer import KillerWatch
from collector.frameworks import launcher
from collector.protocol.transport.address import ADDRESS_VARIABLE
from collector.store import journal, layout, seal
from collector.text.messages import say, screen_width
from collector.text.printable import printable
from collector.text.progress import reading, waiting
from collector.text.redaction import retyped
from collector.workflows import child_process, cpu_speeds
from collector.workflows.destination import Request, at_running_service, look_up, wait_until_stored
from collector.workflows.plain_processes import PlainProcesses
from collector.workflows.private_service import PrivateService

if TYPE_CHECKING:
    from collector.store.reader import RunFolder

MAX_COMMAND_CHARS = 4096  # of one that a finding repeats


class RecordedJob:
    """One command under `collector run`.

    Making one starts or finds its service. Raises InputError, ServiceError or OSError.
    """

    def __init__(self, request: Request) -> None:
        self._invocation = identity.new_invocation()
        self.was_interrupted = False  # by Ctrl-C in the summary, whose threads still run
        self._pid = 0
        self._summed_up: list[RunFolder] = []
        self._killer = KillerWatch(os.getpid())  # the job starts in this process's cgroup
        self._killed_for_memory = ""
        self._service: PrivateService | None = None
        self._has_warned = False  # that the service at --address cannot be used
        if request.address is None:
            self._service = PrivateService(request)
            self._to = self._service.destination
        else:
            self._to = at_running_service(request)
            try:
                self._to = look_up(self._to, request)
            except ServiceError as error:
                say(f"{error} The job goes on.")
                self._has_warned = True
        if not self._has_warned:
            self._say_where()
        options = CaptureOptions.parse(request.capture)
        self._plain = PlainProcesses(self._to, json.dumps(self._invocation), options)
        if options.paused and not self._has_warned:
            say("recording is paused. In another shell: collector capture --num-steps 5")

    def run(self, command: Sequence[str]) -> int:
        """Its exit status, or minus its signal. Raises OSError only if it cannot start."""
        try:
            cpu_speeds.measure_once()
            status = child_process.run_job(
                command, self._environment(command), self._on_start, self._on_end, self._killer.poll
            )
        finally:
            with waiting("closing the run"):
                self._plain.close()
                self._leave_service()
        with _said_if_failing():
            if not self._has_warned:
                self._note_ending(status)
            if status < 0:
                say(f"the job was ended by {signal.strsignal(-status)} (signal {-status}).")
            if not self._has_warned:
                self._print_summary()
        return status

    def _say_where(self) -> None:
        host = f", on the host of {self._to.address}" if self._to.address.is_remote else ""
        with contextlib.suppress(OSError):  # a log that is full must not keep the job from running
            say(f"recording to {self._to.folder}{host}")

    def _environment(self, command: Sequence[str]) -> dict[str, str]:
        ours = {
            ADDRESS_VARIABLE: str(self._to.address),
            identity.RUN_VARIABLE: self._to.name,
            identity.CAPTURE_VARIABLE: json.dumps(self._to.capture),
            identity.INVOCATION_VARIABLE: json.dumps(self._invocation),
        }
        typed = printable(retyped(command))
        ours[identity.COMMAND_VARIABLE] = typed if len(typed) <= MAX_COMMAND_CHARS else ""
        if self._has_warned:
            ours[identity.WARNED_VARIABLE] = str(self._to.address)
        samples = self._plain.folder.path if self._plain.folder else None
        return os.environ | launcher.environment(samples) | ours

    def _on_start(self, pid: int) -> None:
        self._pid = pid
        self._plain.start()
        if self._service is not None:
            self._service.tell_of_job(pid)

    def _on_end(self, pid: int) -> None:
        self._killed_for_memory = self._killer.verdict()
        self._plain.close()
        self._has_warned = self._has_warned and not self._has_service_come()
        if not self._has_warned:
            wait_until_stored(self._to, pid)

    def _has_service_come(self) -> bool:
        with contextlib.suppress(CollectorError):
            self._to = look_up(self._to)
            return True
        return False

    def _leave_service(self) -> None:
        if self._service is None:
            if not self._has_warned:
                wait_until_stored(self._to)
            return
        with _said_if_failing():
            self._service.stop()
            if self._service.was_killed:
                say("the service was killed, so the end of the job is not recorded.")
                seal.recover(self._to.folder)

    def _note_ending(self, status: int) -> None:
        """The service may not have seen it: it was killed, or the command was no client of it."""
        was_killed = self._service is not None and self._service.was_killed
        if (status != 0 or was_killed) and (self._to.folder / layout.MANIFEST).exists():
            who = {"pid": self._pid, "rank": identity.rank(), "time_ns": time.time_ns()}
            killed = self._killed_for_memory if status == -signal.SIGKILL else ""
            ending = journal.Ending(
                status=status, host=os.uname().nodename, killed_for_memory=killed, **who
            )
            journal.write_ending(self._to.folder, self._invocation["id"], ending)

    def _print_summary(self) -> None:
        parts = layout.part_folders(folder := self._to.folder)
        if self._to.address.is_remote and not parts:
            say(f"the run is in {folder}, on the host of {self._to.address}")
            return
        if os.environ.get("SLURM_JOB_ID") and "live" in map(seal.part_state, parts):
            say(f"the run is in {folder}, and other tasks are still adding to it.")
            return  # each of a thousand would read it all
        if not parts:
            say(
                "the job recorded nothing. If no reason is given above: it must run Python 3.11 to "
                "3.13 for half a second, with collector installed for that version and PYTHONPATH "
                "heeded. With --lines off it must import torch, or use collector.span(...)."
            )
            return
        try:
            with reading("summing up the run (Ctrl-C skips this)", self._count_spans_read):
                text = child_process.unless_interrupted(self._summary)
        except KeyboardInterrupt:
            self.was_interrupted = True
            remedy = shlex.join(["collector", "summary", str(folder)])
            say(f"the run is stored. For its summary: {remedy}")
            return
        if sys.stderr is not None:
            print(f"\n{text}\n", file=sys.stderr)
        say(f"the run is in {folder}")

    def _summary(self) -> str:
        from collector.analysis.caveats import lost_data
        from collector.analysis.reading.dataset import Dataset
        from collector.analysis.reading.jobs import of_one_job
        from collector.analysis.views.summary_text import ending_text
        from collector.analysis.views.table_text import DEFAULT_WIDTH
        from collector.store.reader import RunFolder

        self._summed_up.append(RunFolder(self._to.folder))
        dataset = of_one_job(Dataset(self._summed_up), started_by=self._invocation["id"])
        width = (sys.stderr and screen_width(sys.stderr)) or DEFAULT_WIDTH
        return ending_text(dataset, lost_data.warnings(dataset), width)

    def _count_spans_read(self) -> int:
        return sum(folder.spans_read for folder in self._summed_up)


@contextlib.contextmanager
def _said_if_failing() -> Iterator[None]:
    """Once the job has run, nothing of ours may change its exit status."""
    try:
        yield
    except (CollectorError, OSError, MemoryError) as error:
        with contextlib.suppress(OSError):
            say(str(error) or repr(error))
