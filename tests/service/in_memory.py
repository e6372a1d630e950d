"""The service's parts with no socket, on a clock that moves only when a test says so."""

import contextlib
import functools
from pathlib import Path

import numpy as np
import trio
import trio.testing

import collector
from collector.protocol import codec
from collector.protocol.packets import Label, Labels, Spans
from collector.service.config import load_config
from collector.service.pipeline.subscribers import Hub
from collector.service.runs import Runs
from collector.service.transport.peer import Peer

LABELS = Labels(labels=(Label(id=1, name="a"),))


def on_a_virtual_clock(test):
    """Runs an async test under trio."""

    @functools.wraps(test)
    def run(**fixtures):
        trio.run(functools.partial(test, **fixtures), clock=trio.testing.MockClock())

    return run


async def let_pass(seconds):
    """Lets all that can happen happen, before and after the clock moves."""
    await trio.testing.wait_all_tasks_blocked()
    trio.lowlevel.current_clock().jump(seconds)
    await trio.testing.wait_all_tasks_blocked()


def batch(count, **fields):
    ones = np.ones(count, np.int64)
    return Spans(label=ones.astype(np.int32), start_ns=ones, duration_ns=ones, **fields)


@contextlib.asynccontextmanager
async def open_runs(*handlers):
    """The runs of a service whose output is the current folder, with none of its chores."""
    runs = Runs(Path.cwd(), single=None, config=load_config(handlers=handlers), hub=Hub())
    async with trio.open_nursery() as runs.nursery:
        yield runs


def stored_run():
    return collector.open_run("run")


class MemoryPeer(Peer):
    """A remote peer over memory streams. A test is its client, through `say` and `hear`."""

    is_remote = True

    def __init__(self):
        super().__init__("a test")
        self._ours, self._clients = trio.testing.memory_stream_pair()
        self._heard, self._client_decoder = [], codec.Decoder()

    async def say(self, *packets):
        await self._clients.send_all(b"".join(map(codec.encode, packets)))

    async def hear(self, kind):
        """The next packet of this class."""
        while True:
            while self._heard:
                if isinstance(packet := self._heard.pop(0), kind):
                    return packet
            data = await self._clients.receive_some()
            self._heard += [packet for packet, _ in self._client_decoder.feed(data)]

    async def _read(self, most):
        return await self._ours.receive_some(most)

    async def _write(self, data):
        await self._ours.send_all(data)
        return True

    def stop_listening(self):
        self.was_cut = True
        self._ours.receive_stream.put_eof()

    def descriptors(self):
        return []

    async def close(self):
        await self._ours.aclose()
