import collections
import decimal
import gzip
import json

import collector
from tests.support import cli, rows


def test_alexnet_lists_its_tasks_with_the_files_own_times(data):
    trace = data / "kineto/alexnet.json.gz"
    cli("import", trace, "-o", "r")
    text = cli("summary", "r", "--table", "task_time", "--format", "json").stdout
    tasks = json.loads(text, parse_float=decimal.Decimal)
    kinds = collections.Counter(task["kernel_type"] for task in tasks)
    assert kinds == {"KERNEL": 79, "MEMCPY": 16, "MEMSET": 3}
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    own = [e for e in events if e.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
    assert sorted((t["task_start(us)"], t["task_time(us)"], t["kernel_name"]) for t in tasks) == (
        sorted((event["ts"], event["dur"], event["name"]) for event in own)
    )


def test_the_launch_rule_applies_to_an_import(data):
    trace = data / "kineto/alexnet.json.gz"
    cli("import", trace, "-o", "r", "--kernel-name", "*gemm*", "--launch-count", 4)
    tasks = rows(collector.open_run("r"), "task_time")
    assert len(tasks) == 4 and all("gemm" in task["kernel_name"] for task in tasks)
