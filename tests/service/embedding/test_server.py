import asyncio
import logging
import os
import signal
import subprocess
import sys
import threading

import pytest
import trio

import collector
from tests.support import REPOSITORY, fates, names

ADDRESS = "unix:c.sock"


@pytest.fixture(params=["trio", "asyncio"])
def run(request):
    return trio.run if request.param == "trio" else lambda main: asyncio.run(main())


def test_subscribers_and_events_get_everything_before_the_block_ends(run):
    plain, on_loop, threads, events = [], [], set(), []

    async def on_spans(batch):
        threads.add(threading.current_thread())
        on_loop.extend(zip(batch.names, batch.duration_ns, batch.step, strict=True))
        assert (batch.run, batch.rank) == ("r", 2)

    async def main():
        async with collector.serve(listen=ADDRESS) as server:
            server.subscribe(lambda batch: plain.extend(batch.names))
            server.subscribe(on_spans, kinds={"kernel"})
            with collector.connect(server.address, run="r", rank=2) as client, client.step(4):
                client.add_spans(["a", "b"], [1, 2], [5, 6])
                client.dump("x", [1.0])
                client.flush()  # blocks the loop, and must not deadlock
            async for event in server.events():
                events.append(event.kind)
                assert event.path.exists()
                if event.kind == "run_closed":
                    break

    run(main)
    assert (sorted(plain), on_loop) == (["a", "b", "step"], [("a", 5, 4), ("b", 6, 4)])
    assert threads == {threading.main_thread()}
    assert events == ["run_opened", "dump", "run_closed"]


def test_a_stuck_or_failing_subscriber_harms_no_other_and_its_misses_are_counted(run):
    go_on, slow_got, got, subscriptions = threading.Event(), [], [], []

    def slow(batch):
        go_on.wait()
        slow_got.append(len(batch))

    async def main():
        async with collector.serve(listen=ADDRESS) as server:
            for callback in (slow, lambda batch: 1 / 0, lambda batch: got.append(len(batch))):
                subscriptions.append(server.subscribe(callback))
            with collector.connect(ADDRESS, run="r", on_full="block") as client:
                for _ in range(10):
                    client.add_spans("k", range(100_000), 1)
                    client.flush()
            go_on.set()

    run(main)
    stuck, failing, healthy = (each.missed for each in subscriptions)
    assert stuck == 1_000_000 - sum(slow_got) > 0
    assert (failing, healthy, sum(got)) == (1_000_000, 0, 1_000_000)


def test_a_cancelled_subscription_gets_no_more(run):
    got = []

    async def main():
        async with collector.serve(listen=ADDRESS) as server:
            server.subscribe(got.append).cancel()
            with collector.connect(ADDRESS, run="r") as client:
                client.add_spans("k", [1], [1])

    run(main)
    assert (got, names(collector.open_run("runs/r"))) == ([], ["k"])


@pytest.mark.parametrize("library", ["trio", "asyncio"])
def test_cancelling_stores_the_run_and_leaves_nothing_behind(library):
    clients = []

    def state():
        return signal.getsignal(signal.SIGTERM), list(logging.root.handlers), logging.root.level

    async def serve(cancel, sleep):
        before = state()
        async with collector.serve(listen=ADDRESS):
            assert state() == before
            clients.append(collector.connect(ADDRESS, run="r"))
            clients[0].add_spans("k", [1], [1])
            cancel()
            await sleep(60)

    async def with_trio():
        with trio.CancelScope() as scope:
            await serve(scope.cancel, trio.sleep)
        assert scope.cancelled_caught

    async def with_asyncio():
        with pytest.raises(asyncio.CancelledError):
            await serve(asyncio.current_task().cancel, asyncio.sleep)

    trio.run(with_trio) if library == "trio" else asyncio.run(with_asyncio())
    assert os.listdir() == ["runs"]
    assert "collector-service" not in [thread.name for thread in threading.enumerate()]
    assert fates(collector.open_run("runs/r").spans) == (1, 0, 0)
    clients[0].close()


def test_two_services_run_side_by_side_but_not_at_one_address(run):
    async def main():
        async with collector.serve(listen=ADDRESS), collector.serve(listen="unix:other.sock"):
            with pytest.raises(collector.InputError, match="already running"):
                async with collector.serve(listen=ADDRESS):
                    pass
            assert os.stat("c.sock").st_mode & 0o777 == 0o600

    run(main)


def test_the_example_sees_its_jobs_operators():
    out = subprocess.check_output([sys.executable, REPOSITORY / "examples/embedded.py"], text=True)
    assert "'matmul': 1000" in out and out.count("dump /") == 2
