"""512 clients at once, and ten times the load that the service can take."""

import time

from tests.benchmarks.harness import Figure, scratch
from tests.support import Service, eventually, memory_mb, tell

CLIENTS, PROCESSES = 512, 4
# Clients of one process have a ring, a thread and a connection each, as if they were apart.
JOB = """
    import os, resource, sys, time
    import numpy as np
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    first, count, size, seconds, on_full = eval(os.environ["LOAD"])
    clients = [collector.connect(rank=first + n, on_full=on_full) for n in range(count)]
    random = np.random.default_rng(first)
    length = random.lognormal(8, 1, size).astype(np.int64)
    start, names = np.cumsum(length + 500), [f"kernel{n % 200}" for n in range(200)]
    for client in clients:
        client.add_spans(names, start[:200], length[:200])
    print(flush=True); input()
    sent, end = 200 * count, time.monotonic() + seconds
    while time.monotonic() < end:
        for client in clients:
            client.add_spans(names[sent % 199], start + sent * 10**4, length)
            sent += size
    for client in clients:
        client.flush(timeout_s=300)
        client.close()
    print(sent)
"""


def own_memory_mb(service):
    return memory_mb(service.process.pid, "RssAnon")  # the rings are the clients' own


def load(service, run, address, clients, size, seconds, on_full):
    """Returns the run's counts, what the clients counted, the time and the service's memory."""
    each, memory = clients // PROCESSES, []
    jobs = [
        service.job(
            JOB, run, COLLECTOR_ADDRESS=address, LOAD=repr((n * each, each, size, seconds, on_full))
        )
        for n in range(PROCESSES)
    ]
    for job in jobs:
        job.stdout.readline()
    eventually(lambda: len(service.status()["clients"]) == clients)
    started = time.monotonic()
    for job in jobs:
        tell(job)
    while any(job.poll() is None for job in jobs):
        memory.append(own_memory_mb(service))
        time.sleep(0.1)
    taken, sent = time.monotonic() - started, sum(int(job.communicate()[0]) for job in jobs)
    return service.closed_run(run).spans, sent, taken, memory


def figures():
    for transport in ("shared memory", "TCP"):
        with scratch() as folder, Service(folder, remote="tcp:0", cold=True) as service:
            address = service.remote if transport == "TCP" else service.address
            spans, sent, taken, memory = load(service, "many", address, CLIENTS, 4096, 15, "block")
        rate = f"{spans.stored / taken / 1e6:.1f} M/s"
        yield Figure(
            f"512 clients, {transport}: lost", rate, f"of {sent:,}", sent - spans.stored, "", 0
        )
        yield Figure("its memory", f"{max(memory):.0f} MB", "", max(memory), " MB", at_most=1000)
    with scratch() as folder, Service(folder, cold=True) as service:
        spans, sent, taken, memory = load(service, "over", service.address, 8, 32_768, 40, "drop")
    counted = spans.stored + spans.filtered + spans.dropped
    offered = f"{sent / taken / 1e6:.0f} M/s"
    yield Figure("overload", offered, "offered, over stored", sent / spans.stored, "x", at_least=10)
    yield Figure("its spans not counted", f"of {sent:,}", "", abs(sent - counted), "", at_most=0)
    early, late = max(memory[: len(memory) // 2]), max(memory[len(memory) // 2 :])
    against = f"in the first half {early:.0f} MB"
    yield Figure("its memory, growth", f"{late:.0f} MB", against, late / early, "x", at_most=1.1)
