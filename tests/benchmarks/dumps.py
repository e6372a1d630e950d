"""The caller's wait for a dump, and the sustained rate, against `np.save`."""

import itertools
import shutil
import statistics
import time

import numpy as np

import collector
from tests.benchmarks.harness import Figure, alternate, scratch, warm_pages
from tests.support import Service, eventually

TENSOR = np.random.default_rng(0).standard_normal(1 << 20, np.float32)  # 4 MiB
COUNT = 128


def timed(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def figures():
    names = map(str, itertools.count())
    with scratch() as folder, Service(folder, cold=True) as service:

        def wait_until_stored(count):
            eventually(lambda: service.status()["clients"][0]["dumps_stored"] == count)

        def ours(measure):
            with collector.connect(service.address, run=(name := next(names))) as client:
                for _ in range(10):  # so that the staging buffer's pages exist
                    client.dump("warm", [TENSOR])
                wait_until_stored(10)
                warm_pages(folder, 2 * COUNT * TENSOR.nbytes)
                result = measure(client)
            service.closed_run(name)
            shutil.rmtree(service.output / name)
            return result

        def one_at_a_time(client):
            """Ours and the peer take turns, each after the same pause, as in a job's step."""
            ours, peer = [], []
            for index in range(20):
                time.sleep(0.02)
                ours.append(timed(lambda: client.dump("x", [TENSOR])))
                wait_until_stored(11 + index)
                time.sleep(0.02)
                peer.append(save_once())
            return statistics.median(ours), statistics.median(peer)

        def back_to_back(client):
            def work():
                for _ in range(COUNT):
                    client.dump("x", [TENSOR])
                wait_until_stored(10 + COUNT)

            return timed(work) / COUNT

        def save_once():
            """To a new file that is then removed, so the page cache is warm: its best case."""
            seconds = timed(lambda: np.save(folder / "peer.npy", TENSOR))
            (folder / "peer.npy").unlink()
            return seconds

        def save_many():
            """The same work as ours: as many files, all kept, on pages that were warmed alike."""
            warm_pages(folder, 2 * COUNT * TENSOR.nbytes)
            paths = [folder / f"peer{index}.npy" for index in range(COUNT)]
            seconds = timed(lambda: [np.save(path, TENSOR) for path in paths])
            for path in paths:
                path.unlink()
            return seconds / COUNT

        waits = [ours(one_at_a_time) for _ in range(5)]
        wait, saving = map(statistics.median, zip(*waits, strict=True))
        each, kept, reused = alternate(
            15,
            lambda: ours(back_to_back),
            save_many,
            lambda: statistics.median(save_once() for _ in range(COUNT)),
        )
    mine, against = f"{wait * 1e3:.2f} ms", f"np.save {saving * 1e3:.2f} ms"
    yield Figure("wait for a 4 MiB dump", mine, against, wait / saving, "x", at_most=0.6, aim=0.3)
    ours, peer = rate(each), f"np.save, files kept {rate(kept)}"
    yield Figure("sustained dump rate", ours, peer, kept / each, "x", at_least=0.4, aim=0.7)
    yield Figure(
        "sustained dump rate", ours, f"np.save, each deleted {rate(reused)}", reused / each, "x"
    )


def rate(seconds):
    return f"{TENSOR.nbytes / 1e9 / seconds:.2f} GB/s"
