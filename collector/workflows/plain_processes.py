"""Passes on the samples of a job's *plain* processes: those that have no client of their own.

Each Python process under `collector run` writes samples to a file. Most are of no interest: they
launch others, help for a moment, or are about to import torch. So a file's packets are held back
until the process has shown that it works, and only then is it made a client of the run.
"""

import collections
import contextlib
import os
import threading
from pathlib import Path

from collector.capture.options import OPTIONS, CaptureOptions
from collector.client.process import identity
from collector.client.sampler.sample_file import SampleFile
from collector.client.sampler.source_text import SourceText
from collector.client.transport.connection import Connection
from collector.errors import CollectorError
from collector.protocol.packets import Goodbye, Hello, Note, Packet, Rows, Rule, Totals, Welcome
from collector.vocabulary.python_files import is_a_pools_worker, is_machinery
from collector.vocabulary.warnings import Loss, kind_of
from collector.workflows.destination import Destination
from collector.workflows.sample_folder import SampleFolder

INTERVAL_S = 0.1
PATIENCE_S = 5.0
WORK_NS = 300_000_000  # running at the job's lines, outside imports, and a twentieth of its life
ALONE_NS = 2_000_000_000  # at such lines, running or not, for the job's only Python process
# Short processes, such as a pool's workers, are taken if together they have done much.
SHORT_NS, TOGETHER_NS, MAX_SHORT = 50_000_000, 500_000_000, 256
MAX_IDLE = 32  # workers that are kept to show that one of their pool has worked alone
MAX_HELD = 3000  # packets of samples


class _Process:
    """One file, and what is known of its process."""

    def __init__(self, file: SampleFile) -> None:
        self.file = file
        self.connection: Connection | None = None
        self.running_ns = self.own_ns = self.sampled_ns = 0
        self.is_in_a_pool = False
        self._text = SourceText(file.started_ns)
        self._described: list[Packet] = []
        self._samples: collections.deque[Packet] = collections.deque(maxlen=MAX_HELD)
        self._files: dict[int, str] = {}  # by frame
        self._stacks: dict[int | None, tuple[bool, bool]] = {None: (False, False)}
        self._is_wanted = True

    @property
    def works(self) -> bool:
        return self.running_ns >= max(WORK_NS, self.sampled_ns / 20)

    def read(self) -> None:
        for packet in self.file.take():
            if isinstance(packet, Rows) and packet.table == "python_samples":
                self._samples.append(packet)
                self._weigh(packet)
            elif isinstance(packet, Rows):
                self._described.append(packet)
                self._learn(packet)
            elif isinstance(packet, Totals):
                self._samples.append(packet)

    def connect(self, to: Destination, invocation: str) -> None:
        connection = Connection(to.address)
        try:
            own_ns = identity.epoch_offset_ns()
            offset_ns = connection.measure_clock() if to.address.is_remote else own_ns
            hello = Hello(
                client=int.from_bytes(os.urandom(8)) >> 1,
                run=to.name,
                pid=self.file.pid,
                host=os.uname().nodename,
                rank=self.file.rank,
                command=self.file.command,
                epoch_offset_ns=offset_ns,
                clock_offset_ns=offset_ns - own_ns,
                slurm_job=identity.slurm_job(),
                invocation=invocation,
                capture=to.capture,
            )
            connection.send(hello)
            while isinstance(packet := connection.expect((Rule, Welcome), PATIENCE_S), Rule):
                self._obey(packet)
        except BaseException:
            connection.close()
            raise
        self.connection = connection

    def send(self) -> None:
        if self.connection is None:
            return
        while packet := self.connection.receive(0):
            if isinstance(packet, Rule):
                self._obey(packet)
        for packet in (*self._described, *(self._samples if self._is_wanted else ())):
            self.connection.send(_unnumbered(packet))
        self._described.clear()
        self._samples.clear()

    def note_loss(self, text: str) -> None:
        loss = Loss(text)
        self._described = [*self._described, Note(text=str(loss), kind=kind_of(loss))]
        with contextlib.suppress(CollectorError):
            self.send()

    def close(self) -> None:
        if self.connection is not None:
            with contextlib.suppress(CollectorError), self.connection:
                self.connection.send(Goodbye())
                self.connection.wait_closed(PATIENCE_S)
        self.file.path.unlink(missing_ok=True)

    def _obey(self, rule: Rule) -> None:
        options = CaptureOptions.parse({k: v for k, v in rule.capture.items() if k in OPTIONS})
        self._is_wanted = wants_samples(options) and options.has_rank(self.file.rank)

    def _learn(self, rows: Rows) -> None:
        columns = rows.columns
        if rows.table == "python_frames":
            self._files |= dict(zip(columns["frame"], columns["file"], strict=True))
            self.is_in_a_pool |= any(map(is_a_pools_worker, columns["file"], columns["function"]))
            lines = zip(columns["file"], columns["line"], strict=True)
            wanted = ((file, line) for file, line in lines if line and not is_machinery(file))
            if texts := self._text.columns(wanted):
                self._described.append(Rows(table="source_lines", columns=texts))
        elif rows.table == "python_stacks":
            for stack, caller, frame in zip(*columns.values(), strict=True):
                has_a_line, imports = self._stacks[caller]
                file = self._files[frame]
                has_a_line |= not is_machinery(file)
                self._stacks[stack] = has_a_line, imports or file.startswith("<frozen importlib")

    def _weigh(self, rows: Rows) -> None:
        names = ("stack", "duration_ns", "running")
        for stack, duration_ns, is_running in zip(
            *map(rows.columns.__getitem__, names), strict=True
        ):
            has_a_line, imports = self._stacks.get(stack, (False, False))
            self.sampled_ns += duration_ns * (not imports)
            if has_a_line and not imports:
                self.own_ns += duration_ns
                self.running_ns += duration_ns * is_running


class PlainProcesses:
    """Reads the files in `folder` from `start` to `close`. `folder` is None if there are none."""

    def __init__(self, to: Destination, invocation: str, options: CaptureOptions) -> None:
        self.folder: SampleFolder | None = None
        if wants_samples(options):
            with contextlib.suppress(OSError):
                self.folder = SampleFolder()
        self._to = to
        self._invocation = invocation
        self._processes: dict[Path, _Process] = {}
        self._seen = 0
        self._best: _Process | None = None  # of those that have ended unsent
        self._short: list[_Process] = []
        self._short_ns = 0  # also of those past the limit
        self._idle: list[_Process] = []  # the workers of pools that have ended unsent
        self._busy_workers = 0  # those that are in the run
        self._has_others = False  # some process is in the run
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self) -> None:
        if self.folder is not None:
            self._thread.start()

    def close(self) -> None:
        """Once the job has ended."""
        self._is_closed.set()
        if self._thread.is_alive():
            self._thread.join(2 * PATIENCE_S)
        if self.folder is not None:
            self.folder.remove()

    def _run(self) -> None:
        while not self._is_closed.wait(INTERVAL_S):
            self._look()
        self._look()
        for process in list(self._processes.values()):
            self._let_go(process)
        last = [] if self._best is None or self._has_others else [self._best]
        last = self._short if self._short_ns >= TOGETHER_NS else last
        last = last or self._idle * (self._busy_workers == 1)
        for process in last:
            with contextlib.suppress(CollectorError):
                process.connect(self._to, self._invocation)
                process.send()
                if process is last[-1] and len(last) == MAX_SHORT:
                    process.note_loss(f"lines has only the first {MAX_SHORT} short processes.")
            process.close()

    def _look(self) -> None:
        assert self.folder is not None
        for path in self.folder.path.glob("*[0-9]"):
            if path not in self._processes:
                with contextlib.suppress(OSError, ValueError):
                    self._processes[path] = _Process(SampleFile(path))
                    self._seen += 1
        for process in list(self._processes.values()):
            is_withdrawn, has_ended = process.file.is_withdrawn, process.file.has_ended
            self._has_others |= is_withdrawn
            try:
                process.read()
                is_alone = self._seen == 1 and process.own_ns >= ALONE_NS
                if process.connection is None and (process.works or is_alone):
                    self._has_others = True
                    process.connect(self._to, self._invocation)
                process.send()
            except (CollectorError, LookupError, TypeError, ValueError) as error:
                has_ended = True  # the service is gone, or the job has damaged the file
                process.note_loss(
                    f"later samples of pid {process.file.pid} are lost: {error!r:.200}"
                )
            if is_withdrawn or has_ended:
                self._let_go(process)

    def _let_go(self, process: _Process) -> None:
        del self._processes[process.file.path]
        is_withdrawn = process.file.is_withdrawn
        process.close()
        if process.connection is None and process.running_ns >= SHORT_NS and not is_withdrawn:
            self._short_ns += process.running_ns
            self._short += [process] if len(self._short) < MAX_SHORT else []
        if process.is_in_a_pool and process.connection is not None:
            self._busy_workers += 1
        elif process.is_in_a_pool and not is_withdrawn and len(self._idle) < MAX_IDLE:
            self._idle.append(process)
        if process.own_ns and (self._best is None or _merit(process) > _merit(self._best)):
            self._best = process


def wants_samples(options: CaptureOptions) -> bool:
    """A plain process has no steps to be chosen by."""
    return options.lines == "on" and not options.paused and options.steps is None


def _merit(process: _Process) -> float:
    """A launcher lives longer than what it launches, but only waits."""
    return process.running_ns + process.own_ns / 100


def _unnumbered(packet: Packet) -> Packet:
    """The service is not to take it for one of a client's memory."""
    return Rows(table=packet.table, columns=packet.columns) if isinstance(packet, Rows) else packet
