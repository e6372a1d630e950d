"""Holds the table `lines` against the timers of `mixed_job.py`."""

import collections
import json
import sys
from pathlib import Path

import collector
from tests.support import cli, rows

JOB = Path(__file__).with_name("mixed_job.py")


def record_mixed(folder, *arguments):
    """The job's own seconds for each function, and the sums of that function's rows."""
    timers = json.loads(cli("run", "-o", folder, sys.executable, JOB, *arguments).stdout)
    ours = collections.defaultdict(collections.Counter)
    for row in rows(collector.open_run(folder), "lines"):
        if row["Function"] in timers:
            ours[row["Function"]].update({k: v for k, v in row.items() if k.endswith("(us)")})
    return timers, ours


def worst_error(timers, ours):
    """In points of a share."""
    whole = sum(each["Time(us)"] for each in ours.values())
    return max(
        100 * abs(ours[name]["Time(us)"] / whole - seconds / sum(timers.values()))
        for name, seconds in timers.items()
    )
