"""`EventLoop` for a trio application. It is apart so that an asyncio one skips trio's import."""

import concurrent.futures
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

import trio


class TrioLoop:
    """The running trio loop."""

    def __init__(self) -> None:
        self._token = trio.lowlevel.current_trio_token()

    def new_flag(self) -> trio.Event:
        return trio.Event()

    def call_soon(self, function: Callable[[], object]) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(function)

    def spawn(
        self, work: Awaitable[object]
    ) -> tuple["concurrent.futures.Future[Any]", Callable[[], object]]:
        future: concurrent.futures.Future[None] = concurrent.futures.Future()
        scope = trio.CancelScope()

        async def run() -> None:
            try:
                with scope:
                    await work
                future.set_result(None)
            except Exception as error:
                future.set_exception(error)
            finally:
                future.cancel()  # the loop is ending; a no-op otherwise

        # A nursery around the application's block would wrap its errors in a group.
        self._token.run_sync_soon(trio.lowlevel.spawn_system_task, run)
        return future, lambda: self.call_soon(scope.cancel)

    async def wait_shielded(self, flag: Any) -> None:
        with trio.CancelScope(shield=True):
            await flag.wait()
