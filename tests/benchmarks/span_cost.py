"""The cost of `with span(...)`, against viztracer's `log_event`."""

import subprocess
import sys

from tests.benchmarks.harness import Figure, alternate, scratch
from tests.support import Service, python

COUNT = 200_000
LOOP = f"""
import time
def loop(span):
    started = time.perf_counter()
    for _ in range({COUNT}):
        with span("work"):
            pass
    return (time.perf_counter() - started) / {COUNT} * 1e6
"""
OURS = f"""{LOOP}
loop(collector.span), loop(collector.span)
print(loop(collector.span))
counts = collector.flush()
assert counts is None or counts.stored == 3 * {COUNT}, counts
"""
PEER = f"""{LOOP}
import viztracer
tracer = viztracer.VizTracer(verbose=0)
tracer.start()
loop(tracer.log_event), loop(tracer.log_event)
print(loop(tracer.log_event))
tracer.stop()
"""


def figures():
    with scratch() as folder, Service(folder) as service:
        ours, peer, idle = alternate(
            7,
            lambda: float(service.run_job(OURS)),
            lambda: float(subprocess.check_output([sys.executable, "-c", PEER])),
            lambda: float(subprocess.check_output(python(OURS), env={"XDG_RUNTIME_DIR": folder})),
        )
    against = f"viztracer {peer:.2f} us"
    yield Figure(
        "with span(...)", f"{ours:.2f} us", against, ours / peer, "x", at_most=0.5, aim=0.2
    )
    yield Figure("with span(...), no service", f"{idle:.2f} us", against, idle / peer, "x")
