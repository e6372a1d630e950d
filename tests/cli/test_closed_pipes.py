"""A check's exit status is its verdict, however little of its output is read."""

import os
import subprocess

import pytest

from tests.support import COLLECTOR, cli, python

HEALTHY = """
    import numpy as np
    for _ in range(12):
        with collector.step():
            collector.dump("loss", np.ones(2))
"""
SLOW_BAD_AND_DYING = """
    import time
    import numpy as np
    for _ in range(12):
        with collector.step():
            collector.dump("loss", np.full(2, np.nan))
            time.sleep(0.2)
    raise ValueError("no more data")
"""
CHECKS = [
    ["faults", "bad"],
    ["nan", "bad"],
    ["diff", "good", "bad", "--tensors"],
    ["diff", "good", "bad", "--fail-above", "10"],
]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    cli("run", "-o", folder / "good", "--", *python(HEALTHY))
    cli("run", "-o", folder / "bad", "--", *python(SLOW_BAD_AND_DYING), status=1)
    return folder


@pytest.mark.parametrize("output_format", ["text", "csv", "json"])
@pytest.mark.parametrize("closes_stderr", [False, True])
@pytest.mark.parametrize("check", CHECKS, ids=" ".join)
def test_a_check_fails_also_when_nobody_reads_it(runs, check, closes_stderr, output_format):
    reading, closed = os.pipe()
    os.close(reading)
    done = subprocess.run(
        [*COLLECTOR, *check, "--format", output_format],
        cwd=runs,
        stdout=closed,
        stderr=closed if closes_stderr else subprocess.PIPE,
    )
    os.close(closed)
    assert done.returncode == 1
    assert b"Traceback" not in (done.stderr or b"")


@pytest.mark.parametrize(
    ("command", "status"),
    [
        (["summary", "good"], 0),
        (["faults", "good"], 0),
        (["faults", "bad"], 1),
        (["run", "-o", "other", "--", "sh", "-c", "exit 7"], 7),
    ],
)
def test_a_command_needs_no_stdout(runs, command, status):
    closing = ["sh", "-c", '"$@" >&-', "sh"]
    done = subprocess.run([*closing, *COLLECTOR, *command], cwd=runs, stderr=subprocess.PIPE)
    assert done.returncode == status
    assert b"Traceback" not in done.stderr
