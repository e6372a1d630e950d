"""The service inside a trio or an asyncio application."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from collector.errors import AddressInUseError, InputError, ServiceError, suggest
from collector.protocol.transport.address import Address, parse_address, private_address
from collector.service.embedding.event_loops import EventLoop, current_loop, in_thread
from collector.vocabulary.kinds import KINDS

if TYPE_CHECKING:
    from collector.service.embedding.thread import ServiceThread
    from collector.service.pipeline.events import Event, SpanBatch
    from collector.service.pipeline.node import Node
    from collector.service.pipeline.subscribers import Hub, Subscription

WORKER_WAIT_S = 2.0  # for the worker that has taken the address to begin listening


class Server:
    """A running embedded service. `address` is where clients find it."""

    def __init__(self, thread: ServiceThread, loop: EventLoop) -> None:
        self.address = str(thread.service.addresses[0])
        self._thread = thread
        self._hub = thread.service.hub
        self._loop = loop

    def subscribe(
        self, callback: Callable[[SpanBatch], object], *, kinds: Iterable[str] | None = None
    ) -> Subscription:
        """Calls `callback` with each batch of spans, in order, one call at a time.

        An async callback runs on the application's loop, and a plain one on a thread of its own.
        """
        from collector.service.pipeline.subscribers import Subscription

        wanted = None if kinds is None else frozenset([kinds] if isinstance(kinds, str) else kinds)
        for kind in (wanted or frozenset()) - set(KINDS):
            raise InputError(f"there is no span kind {kind!r}. {suggest(kind, KINDS)}")
        if self._hub.is_closed:
            raise ServiceError("the service has stopped. Subscribe inside its block.")
        cancel: Callable[[], object] = lambda: None  # noqa: E731

        def deliver(batch: SpanBatch) -> None:
            nonlocal cancel
            result = callback(batch)
            if inspect.isawaitable(result):
                future, cancel = self._loop.spawn(result)
                future.result()

        def interrupt() -> None:
            cancel()

        subscription = Subscription(deliver, interrupt, wanted)
        self._hub.add(subscription)
        return subscription

    def events(self) -> Events:
        """The service's events from its start, and then as they come, until it stops."""
        self._hub.has_listeners = True
        return Events(self._hub, self._loop)

    async def configure(self, *, run: str | None = None, **capture: Any) -> int:
        """Replaces the capture options of one open run, or of all, and resets the launch counters.

        Returns the number of clients reached. Raises InputError for a wrong option.
        """
        work = functools.partial(self._thread.service.clients.configure, capture, run)
        return len(await in_thread(self._loop, lambda: self._thread.call(work), lambda: None))


class Events:
    """A service's events, as an async iterator.

    The service keeps the last 4,096. `missed` counts those that slid past.
    """

    def __init__(self, hub: Hub, loop: EventLoop) -> None:
        self.missed = 0
        self._hub = hub
        self._loop = loop
        self._position = 0

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        while True:
            flag = self._loop.new_flag()
            wake = functools.partial(self._loop.call_soon, flag.set)
            was_closed = self._hub.is_closed
            position, event = self._hub.next_event(self._position, wake)
            if event is not None:
                self.missed += position - self._position
                self._position = position + 1
                return event
            if was_closed:
                raise StopAsyncIteration
            try:
                if not self._hub.is_closed:
                    await flag.wait()
            finally:
                self._hub.forget(wake)


@contextlib.asynccontextmanager
async def serve(
    *,
    listen: str | Sequence[str] | None = None,
    output: str | os.PathLike[str] = "runs",
    config: str | os.PathLike[str] | None = None,
    handlers: Sequence[Node] = (),
    **capture: Any,
) -> AsyncIterator[Server]:
    """Runs the service for the length of the block, on a thread of its own.

    `handlers` see each packet before the configured nodes do. Other keywords are capture options.
    Leaving the block stores all that clients have recorded, and gives subscribers 10 s to catch up;
    if the task is cancelled, they are not waited for. If another worker of the application serves
    the same `output` at the same socket, this one gets a socket of its own. Raises InputError or
    ServiceError if the service cannot start.
    """
    loop = current_loop()
    given = [listen] if isinstance(listen, str) else listen or ()
    addresses = [parse_address(each) for each in given] or [parse_address(None)]
    started: list[ServiceThread] = []

    def start() -> None:
        # Imported here, off the application's loop: they take half a second.
        from collector.service.config import load_config
        from collector.service.embedding.thread import ServiceThread
        from collector.service.service import Service

        load = functools.partial(load_config, config, handlers=handlers, capture=capture)

        def start_at(where: list[Address]) -> None:
            thread = ServiceThread(Service(where, Path(output), load, is_embedded=True))
            thread.start()
            started.append(thread)

        try:
            start_at(addresses)
        except AddressInUseError:
            if not _is_another_workers(addresses, Path(output)):
                raise
            start_at([private_address()])

    try:
        await in_thread(loop, start, lambda: None)
        yield Server(started[0], loop)
    except Exception:
        raise
    except BaseException:  # cancelled, or interrupted
        for thread in started:
            thread.service.hub.abort()
        raise
    finally:
        for thread in started:
            await in_thread(loop, thread.stop, thread.service.hub.abort)


def _is_another_workers(addresses: list[Address], output: Path) -> bool:
    """Whether the socket is held by another process that has embedded a service for `output`."""
    from collector.client.transport.connection import command
    from collector.protocol.packets import Status

    deadline = time.monotonic() + WORKER_WAIT_S
    while time.monotonic() < deadline:
        for address in (each for each in addresses if not each.is_remote):
            with contextlib.suppress(ServiceError):
                holder = command(address, Status(run=""))
                is_alike = holder.get("embedded") and holder["output"] == str(output.absolute())
                return bool(is_alike) and holder["pid"] != os.getpid()
        time.sleep(0.05)
    return True  # it has stopped since, as a worker that is replaced does
