"""What an embedded service needs of its application's event loop, trio's or asyncio's."""

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypeVar

import sniffio

T = TypeVar("T")


class _Flag(Protocol):
    """An event that a task can wait for."""

    def set(self) -> None: ...
    async def wait(self) -> object: ...


class EventLoop(Protocol):
    """The application's event loop, whichever library runs it."""

    def new_flag(self) -> _Flag: ...

    def call_soon(self, function: Callable[[], object]) -> None:
        """From any thread. Does nothing once the loop has ended."""

    def spawn(
        self, work: Awaitable[object]
    ) -> tuple["concurrent.futures.Future[Any]", Callable[[], object]]:
        """From any thread: runs `work` on the loop. Returns its result, and a way to cancel it."""

    async def wait_shielded(self, flag: _Flag) -> None:
        """Waits although the task is cancelled."""


def current_loop() -> EventLoop:
    if sniffio.current_async_library() != "trio":
        return _AsyncioLoop()
    from collector.service.embedding.trio_loop import TrioLoop

    return TrioLoop()


async def in_thread(
    loop: EventLoop, function: Callable[[], T], on_cancel: Callable[[], object]
) -> T:
    """Runs a blocking function. If the task is cancelled, it still waits for it to end."""
    done = loop.new_flag()
    result: concurrent.futures.Future[T] = concurrent.futures.Future()

    def work() -> None:
        try:
            result.set_result(function())
        except BaseException as error:
            result.set_exception(error)
        loop.call_soon(done.set)

    # Not the loop's own pool, which the application may have filled.
    threading.Thread(target=work, name="collector-wait", daemon=True).start()
    try:
        await done.wait()
    except BaseException:
        on_cancel()
        await loop.wait_shielded(done)
        raise
    return result.result()


class _AsyncioLoop:
    """The running asyncio loop."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()

    def new_flag(self) -> _Flag:
        return asyncio.Event()

    def call_soon(self, function: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(function)

    def spawn(
        self, work: Awaitable[object]
    ) -> tuple["concurrent.futures.Future[Any]", Callable[[], object]]:
        async def run() -> None:
            await work

        future = asyncio.run_coroutine_threadsafe(run(), self._loop)
        return future, future.cancel

    async def wait_shielded(self, flag: _Flag) -> None:
        while True:
            with contextlib.suppress(asyncio.CancelledError):
                await flag.wait()
                return
