"""The service: it accepts connections, and makes each a client's session or a command."""

import collections
import contextlib
import logging
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import trio

from collector.errors import InputError, ProtocolError
from collector.protocol.capture import CaptureOptions
from collector.protocol.packets import Capture, Configure, Hello, Refused, Report, Shutdown, Status
from collector.service.activity import pool_hottest
from collector.service.capturing import Capturing
from collector.service.config import Config
from collector.service.listener import Listener
from collector.service.peer import Peer
from collector.service.queues import QueueTotal
from collector.service.runs import Runs
from collector.service.session import Session
from collector.service.subscribers import Hub

GREETING_TIMEOUT_S = 30.0
RECONNECT_WAIT_S = 10.0  # for a client's earlier connection to be stored
_ACCEPT_RETRY_S = 0.1

_log = logging.getLogger("collector")


class Service:
    """Call `run` under trio, and the other methods from the same loop."""

    def __init__(
        self, paths: Sequence[str], output: Path, config: Config, *, single_run: str | None = None
    ) -> None:
        self.paths = list(dict.fromkeys(paths))
        self.output = output.absolute()
        self.hub = Hub()
        self._config = config
        self._single_run = single_run
        self._capture = config.capture
        self._run_captures: dict[str, CaptureOptions] = {}
        self._stopping = trio.Event()
        self._peers: set[Peer] = set()
        self._stoppers: list[tuple[Peer, int]] = []
        self._sessions: dict[int, Session] = {}
        self._capturing: list[Capturing] = []
        self._queued = QueueTotal()
        self._counters: collections.Counter[str] = collections.Counter()
        self._started = time.monotonic()
        self._runs: Runs

    async def run(self, on_ready: Callable[[], None]) -> None:
        """Serves until `stop`, and returns once everything is on disk.

        Raises InputError or ServiceError if it cannot start, before calling `on_ready`.
        """
        failure: InputError | None = None
        with contextlib.ExitStack() as stack:
            listeners = [stack.enter_context(contextlib.closing(Listener(p))) for p in self.paths]
            async with trio.open_nursery() as nursery:
                self._runs = Runs(
                    self.output,
                    single=self._single_run,
                    config=self._config,
                    hub=self.hub,
                    nursery=nursery,
                )
                if (failure := await trio.to_thread.run_sync(self._prepare)) is None:
                    on_ready()
                    await self._accept_until_stopped(listeners, nursery)
        if failure is not None:
            raise failure
        for peer, request in self._stoppers:
            peer.send(Report(request=request, body=self.status()))
            await peer.close()

    def stop(self) -> None:
        self._stopping.set()

    def _prepare(self) -> InputError | None:
        try:
            self._runs.prepare()
            if not os.access(self.output, os.W_OK):
                raise PermissionError(0, "Permission denied")
        except OSError as error:
            return InputError(
                f"cannot write runs to {self.output}: {error.strerror}. Choose another folder."
            )
        except InputError as error:
            return error
        return None

    async def _accept_until_stopped(self, listeners: list[Listener], nursery: trio.Nursery) -> None:
        def accept_waiting(listener: Listener) -> bool:
            while True:
                try:
                    connection, _ = listener.socket.accept()
                except BlockingIOError:
                    return True
                except OSError as error:
                    _log.error("cannot accept a connection: %s", error)
                    return False
                peer = Peer(trio.socket.from_stdlib_socket(connection))
                self._peers.add(peer)
                nursery.start_soon(self._connection, peer)

        async def accept(listener: Listener) -> None:
            while True:
                await trio.lowlevel.wait_readable(listener.socket)
                if not accept_waiting(listener):
                    await trio.sleep(_ACCEPT_RETRY_S)  # out of descriptors, until some are closed

        async with trio.open_nursery() as acceptors:
            for listener in listeners:
                acceptors.start_soon(accept, listener)
            await self._stopping.wait()
            acceptors.cancel_scope.cancel()
        for listener in listeners:
            listener.stop_accepting()
            accept_waiting(listener)  # a short job may have come and gone already
        for peer in self._peers:
            peer.stop_listening()

    async def _connection(self, peer: Peer) -> None:
        self._counters["connections"] += 1
        first = None
        try:
            with trio.move_on_after(GREETING_TIMEOUT_S):
                first, _ = await peer.receive() or (None, 0)
            if isinstance(first, Hello):
                await self._client(peer, first)
            elif isinstance(first, Status):
                peer.send(Report(request=first.request, body=self.status(activity=first.activity)))
            elif isinstance(first, Configure):
                reached = await self.configure(first.capture, first.run)
                peer.send(Report(request=first.request, body={"clients": reached}))
            elif isinstance(first, Capture):
                await self._capture_for(peer, first)
            elif isinstance(first, Shutdown):
                self._stoppers.append((peer, first.request))
                self.stop()
            elif first is not None:
                raise ProtocolError("a client's first packet must be hello")
        except (ProtocolError, InputError, OSError) as error:
            self._counters["bad_connections"] += 1
            _log.info("a connection was ended: %r", str(error))
            peer.send(Refused(reason=f"{str(error).rstrip('.')}."))
        except Exception:  # a fault of ours must still cost only this connection
            self._counters["bad_connections"] += 1
            _log.exception("a connection failed")
            peer.send(Refused(reason="it failed on this connection. See its log."))
        finally:
            self._peers.remove(peer)
            if not isinstance(first, Shutdown):
                await peer.close()

    async def _client(self, peer: Peer, hello: Hello) -> None:
        if not hello.run:
            raise ProtocolError("a run's name cannot be empty")
        capture = self._run_captures.get(self._single_run or hello.run) or CaptureOptions.parse(
            {**self._capture.given(), **CaptureOptions.parse(hello.capture).given()}
        )
        with trio.move_on_after(RECONNECT_WAIT_S if hello.reconnect else 0):
            while hello.client in self._sessions:
                await self._sessions[hello.client].ended.wait()
        if hello.client in self._sessions:
            raise ProtocolError(f"the client id {hello.client} is in use; choose ids at random")
        session = self._sessions[hello.client] = Session(peer, hello, capture, self._queued)
        try:
            async with self._runs.join(hello.run) as run:
                active = [each for each in self._capturing if each.covers(run.context.name)]
                await session.serve(run, active[0].options(capture) if active else capture)
        finally:
            del self._sessions[hello.client]
            session.ended.set()
            if session.run_name not in self._runs.open:
                self._run_captures.pop(session.run_name, None)

    async def _capture_for(self, peer: Peer, request: Capture) -> None:
        if any(each.covers(request.run) for each in self._capturing):
            raise InputError("another capture is under way. Wait for it, or interrupt it.")
        self._capturing.append(capturing := Capturing(request, lambda: [*self._sessions.values()]))
        try:
            await capturing.run(peer)
        finally:
            self._capturing.remove(capturing)
            await capturing.end(peer)

    async def configure(self, options: Mapping[str, Any], run: str | None) -> list[dict[str, Any]]:
        """Replaces the capture options of one open run, or of all runs. Returns who was reached."""
        capture = CaptureOptions.parse(options)
        if run is None:
            self._capture = capture
        for name in self._runs.open:
            if run in (None, name):
                self._run_captures[name] = capture
        reached = [each for each in self._sessions.values() if run in (None, each.run_name)]
        for session in reached:
            session.capture = capture
            await session.configure(capture)
        return [session.describe() for session in reached]

    def status(self, *, activity: bool = False) -> dict[str, Any]:
        clients = [
            session.describe() | (session.activity() if activity else {})
            for session in self._sessions.values()
        ]
        return {
            **({"hottest": pool_hottest(clients)} if activity else {}),
            "pid": os.getpid(),
            "addresses": [f"unix:{path}" for path in self.paths],
            "output": str(self.output),
            "uptime_s": round(time.monotonic() - self._started, 1),
            "nodes": [type(node).__name__ for node in self._config.nodes],
            "connections": self._counters["connections"],
            "bad_connections": self._counters["bad_connections"],
            "node_failures": dict(self._runs.node_failures),
            "queued_bytes": self._queued.size_bytes,
            "runs": [
                {"name": name, "path": str(run.part.run), "size_bytes": run.part.budget.used_bytes}
                for name, run in self._runs.open.items()
            ],
            "clients": clients,
        }
