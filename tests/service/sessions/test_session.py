"""A client's session over memory streams: its goodbye, a cut link, and its return."""

import contextlib

import attrs
import pytest
import trio

from collector.errors import ProtocolError
from collector.protocol.packets import (
    Ack,
    Goodbye,
    Hello,
    Launch,
    LaunchReply,
    Rule,
    Status,
    Welcome,
)
from collector.service.sessions.clients import Clients
from collector.service.sessions.session import AFTER_RESET_S, AFTER_SILENCE_S
from tests.service.in_memory import (
    LABELS,
    MemoryPeer,
    batch,
    let_pass,
    on_a_virtual_clock,
    open_runs,
    stored_run,
)
from tests.support import fates, rows

HELLO = Hello(client=1, run="run", pid=5, acks=True, capture={"launch_count": 1})


class Service:
    def __init__(self, clients, nursery):
        self.clients, self._nursery = clients, nursery
        self.refusals = []

    async def connect(self, **fields):
        peer = MemoryPeer()
        self._nursery.start_soon(self._serve, peer, attrs.evolve(HELLO, **fields))
        peer.rule, peer.welcome = await peer.hear(Rule), await peer.hear(Welcome)
        return peer

    async def _serve(self, peer, hello):
        async with peer.sending():
            try:
                await self.clients.serve(peer, hello)
            except ProtocolError as error:
                self.refusals.append(str(error))


@contextlib.asynccontextmanager
async def service():
    async with open_runs() as runs, trio.open_nursery() as nursery:
        yield Service(Clients(runs), nursery)


async def is_captured(peer):
    await peer.say(Launch(name="k"))
    return (await peer.hear(LaunchReply)).capture


@on_a_virtual_clock
async def test_each_batch_is_acknowledged_and_a_goodbye_is_answered_once_the_run_is_closed():
    async with service() as ours:
        peer = await ours.connect()
        await peer.say(LABELS, batch(5, seq=1), Goodbye())
        assert await peer.hear(Ack) == Ack(channel=0, seq=1)
        await peer.hear(Goodbye)
        assert (fates(stored_run().spans), stored_run().warnings) == ((5, 0, 0), [])


@pytest.mark.parametrize(
    ("was_silent", "patience_s"), [(False, AFTER_RESET_S), (True, AFTER_SILENCE_S)]
)
@on_a_virtual_clock
async def test_a_client_that_returns_in_time_keeps_its_cursors_and_its_launch_count(
    was_silent, patience_s
):
    async with service() as ours:
        peer = await ours.connect()
        await peer.say(LABELS, batch(5, seq=1))
        assert await is_captured(peer)
        peer.went_silent = was_silent
        peer.stop_listening()
        await let_pass(patience_s - 0.1)
        peer = await ours.connect(reconnect=True)
        assert (peer.welcome.cursors, peer.rule.capture) == (((0, 1),), {"launch_count": 1})
        assert not await is_captured(peer)
        await peer.say(Goodbye())
    assert [client["state"] for client in rows(stored_run(), "clients")] == ["closed"]


@on_a_virtual_clock
async def test_a_client_that_stays_away_is_reported_and_its_tail_is_unknown():
    async with service() as ours:
        (await ours.connect()).stop_listening()
        await let_pass(AFTER_RESET_S - 0.1)
        assert rows(stored_run(), "faults") == []
        await let_pass(0.2)
    assert [fault["kind"] for fault in rows(stored_run(), "faults")] == ["crash"]
    assert "the tail is unknown" in stored_run().warnings[0]


@on_a_virtual_clock
async def test_a_packet_that_no_client_may_send_ends_the_session_and_keeps_what_came_before():
    async with service() as ours:
        peer = await ours.connect()
        await peer.say(LABELS, batch(5), Status(), batch(7))
    assert ours.refusals == ["a client may not send Status"]
    assert fates(stored_run().spans) == (5, 0, 0)
