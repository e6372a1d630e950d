"""Publishes runs' findings as events, while something listens for events.

`collector why` works them out, in a process of its own: reading a run takes memory and a core,
which neither the service nor an application around it should pay.
"""

import collections
import json
import logging
import subprocess
import sys
from pathlib import Path
from typing import Any

import trio

from collector.service.pipeline.events import Event
from collector.service.pipeline.subscribers import Hub

LEAST_PAUSE_S, PAUSE_PER_COST = 10.0, 20  # between two looks at an open run
PATIENCE_S = 10.0  # for which `run_closed` waits, and a service that stops
MAX_RUNS = 100  # that are remembered, or wait for their turn


class _Run:
    """A run, and what has been told of it."""

    def __init__(self, name: str, path: Path) -> None:
        self.name, self.path = name, path
        self.due = trio.current_time() + LEAST_PAUSE_S
        self.told: set[tuple[Any, ...]] = set()
        self.closing: Event | None = None  # held back, so that the findings come before it


class FindingEvents:
    """Looks at one run at a time. Each finding is published once."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._runs: dict[str, _Run] = {}
        self._unheard: collections.deque[_Run] = collections.deque(maxlen=MAX_RUNS)
        self._turn = trio.Lock()
        self._scopes: set[trio.CancelScope] = set()
        self._deadline = float("inf")

    def opened(self, name: str, path: Path) -> None:
        run = self._runs.setdefault(name, _Run(name, path))
        self._announce_end(run)
        self._hub.publish(Event(kind="run_opened", run=name, path=path))

    def closed(self, name: str, path: Path, nursery: trio.Nursery) -> None:
        run = self._runs.setdefault(name, _Run(name, path))
        run.closing = Event(kind="run_closed", run=name, path=path)
        if self._hub.has_listeners and len(self._scopes) < MAX_RUNS:
            nursery.start_soon(self._end, run)
        else:
            self._announce_end(run)
            self._unheard.append(self._runs.pop(name))

    def look_if_due(self, nursery: trio.Nursery) -> None:
        """Also at the runs that had ended before anything listened."""
        if not self._hub.has_listeners:
            return
        while self._unheard:
            nursery.start_soon(self._look, self._unheard.popleft())
        for run in self._runs.values():
            if run.closing is None and run.due <= trio.current_time() and not self._scopes:
                nursery.start_soon(self._look, run)

    def stop(self) -> None:
        self._deadline = trio.current_time() + PATIENCE_S
        for scope in self._scopes:
            scope.deadline = self._deadline

    async def _end(self, run: _Run) -> None:
        closing, is_done = run.closing, trio.Event()

        async def announce() -> None:
            with trio.move_on_after(PATIENCE_S):
                await is_done.wait()
            if run.closing is closing:  # else it has been opened again
                self._announce_end(self._runs.pop(run.name))

        async with trio.open_nursery() as nursery:
            nursery.start_soon(announce)
            await self._look(run)
            is_done.set()

    def _announce_end(self, run: _Run) -> None:
        if run.closing is not None:
            self._hub.publish(run.closing)
            run.closing = None

    async def _look(self, run: _Run) -> None:
        with trio.CancelScope(deadline=self._deadline) as scope:
            self._scopes.add(scope)
            try:
                async with self._turn:
                    began = trio.current_time()
                    found = await _findings(run.path)
            finally:
                self._scopes.remove(scope)
            now = trio.current_time()
            run.due = now + max(LEAST_PAUSE_S, PAUSE_PER_COST * (now - began))
            for each in found:
                self._publish(run, each)

    def _publish(self, run: _Run, finding: dict[str, Any]) -> None:
        # Its figures change as the run goes on. A stall that begins in another step is another.
        key = finding["kind"], finding["cause"], finding["where"], *finding["steps"][:1]
        if key not in run.told:
            run.told.add(key)
            rank, step = (next(iter(finding[name]), None) for name in ("ranks", "steps"))
            event = Event(
                kind="finding",
                run=run.name,
                rank=rank,
                step=step,
                name=finding["text"],
                path=run.path,
                details=finding,
            )
            self._hub.publish(event)


async def _findings(path: Path) -> list[dict[str, Any]]:
    code = f"import sys; sys.path.append({str(Path(__file__).parents[2])!r}); "
    code += "from collector.cli.main import main; main()"
    command = [sys.executable, "-P", "-c", code, "why", str(path), "--format", "json"]
    try:
        done = await trio.run_process(
            command,
            capture_stdout=True,
            stderr=subprocess.DEVNULL,
            check=False,
            start_new_session=True,
        )
        found: list[dict[str, Any]] = json.loads(done.stdout)["findings"]
    except (OSError, ValueError) as error:
        logging.getLogger("collector").warning("no findings for %s: %r", path, error)
        return []
    return found
