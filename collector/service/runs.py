"""The runs that are open: the first client opens one, and the last closes it."""

import collections
import contextlib
import logging
import os
import weakref
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import trio

from collector.errors import InputError
from collector.service.chain import Chain
from collector.service.config import Config
from collector.service.events import Event
from collector.service.node import RunContext
from collector.service.subscribers import Hub
from collector.store import layout, pruning, seal
from collector.store.part import Part
from collector.store.reader import RunFolder
from collector.store.schema import ClientRecord

MAX_SEALS = 2  # at once, in the whole service: each holds a log file in memory
MAX_REMEMBERED_CLIENTS = 20_000
TEND_INTERVAL_S = 2.0
PRUNE_INTERVAL_S = 600.0

_log = logging.getLogger("collector")


class OpenRun:
    """It keeps the nodes that it was opened with, which hold its state."""

    def __init__(self, name: str, part: Part, runs: "Runs", slurm_job: str | None) -> None:
        self._slurm_job = slurm_job
        self.part = part
        self.context = RunContext(name, part, runs.hub)
        self.clients = 0
        self._runs = runs
        self._nodes = runs.config.nodes
        self._seals: set[trio.Event] = set()
        self._unsealed: set[int] = set()  # for want of room, say
        self._records: dict[int, ClientRecord] = {}
        self._has_read_records = False
        self._reading = trio.Lock()

    def new_chain(self) -> Chain:
        timeout_s = self._runs.config.node_timeout_s
        return Chain(self._nodes, self.context, timeout_s, self._runs.node_failures)

    async def tend(self) -> None:
        """Does what could not be done on a full disk, and shows other hosts that it is alive."""
        self.part.save_records()
        await self.seal_if_due()
        if self._unsealed and not self.part.budget.refusal(self.part.budget.reserve_bytes // 8):
            await self._runs.seal_slots.acquire()
            self._start_seal(self._unsealed.pop())
        await trio.to_thread.run_sync(self.part.show_life)

    async def seal_if_due(self) -> None:
        """Waits while the sealers are busy, which slows clients down rather than fill the disk."""
        if not self.part.should_rotate or self.part.is_deleted:
            return
        await self._runs.seal_slots.acquire()
        segment = None
        with contextlib.suppress(OSError):  # the old log goes on, and says if it cannot
            # Another client may have rotated while this one waited.
            segment = self.part.rotate() if self.part.should_rotate else None
        if segment is None:
            self._runs.seal_slots.release()
            return
        done = self._start_seal(segment)
        if self.part.budget.refusal(MAX_SEALS * self.part.budget.reserve_bytes):
            await done.wait()  # near the limit, it is sealing that makes room

    def _start_seal(self, segment: int) -> trio.Event:
        """The caller has taken a slot."""
        self._seals.add(done := trio.Event())
        self._runs.nursery.start_soon(self._seal, segment, done)
        return done

    async def _seal(self, segment: int, done: trio.Event) -> None:
        try:
            await trio.to_thread.run_sync(self.part.seal, segment)
        except Exception as error:  # the log stays, and is read and sealed later
            _log.error("cannot seal a log of %s: %s", self.part.folder, error)
            if isinstance(error, OSError):
                self._unsealed.add(segment)
        finally:
            self._runs.seal_slots.release()
            self._seals.remove(done)
            done.set()

    async def sync(self) -> str:
        """Returns what went wrong, if anything did."""
        try:
            await trio.to_thread.run_sync(self.part.sync)
        except OSError as error:
            return str(error)
        return ""

    async def earlier_record(self, client: int) -> ClientRecord | None:
        """The folder is read once, however many ranks come back after a restart."""
        async with self._reading:
            if not self._has_read_records and client not in self._records:
                stored = await trio.to_thread.run_sync(lambda: RunFolder(self.part.run).clients)
                self._records = {record.client: record for record in stored} | self._records
                self._has_read_records = True
        return self._records.get(client)

    def remember(self, record: ClientRecord) -> None:
        if len(self._records) >= MAX_REMEMBERED_CLIENTS:
            self._records, self._has_read_records = {}, False
        self._records[record.client] = record

    async def close(self) -> None:
        await self.new_chain().notify("run_closed", self.context)
        for done in list(self._seals):
            await done.wait()
        async with self._runs.seal_slots:
            try:
                await trio.to_thread.run_sync(self._close_part)
            except Exception as error:
                _log.error("cannot seal %s; its log stays readable: %s", self.part.folder, error)

    def _close_part(self) -> None:
        """A run that was deleted leaves a small one in its place, which has only its counts."""
        self.part.close()
        if not self.part.is_deleted:
            return
        _log.warning("run %r was deleted while it was recorded", self.context.name)
        layout.create_run(self.part.run, self.context.name, self._slurm_job, over_remains=True)
        with contextlib.closing(
            Part(self.part.run, self.part.budget.limits, self._runs.owner)
        ) as part:
            text = "the run was deleted while it was recorded, so all that came was dropped."
            part.owe("warnings", part.batch("warnings", {"text": [text]}))
            for record in self._records.values():
                record.lose_all()
                part.save_later(record)


class Runs:
    """Under `output`, a folder for each run's name; or with `single`, one run in `output`."""

    def __init__(self, output: Path, *, single: str | None, config: Config, hub: Hub) -> None:
        self.output = output
        self.config = config
        self.hub = hub
        self.nursery: trio.Nursery
        self.open: dict[str, OpenRun] = {}
        self.seal_slots = trio.Semaphore(MAX_SEALS)
        self.node_failures: collections.Counter[str] = collections.Counter()
        self._single = single
        self.owner: str | None = None
        self._locks: weakref.WeakValueDictionary[str, trio.Lock] = weakref.WeakValueDictionary()
        self._prune_now = trio.Event()

    def prepare(self) -> None:
        """Makes the output folder, and recovers the runs of a service that was killed. Blocks.

        Raises InputError.
        """
        if (run := layout.owning_run(self.output)) is not None:
            raise InputError(f"{self.output} is inside the run {run}. Choose another folder.")
        try:
            if self._single is not None:
                layout.create_run(self.output, self._single, os.environ.get("SLURM_JOB_ID"))
                folders = [self.output]
            else:
                self.output.mkdir(parents=True, exist_ok=True)
                self.owner = pruning.owner_of(self.output)
                folders = [path.parent for path in self.output.glob(f"*/{layout.MANIFEST}")]
            if not os.access(self.output, os.W_OK):
                raise PermissionError(0, "Permission denied")
        except OSError as error:
            raise InputError(
                f"cannot write runs to {self.output}: {error.strerror}. Choose another folder."
            ) from None
        for folder in folders:
            try:
                if seal.recover(folder):
                    _log.info("recovered %s, which a killed service had left open", folder)
            except (OSError, InputError, ValueError) as error:
                _log.warning("cannot recover %s: %s", folder, error)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Runs are joined only inside this block."""
        async with trio.open_nursery() as self.nursery, trio.open_nursery() as chores:
            chores.start_soon(self._keep_tending)
            chores.start_soon(self._keep_pruning)
            yield
            chores.cancel_scope.cancel()

    def set_config(self, config: Config) -> None:
        self.config = config
        for run in self.open.values():
            run.part.budget.limits = config.store
        self._prune_now.set()

    def name_for(self, asked: str) -> str:
        return asked if self._single is None else self._single

    def look_up(self, name: str) -> dict[str, Any]:
        folder, manifest = self._folder(name), None
        with contextlib.suppress(InputError):
            manifest = layout.read_manifest(folder)
        job = manifest and manifest.get("slurm_job")
        return {"path": str(folder), "exists": manifest is not None, "slurm_job": job}

    @contextlib.asynccontextmanager
    async def join(self, name: str, slurm_job: str) -> AsyncIterator[OpenRun]:
        """Raises OSError or InputError if the run's folder cannot be used."""
        lock = self._lock(name := self.name_for(name))
        async with lock:
            run = self.open.get(name)
            if run is None or run.part.is_deleted:  # whose clients stay with it
                run = await self._open(name, slurm_job)
            run.clients += 1
        try:
            yield run
        finally:
            async with lock:
                run.clients -= 1
                if not run.clients:
                    await run.close()
                    if self.open.get(name) is run:
                        del self.open[name]
                    _log.info("run %r closed", name)
                    self.hub.publish(Event(kind="run_closed", run=name, path=run.part.run))
                    self._prune_now.set()

    def _lock(self, name: str) -> trio.Lock:
        """Held while a run is opened, tended, closed or deleted."""
        return self._locks.setdefault(name, trio.Lock())

    def _folder(self, name: str) -> Path:
        return self.output / layout.safe_name(name) if self._single is None else self.output

    async def _open(self, name: str, slurm_job: str) -> OpenRun:
        def open_part() -> Part:
            layout.create_run(folder, name, slurm_job or None, over_remains=name in self.open)
            return Part(folder, self.config.store, self.owner)

        folder = self._folder(name)
        part = await trio.to_thread.run_sync(open_part)
        run = self.open[name] = OpenRun(name, part, self, slurm_job or None)
        _log.info("run %r opened in %s", name, run.part.folder)
        self.hub.publish(Event(kind="run_opened", run=name, path=folder))
        await run.new_chain().notify("run_opened", run.context)
        return run

    async def _keep_tending(self) -> None:
        while True:
            await trio.sleep(TEND_INTERVAL_S)
            for name in list(self.open):
                async with self._lock(name):
                    if name in self.open:
                        await self.open[name].tend()

    async def _keep_pruning(self) -> None:
        while self.owner is not None:
            self._prune_now = trio.Event()
            try:
                await self._prune(self.owner)
            except OSError as error:
                _log.error("cannot delete old runs: %s", error)
            with trio.move_on_after(PRUNE_INTERVAL_S):
                await self._prune_now.wait()

    async def _prune(self, owner: str) -> None:
        limits = self.config.store
        for old in await trio.to_thread.run_sync(pruning.expired, self.output, owner, limits):
            async with self._lock(old.name):
                if await trio.to_thread.run_sync(pruning.delete, old, owner):
                    _log.info("run %r was deleted, as [store] asks", old.name)
