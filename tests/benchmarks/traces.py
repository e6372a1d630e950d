"""`summary` of a large trace, against HolisticTraceAnalysis, and at ten times the size."""

import gzip
import os
import re
import shutil
import subprocess
import sys
import time

from tests.benchmarks.harness import PEAK, Figure, alternate, scratch
from tests.support import COLLECTOR, REPOSITORY, SHARED

TRACE = SHARED / "data/kineto/large_training.json.gz"
# An environment of its own: with pandas installed, pyarrow would import it in ours too.
PEER_PYTHON = os.environ.get("HTA_PYTHON", REPOSITORY / ".venv/hta/bin/python")
PEER = """
import sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1])
analysis.get_gpu_kernel_breakdown(visualize=False)
analysis.get_temporal_breakdown(visualize=False)
"""


def ten_times(path):
    """The trace's events again and again, each time later and with ids of their own."""
    head, events = gzip.decompress(TRACE.read_bytes()).split(b'"traceEvents": [', 1)
    events = events[: events.rindex(b"]")]
    shifts = {b'"ts": ': 2_000_000, b"ProfilerStep#": 5, b'id": ': 10**6, b'"correlation": ': 10**6}
    pattern = re.compile(rb'("ts": |ProfilerStep#|(?<=External )id": |"correlation": )([0-9]+)')
    with gzip.open(path, "wb", 1) as file:
        file.write(head + b'"traceEvents": [')
        for n in range(10):
            later = pattern.sub(
                lambda m, n=n: b"%b%d" % (m[1], int(m[2]) + n * shifts[m[1]]), events
            )
            file.write(b"," * bool(n) + later)
        file.write(b"]}")


def figures():
    if not TRACE.exists():
        print(f"skipped the trace figures: {TRACE} is absent")
        return
    peaks = {}

    def timed(key, *command):
        started = time.perf_counter()
        peaks[key] = float(subprocess.check_output([sys.executable, "-c", PEAK, *command]))
        return time.perf_counter() - started

    with scratch() as folder:
        (folder / "peer").mkdir()
        shutil.copy(TRACE, folder / "peer")
        ten_times(folder / "ten.json.gz")
        ours, peer, ten = alternate(
            9,
            lambda: timed("ours", *COLLECTOR, "summary", TRACE),
            lambda: timed("peer", PEER_PYTHON, "-c", PEER, folder / "peer"),
            lambda: timed("ten", *COLLECTOR, "summary", folder / "ten.json.gz"),
        )
    against = f"HolisticTraceAnalysis {peer:.1f} s"
    yield Figure(
        "summary of a trace", f"{ours:.2f} s", against, ours / peer, "x", at_most=0.2, aim=0.1
    )
    mine, against = f"{peaks['ours']:.0f} MB", f"HolisticTraceAnalysis {peaks['peer']:.0f} MB"
    yield Figure("its memory", mine, against, peaks["ours"] / peaks["peer"], "x", at_most=1)
    yield Figure("ten times the trace", f"{ten:.1f} s", f"once {ours:.2f} s", ten / ours, "x", 10)
    yield Figure("its memory", f"{peaks['ten']:.0f} MB", "", peaks["ten"], " MB", at_most=600)
