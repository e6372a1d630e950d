"""The reference job under `collector run`, against the bare job and torch.profiler."""

import collections
import itertools
import json
import operator
import os
import statistics
import subprocess
import sys
import time

import collector
from collector.store.layout import size_bytes
from tests.benchmarks.harness import Figure, against, alternate, scratch
from tests.support import COLLECTOR, SHARED, cli

JOB = SHARED / "workloads/train_transformer.py"
# The reference job, waiting for a line before every fifth step and printing those steps' times.
IN_TURNS = f"""
import runpy, sys, time, torch
zero_grad, times = torch.optim.Optimizer.zero_grad, []
def at_step(self):
    times.append(time.perf_counter())
    if len(times) == 6:
        print(*(b - a for a, b in zip(times[1:], times[2:])), flush=True)
        if not sys.stdin.readline(): sys.exit()
        times[:] = [time.perf_counter()]
    zero_grad(self)
torch.optim.Optimizer.zero_grad = at_step
sys.argv = ["job", "--steps", "1000000"]
runpy.run_path({str(JOB)!r}, run_name="__main__")
"""


class InTurns:
    """This machine's speed drifts by more than we measure, so jobs take turns of five steps."""

    def __init__(self, *prefix, setup=""):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        command = [*map(str, prefix), sys.executable, "-c", setup + IN_TURNS]
        self.process = subprocess.Popen(command, text=True, **pipes)
        self.process.stdout.readline()

    def __call__(self):
        print(file=self.process.stdin, flush=True)
        return statistics.fmean(map(float, self.process.stdout.readline().split())) * 1e3


def step_times(folder, trial):
    """For one set of processes. Each has its own luck with memory layout, so there are several."""
    bare, ours = InTurns(), InTurns(*COLLECTOR, "run", "-o", folder / f"on{trial}")
    paused = InTurns(*COLLECTOR, "run", "--paused", "-o", folder / f"paused{trial}")
    again = InTurns(*COLLECTOR, "run", "--paused", "-o", folder / f"again{trial}")
    capture = [*COLLECTOR, "capture", "--num-steps", "5", "--run", f"again{trial}"]
    with subprocess.Popen(capture, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            again()
    times = alternate(40, bare, ours, paused, again)
    for job in (bare, ours, paused, again):
        job.process.communicate()
    assert collector.open_run(folder / f"again{trial}").spans.stored > 10_000
    return times


def timed(*command):
    started = time.perf_counter()
    done = subprocess.run(list(map(str, command)), capture_output=True, check=True)
    return time.perf_counter() - started, json.loads(done.stdout)


def figures():
    if not JOB.exists():
        print(f"skipped the PyTorch figures: {JOB} is absent")
        return
    job, names = [sys.executable, JOB], map(str, itertools.count())
    with scratch() as folder:
        os.environ["XDG_RUNTIME_DIR"] = str(folder)  # so that `capture` reaches no other job
        cli("run", "-o", folder / "warm", *job, "--steps", 1)  # compiles the observer
        trials = [step_times(folder, trial) for trial in range(7)]
        bare, ours, paused, again = zip(*trials, strict=True)
        yield against("step time", ours, "bare job", bare, at_most=1.2, aim=1.12)
        yield against("step time, paused", paused, "bare job", bare, at_most=1.02)
        yield against("paused after a capture", again, "bare job", bare, at_most=1.02)

        results = collections.defaultdict(list)

        def whole(key, *command):
            seconds, result = timed(*command, "--steps", 50)
            results[key].append(result)
            return seconds

        def medians(field):
            return (statistics.median(each[field] for each in results[k]) for k in ("peer", "bare"))

        ours, peer, alone = alternate(
            3,
            lambda: whole("ours", *COLLECTOR, "run", "-o", folder / next(names), *job),
            lambda: whole("peer", *job, "--torch-profiler"),
            lambda: whole("bare", *job),
        )
        beside = f"torch.profiler {peer:.1f} s, bare {alone:.1f} s"
        yield Figure(
            "start to table", f"{ours:.1f} s", beside, ours / peer, "x", at_most=0.25, aim=0.17
        )
        slow, quick = medians("mean_step_ms")
        beside = f"bare job {quick:.2f} ms"
        yield Figure("step time of torch.profiler", f"{slow:.2f} ms", beside, slow / quick, "x")

        more = operator.sub(*medians("max_rss_mb"))
        for steps in (200, 2000):
            path = folder / next(names)
            _, result = timed(*COLLECTOR, "run", "-o", path, *job, "--steps", steps)
            extra = result["max_rss_mb"] - timed(*job, "--steps", steps)[1]["max_rss_mb"]
            beside = f"torch.profiler, 50 steps +{more:.0f} MB"
            yield Figure(
                f"job's memory, {steps} steps",
                f"+{extra:.0f} MB",
                beside,
                extra,
                " MB",
                64,
                aim=16,
            )
        run = collector.open_run(path)
        operators = sum(run.table("op_statistic")["Count"].to_pylist())
        each = size_bytes(path) / operators
        yield Figure("disk for an operator", f"{each:.1f} B", "", each, " B", at_most=14, aim=8)
        stored = f"{run.spans.stored:,} stored"
        yield Figure("spans dropped", stored, "", run.spans.dropped, "", at_most=0)
