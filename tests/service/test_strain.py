"""The service stays up, and stays small, whatever its peers and its application do."""

import asyncio
import contextlib
import resource
import socket
import subprocess
import sys
import textwrap
import threading

import pytest

import collector
from collector.errors import BusyError
from collector.protocol import codec
from collector.service.pipeline import subscribers
from tests.support import Service, eventually, fates, names, tell


def test_a_peer_that_leaves_in_the_middle_of_a_large_greeting_is_let_go(tmp_path):
    with Service(tmp_path, remote="tcp:0", config="service.greeting-timeout-s = 600") as service:
        with socket.create_connection(("127.0.0.1", service.remote.rpartition(":")[2])) as peer:
            peer.sendall(codec.LENGTH.pack(100_000) + bytes(50_000))
            peer.shutdown(socket.SHUT_WR)
            peer.settimeout(60)
            assert peer.recv(1) == b""
        service.stop()


def test_at_the_descriptor_limit_clients_are_refused_and_status_answers(cold_service):
    resource.prlimit(cold_service.process.pid, resource.RLIMIT_NOFILE, (120, 120))
    with contextlib.ExitStack() as clients:
        with pytest.raises(BusyError, match="ulimit -n"):
            for _ in range(120):
                clients.enter_context(cold_service.raw_client())
        assert 10 < len(cold_service.status()["clients"]) < 120
    eventually(lambda: not cold_service.status()["clients"])
    cold_service.run_job("with collector.span('a'): pass", run="later")
    assert names(cold_service.closed_run("later")) == ["a"]
    assert "Traceback" not in cold_service.log


def test_leaving_the_block_does_not_wait_for_a_slow_subscriber_without_bound(monkeypatch):
    monkeypatch.setattr(subscribers, "PATIENCE_S", 0.2)
    has_left, got = threading.Event(), []

    def slow(batch):
        has_left.wait(0.1)  # it keeps making progress, which once renewed the wait
        got.append(len(batch))

    async def main():
        async with collector.serve(listen="unix:c.sock") as server:
            subscription = server.subscribe(slow)
            with collector.connect(server.address, run="r") as client:
                for _ in range(3000):
                    client.add_spans("k", [1], [1])
        has_left.set()
        return subscription

    assert 0 < asyncio.run(main()).missed <= 3000
    assert fates(collector.open_run("runs/r").spans) == (3000, 0, 0)


def test_several_workers_of_one_application_record_into_one_run():
    worker = textwrap.dedent("""
        import asyncio, sys, collector
        async def lifespan():
            async with collector.serve(listen="unix:c.sock", output="runs") as server:
                with collector.connect(server.address, run="web") as client:
                    print(server.address, flush=True); input()
                    with client.span(sys.argv[1]): pass
        asyncio.run(lifespan())
    """)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = [subprocess.Popen([sys.executable, "-c", worker, name], **pipes) for name in "abc"]
    assert len({each.stdout.readline() for each in workers}) == 3
    for each in workers:  # one at a time, so that some outlive the one that has the socket
        with each:
            tell(each)
        assert each.returncode == 0
    run = collector.open_run("runs/web")
    assert (names(run), run.warnings) == (["a", "b", "c"], [])
