"""The runs that are open: the first client opens one, and the last closes it."""

import collections
import contextlib
import logging
import weakref
from collections.abc import AsyncIterator
from pathlib import Path

import trio

from collector.errors import InputError
from collector.service.chain import Chain
from collector.service.config import Config
from collector.service.events import Event
from collector.service.node import RunContext
from collector.service.subscribers import Hub
from collector.store import layout, seal
from collector.store.part import Part
from collector.store.reader import RunFolder
from collector.store.schema import ClientRecord

MAX_SEALS = 2  # at once, in the whole service: each holds a log file in memory

_log = logging.getLogger("collector")


class OpenRun:
    def __init__(self, name: str, part: Part, runs: "Runs") -> None:
        self.part = part
        self.context = RunContext(name, part, runs.hub)
        self.clients = 0
        self._runs = runs
        self._seals: set[trio.Event] = set()

    def new_chain(self) -> Chain:
        config = self._runs.config
        return Chain(config.nodes, self.context, config.node_timeout_s, self._runs.node_failures)

    async def seal_if_due(self) -> None:
        """Waits while the sealers are busy, which slows clients down rather than fill the disk."""
        if not self.part.should_rotate:
            return
        await self._runs.seal_slots.acquire()
        try:
            # Another client may have rotated while this one waited.
            segment = self.part.rotate() if self.part.should_rotate else None
        except OSError as error:
            _log.error("cannot start a new log in %s: %s", self.part.folder, error)
            segment = None
        if segment is None:
            self._runs.seal_slots.release()
            return
        self._seals.add(done := trio.Event())
        self._runs.nursery.start_soon(self._seal, segment, done)
        if self.part.budget.refusal(MAX_SEALS * self.part.budget.reserve_bytes):
            await done.wait()  # near the limit, it is sealing that makes room

    async def _seal(self, segment: int, done: trio.Event) -> None:
        try:
            await trio.to_thread.run_sync(self.part.seal, segment)
        except Exception as error:  # the log stays, and is read and sealed later
            _log.error("cannot seal a log of %s: %s", self.part.folder, error)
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
        records = await trio.to_thread.run_sync(lambda: RunFolder(self.part.run).clients)
        return next((record for record in records if record.client == client), None)

    async def close(self) -> None:
        await self.new_chain().notify("run_closed", self.context)
        for done in list(self._seals):
            await done.wait()
        async with self._runs.seal_slots:
            try:
                await trio.to_thread.run_sync(self.part.close)
            except Exception as error:
                _log.error("cannot seal %s; its log stays readable: %s", self.part.folder, error)


class Runs:
    """Under `output`, a folder for each run's name; or with `single`, one run in `output`."""

    def __init__(
        self, output: Path, *, single: str | None, config: Config, hub: Hub, nursery: trio.Nursery
    ) -> None:
        self.output = output
        self.config = config
        self.hub = hub
        self.nursery = nursery
        self.open: dict[str, OpenRun] = {}
        self.seal_slots = trio.Semaphore(MAX_SEALS)
        self.node_failures: collections.Counter[str] = collections.Counter()
        self._single = single
        self._locks: weakref.WeakValueDictionary[str, trio.Lock] = weakref.WeakValueDictionary()

    def prepare(self) -> None:
        """Makes the output folder, and recovers the runs of a service that was killed. Blocks."""
        if self._single is not None:
            layout.create_run(self.output, self._single)
            folders = [self.output]
        else:
            self.output.mkdir(parents=True, exist_ok=True)
            folders = [path.parent for path in self.output.glob(f"*/{layout.MANIFEST}")]
        for folder in folders:
            try:
                if seal.recover(folder):
                    _log.info("recovered %s, which a killed service had left open", folder)
            except (OSError, InputError, ValueError) as error:
                _log.warning("cannot recover %s: %s", folder, error)

    @contextlib.asynccontextmanager
    async def join(self, name: str) -> AsyncIterator[OpenRun]:
        """Raises OSError or InputError if the run's folder cannot be used."""
        name = name if self._single is None else self._single
        lock = self._locks.setdefault(name, trio.Lock())
        async with lock:
            run = self.open.get(name) or await self._open(name)
            run.clients += 1
        try:
            yield run
        finally:
            async with lock:
                run.clients -= 1
                if not run.clients:
                    await run.close()
                    del self.open[name]
                    _log.info("run %r closed", name)
                    self.hub.publish(Event(kind="run_closed", run=name, path=run.part.run))

    async def _open(self, name: str) -> OpenRun:
        folder = self.output / layout.safe_name(name) if self._single is None else self.output
        part = await trio.to_thread.run_sync(Part, folder, name, self.config.store)
        run = self.open[name] = OpenRun(name, part, self)
        _log.info("run %r opened in %s", name, part.folder)
        self.hub.publish(Event(kind="run_opened", run=name, path=folder))
        await run.new_chain().notify("run_opened", run.context)
        return run
