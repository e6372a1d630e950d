"""Deaths that no service saw: it was killed too, or the process that died was no client of it."""

import contextlib
import os
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from collector.analysis.reading.dataset import Dataset
from collector.analysis.reading.jobs import invocations, jobs
from collector.store.journal import Ending, read_endings
from collector.vocabulary.clients import ClientRecord
from collector.vocabulary.invocations import Invocation
from collector.vocabulary.names import DATA_WORKER

Report = dict[str, Any]

KILLED_UNSEEN = "was killed, or its service was"
_SAME_BOOT_NS = 60 * 10**9  # how far a host's clock may have been set since


def unseen_deaths(dataset: Dataset, reported: set[int]) -> Iterator[Report]:
    """`reported` are the clients whose crash or exception has a report already."""
    if dataset.selection.steps is not None:
        return  # their steps are not known
    chosen = {record.client: record for record in dataset.clients}
    for folder in dataset.folders:
        started_by, endings = invocations(folder), read_endings(folder.path)
        facts = folder.table("facts").to_pylist()
        helpers = {fact["client"] for fact in facts if fact["value"] == DATA_WORKER}
        explained = {started_by[client].id for client in reported if client in started_by}
        for name, ending in endings.items():
            is_chosen = dataset.selection.ranks is None and _is_its_ending(dataset, name)
            if ending.status < 0 and name not in explained and is_chosen:
                yield _ended_by_signal(ending)
        for client in sorted(folder.abandoned & chosen.keys() - reported - helpers):
            is_known = started_by.get(client, Invocation()).id in endings
            if not is_known and not _is_running(chosen[client]):
                yield _killed_unseen(chosen[client])


def _is_its_ending(dataset: Dataset, invocation: str) -> bool:
    """A command's end is that of the last job that it has started."""
    every = jobs(dataset)
    own = [each for each in every if invocation in each.started_by] or every
    return dataset.job is None or dataset.job.number == own[-1].number


def without_faults(dataset: Dataset) -> str:
    """What to say of a run that has no report. Its command may have failed all the same."""
    endings = (each for folder in dataset.folders for each in read_endings(folder.path).values())
    if (status := max((each.status for each in endings), default=0)) > 0:
        return (
            f"No fault was seen, but the command exited with status {status}. An exception is seen "
            "only in a process that imports torch or collector: see the job's own output."
        )
    return "No faults."


def _ended_by_signal(ending: Ending) -> Report:
    cause = f"signal {-ending.status}"
    with contextlib.suppress(ValueError):
        cause = signal.Signals(-ending.status).name
    cause += f", {ending.killed_for_memory}" if ending.killed_for_memory else ""
    note = "`collector run` saw its command end so. What it was doing was not recorded."
    return _report(cause, ending.rank, ending.pid, ending.host, ending.time_ns) | {"note": note}


def _killed_unseen(client: ClientRecord) -> Report:
    note = (
        "Its service was killed, so nothing saw how it ended. A scheduler that kills all of a "
        "job's processes does this. If only the service died, the job may have gone on unrecorded."
    )
    report = _report(KILLED_UNSEEN, client.rank, client.pid, client.host, None)
    return report | {"unseen": True, "note": note}


def _report(cause: str, rank: int, pid: int, host: str, time_ns: int | None) -> Report:
    when = {"step": None, "time_ns": time_ns}
    return {"kind": "crash", "cause": cause, "rank": rank, **when, "pid": pid, "host": host}


def _is_running(client: ClientRecord) -> bool:
    """Only a process on this host can be seen to be."""
    boot_ns = time.time_ns() - time.monotonic_ns()
    if client.host != os.uname().nodename or abs(client.epoch_offset_ns - boot_ns) > _SAME_BOOT_NS:
        return False
    try:
        state = Path(f"/proc/{client.pid}/stat").read_bytes().rpartition(b")")[2].split()[0]
    except (OSError, IndexError):
        return False
    return state not in (b"Z", b"X")
