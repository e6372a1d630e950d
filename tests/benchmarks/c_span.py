"""A span of the C client, against its two clock reads."""

import statistics
import subprocess

from tests.benchmarks.harness import Figure, scratch
from tests.support import Service, cli

SOURCE = """
#include "collector.h"
enum { COUNT = 200000 };
int main(int count, char **words) {
    collector_client *client = collector_connect(words[count - 1], "run");
    const uint32_t label = collector_label(client, "work", "range");
    for (int round = 0; client && round < 30; round++) {
        const int64_t start = collector_now_ns();
        for (int i = 0; i < COUNT; i++) collector_now_ns(), collector_now_ns();
        const int64_t middle = collector_now_ns();
        for (int i = 0; i < COUNT; i++) {
            collector_span span;
            collector_begin(client, &span, label);
            collector_end(&span);
        }
        const int64_t end = collector_now_ns();
        printf("%f %f\\n", (double)(end - middle) / COUNT, (double)(middle - start) / COUNT);
        collector_flush(client);
    }
    collector_close(client);
}
"""


def figures():
    with scratch() as folder, Service(folder, cold=True) as service:
        include = cli("header", "--dir").stdout.strip()
        build = ["cc", "-O2", f"-I{include}", "-x", "c", "-", "-o", folder / "job", "-pthread"]
        subprocess.run(build, input=SOURCE, text=True, check=True)
        lines = subprocess.check_output([folder / "job", service.address], text=True).splitlines()
        assert service.closed_run().spans.stored == 6_000_000
    columns = zip(*(map(float, line.split()) for line in lines), strict=True)
    ours, peer = map(statistics.median, columns)
    against = f"two clock reads {peer:.0f} ns"
    yield Figure("span in C", f"{ours:.0f} ns", against, ours / peer, "x", at_most=2)
