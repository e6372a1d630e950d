"""The search for a NaN on the reference job, and a dump far larger than any buffer."""

import os

import numpy as np

import collector
from tests.benchmarks.harness import Figure, against, alternate, scratch
from tests.benchmarks.pytorch import JOB, InTurns
from tests.support import COLLECTOR, Service, cli, memory_mb


def step_times(folder, trial):
    search = [*COLLECTOR, "run", "--find-nan", "-o"]
    jobs = [
        InTurns(),
        InTurns(setup="import torch; torch.autograd.set_detect_anomaly(True)"),
        InTurns(*search, folder / f"op{trial}"),
        InTurns(*search, folder / f"step{trial}", "--level", "step"),
    ]
    times = alternate(20, *jobs)
    for job in jobs:
        job.process.communicate()
    for name in ("op", "step"):
        cli("nan", folder / f"{name}{trial}")  # it searched to the end, and found nothing
    return times


def figures():
    with scratch() as folder, Service(folder, cold=True) as service:
        tensor = np.arange(1 << 29, dtype=np.int32)
        with collector.connect(service.address, run="run") as client:
            client.dump("large", tensor)
            client.flush(timeout_s=600)
        assert np.array_equal(service.closed_run().load_dump(0)["input.0"], tensor)
        peak = memory_mb(service.process.pid)
        del tensor
    yield Figure("service memory, 2 GiB dump", f"{peak:.0f} MB", "", peak, " MB", at_most=300)
    if not JOB.exists():
        print(f"skipped the NaN search's figures: {JOB} is absent")
        return
    with scratch() as folder:
        os.environ["XDG_RUNTIME_DIR"] = str(folder)
        trials = [step_times(folder, trial) for trial in range(7)]
    bare, peer, ours, cheap = zip(*trials, strict=True)
    yield against("--find-nan", ours, "bare job", bare, at_most=2.8, aim=1.4)
    yield against("--find-nan", ours, "detect_anomaly", peer, at_most=1)
    yield against("--find-nan --level step", cheap, "bare job", bare, at_most=1.3)
