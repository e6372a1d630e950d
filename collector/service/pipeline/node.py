"""The base of handler nodes, and the contexts through which they act."""

import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import attrs

from collector.capture.options import CaptureOptions
from collector.protocol.packets import Packet, Spans
from collector.service.pipeline.events import Event
from collector.service.pipeline.labels import LabelTable
from collector.service.pipeline.subscribers import Hub
from collector.service.pipeline.transaction import Transaction
from collector.store.part import Part, TableData
from collector.store.pending_file import PendingFile
from collector.vocabulary.warnings import kind_of

MAX_WARNINGS = 100  # of one run: a client could send a new one with every packet

_log = logging.getLogger("collector")


class Node:
    """A step in the service's pipeline. One instance serves every client of every run.

    Its methods run in the service's trio loop: move anything slow to `trio.to_thread`. Calls for
    one client come one at a time and in order. If one raises or times out, that is recorded and the
    packet goes on unchanged.
    """

    takes: ClassVar[tuple[type[Packet], ...]] = ()

    async def handle(self, packet: Any, context: "Context") -> Packet | None:
        """Returns the packet to pass on, a changed one of its type, or None to drop it."""
        passed: Packet = packet
        return passed

    async def client_opened(self, context: "Context") -> None:
        """A client has connected. What this replies reaches it before it records anything."""

    async def client_closed(self, context: "Context") -> None:
        """The client's last packet has been handled."""

    async def run_opened(self, run: "RunContext") -> None:
        """A run's first client is about to open."""

    async def run_closed(self, run: "RunContext") -> None:
        """The run's last client has closed. Rows can still be appended."""


@attrs.frozen(kw_only=True)
class ClientInfo:
    """Who a client is. Add `epoch_offset_ns` to its times to get times since the epoch.

    A `remote` one came over TCP: never open a path that it names.
    """

    id: int
    rank: int
    pid: int
    host: str
    command: str
    epoch_offset_ns: int
    imported: bool
    remote: bool
    invocation: str = ""  # JSON: how it was started, as in its `hello`

    def now_ns(self) -> int:
        """The time on the client's clock."""
        return time.time_ns() - self.epoch_offset_ns if self.remote else time.monotonic_ns()


class RunContext:
    """A run, while it is open."""

    def __init__(self, name: str, part: Part, hub: Hub) -> None:
        self.name = name
        self.path = part.run
        self._part = part
        self._hub = hub
        self._warnings: set[str] = set()

    @property
    def folds(self) -> int:
        """How often old rows have been removed. When it grows, store again what later rows need."""
        return self._part.disk.retention.history.generation

    def append(self, table: str, rows: TableData) -> None:
        """Adds a few rows that others depend on, such as names or a final tally.

        They are stored before any later rows, and may use the room kept back at the disk limit.
        """
        batch = self._part.batch(table, rows)
        if len(batch):
            self._part.owe(table, batch)

    def warn(self, text: str) -> None:
        """Keeps a warning with the run, once. Every reader shows it."""
        if text not in self._warnings and len(self._warnings) < MAX_WARNINGS:
            self._warnings.add(text)
            self.append("warnings", {"text": [text], "kind": [kind_of(text)]})
            _log.warning("run %r: %r", self.name, text)

    def create_file(self, names: Sequence[str], size_bytes: int) -> PendingFile:
        """A file of at most `size_bytes`. Any text is safe in `names`, its folders and its name.

        Raises NoRoomError at the disk limit. The caller commits the file or discards it.
        """
        return self._part.create_file(names, size_bytes)

    def create_folder(self, names: Sequence[str]) -> Path:
        """A folder for a client to write in. Raises NoRoomError at the disk limit."""
        return self._part.create_folder(names)

    def publish(self, event: Event) -> None:
        self._hub.publish(event)


class Context:
    """One client's connection. It is hashable, so a node can keep its state by it."""

    def __init__(
        self,
        run: RunContext,
        client: ClientInfo,
        capture: CaptureOptions,
        labels: LabelTable,
        transaction: Transaction,
        reply: Callable[[Packet], None],
    ) -> None:
        self.run = run
        self.client = client
        self.capture = capture
        self.labels = labels
        # For `collector capture` to wait on: False while the client counts towards its end.
        self.is_capture_done: bool | None = None
        self._reply = reply
        self._transaction = transaction

    def append(self, table: str, rows: TableData) -> None:
        """Adds rows: a dict of columns, a list of dicts, or Arrow data.

        All that nodes append for one packet is stored together, or dropped at the disk limit.
        """
        self._transaction.add_rows(table, rows)

    def publish(self, item: Event | Spans) -> None:
        """Tells subscribers, once this packet's rows are in the log."""
        if not isinstance(item, Event | Spans):
            raise TypeError(f"publish takes an Event or Spans, not {type(item).__name__}")
        self._transaction.publish(item)

    def reply(self, packet: Packet) -> None:
        """Sends a packet to the client, without waiting."""
        self._reply(packet)
