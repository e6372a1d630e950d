"""The memory of tables, SQL and exports that read every span, at two lengths of a run."""

import subprocess
import sys
import time

import numpy as np

import collector
from tests.benchmarks.harness import PEAK, Figure, scratch
from tests.support import COLLECTOR, Service

# Both have several full files, so that a few bytes held for each span would show between them.
SHORT_SPANS, LONG_SPANS = 2_000_000, 6_000_000
STEP_SPANS = 5000
COMMANDS = {
    "op_summary as CSV": ["summary", "--table", "op_summary", "--format", "csv"],
    "task_time as text": ["summary", "--table", "task_time"],
    "step_breakdown": ["summary", "--table", "step_breakdown"],
    "why, of kernels": ["why"],
    "query, all spans sorted": ["query", "FROM spans ORDER BY duration_ns", "--format", "csv"],
    "export to perfetto": ["export", "--to", "perfetto", "-o", "/dev/null"],
    "export to msprof": ["export", "--to", "msprof", "-o", "out"],
    "export to torch-npu": ["export", "--to", "torch-npu", "-o", "out"],
}


def record(service, run, count):
    """Kernels on two devices by turns, so that the stored order is far from the tables'."""
    random = np.random.default_rng(0)
    names = [f"kernel {number}" for number in random.integers(0, 500, STEP_SPANS)]
    with collector.connect(service.address, run=run, on_full="block") as client:
        for step in range(count // STEP_SPANS):
            start = (step * STEP_SPANS + np.arange(STEP_SPANS)) * 10_000
            lengths = random.integers(1, 9000, STEP_SPANS)
            client.add_spans(names, start, lengths, device=step % 2, step=step)
            client.add_spans("step", start[:1], STEP_SPANS * 10_000, kind="step", step=step)
    return service.closed_run(run).path


def peak_mb(arguments, run):
    with scratch() as folder:
        command = [sys.executable, "-c", PEAK, *COLLECTOR, *arguments, run]
        return float(subprocess.check_output(command, cwd=folder))


def figures():
    with scratch() as folder, Service(folder, cold=True) as service:
        short, long = record(service, "short", SHORT_SPANS), record(service, "long", LONG_SPANS)
        for name, arguments in COMMANDS.items():
            short_mb, started = peak_mb(arguments, short), time.perf_counter()
            long_mb = peak_mb(arguments, long)
            ours = f"{LONG_SPANS / 1e6:g} M spans, {time.perf_counter() - started:.0f} s"
            peer = f"{short_mb:.0f} MB at {SHORT_SPANS / 1e6:g} M"
            yield Figure(name, ours, peer, long_mb, " MB", at_most=600, aim=300)
