"""Spans a second from the socket to sealed files, and the service's memory meanwhile."""

import itertools
import socket
import subprocess
import sys
import time

import numpy as np

import collector
from collector.protocol.packets import Goodbye, Label, Labels, Spans
from tests.benchmarks.harness import Figure, alternate, scratch, warm_pages
from tests.support import Service, memory_mb

BATCH = 32_768
BARE_LOOP = """
import os, socket, sys, trio, zlib
async def main():
    stream = trio.SocketStream(trio.socket.socket(fileno=int(sys.argv[1])))
    fd = os.open(sys.argv[2], os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    await stream.send_all(b"ready")
    checksum = 0
    while data := await stream.receive_some(1 << 20):
        checksum = zlib.crc32(data, checksum)
        os.write(fd, data)
    await stream.aclose()
trio.run(main)
"""


def batches(count):
    """48 bytes a span, as the peer's records have, with times as irregular as a real job's."""
    random = np.random.default_rng(0)
    duration = random.lognormal(8, 1, BATCH).astype(np.int64)
    start, row = np.cumsum(duration + 500), np.arange(BATCH)
    label, thread = random.integers(0, 200, BATCH, np.int32), np.zeros(BATCH, np.int32)
    for index in range(-(-count // BATCH)):
        ids = row + index * BATCH
        yield Spans(
            label=label,
            start_ns=start + index * start[-1],
            duration_ns=duration,
            self_ns=duration,
            id=ids,
            step=ids >> 12,
            device=thread,
        )


def through_the_service(service, run, count):
    with service.raw_client(run) as client:
        labels = (Label(id=n, name=f"kernel{n}", kind="kernel") for n in range(200))
        started = time.perf_counter()
        client.send(Labels(labels=tuple(labels)))
        for batch in batches(count):
            client.send(batch)
        client.send(Goodbye())
        client.wait_closed(600)  # the run is sealed and synced by then
        seconds = time.perf_counter() - started
    stored = collector.open_run(service.output / run).spans.stored
    assert stored >= count
    return stored / seconds / 1e6


def through_the_bare_loop(folder, count):
    records = np.random.default_rng(0).bytes(48 * BATCH)
    warm_pages(folder, 96 * count)
    ours, theirs = socket.socketpair()
    command = [sys.executable, "-c", BARE_LOOP, str(theirs.fileno()), folder / "bare"]
    with ours, subprocess.Popen(command, pass_fds=[theirs.fileno()]):
        theirs.close()
        ours.recv(5)
        started = time.perf_counter()
        for _ in range(count // BATCH):
            ours.sendall(records)
        ours.shutdown(socket.SHUT_WR)
        ours.recv(1)
        seconds = time.perf_counter() - started
    (folder / "bare").unlink()
    return count // BATCH * BATCH / seconds / 1e6


def peak_memory_mb(count):
    with scratch() as folder, Service(folder, cold=True) as service:
        through_the_service(service, "run", count)
        return memory_mb(service.process.pid)


def figures():
    names = map(str, itertools.count())
    with scratch() as folder, Service(folder, cold=True) as service:
        ours, peer = alternate(
            9,
            lambda: through_the_service(service, next(names), 10_000_000),
            lambda: through_the_bare_loop(folder, 10_000_000),
        )
    against = f"bare trio loop {peer:.1f} M/s"
    yield Figure(
        "spans a second", f"{ours:.1f} M/s", against, ours / peer, "x", at_least=0.2, aim=0.5
    )
    # The peak comes when two seals overlap, which one short run may miss.
    few, many = max(peak_memory_mb(5_000_000) for _ in range(4)), peak_memory_mb(50_000_000)
    yield Figure("service memory, 50 M spans", f"{many:.0f} MB", "", many, " MB", at_most=300)
    against = f"at 5 M spans {few:.0f} MB"
    yield Figure("service memory, growth", f"{many:.0f} MB", against, many / few, "x", at_most=1.1)
