"""Tells the rank that failed from those that were ended for it."""

import re
from collections.abc import Iterator
from typing import Any

from collector.analysis.reading.dataset import Dataset, Selection
from collector.analysis.reading.jobs import attempts_by_client, invocations_by_client
from collector.vocabulary.invocations import Invocation

EXITED = "it exited while the other ranks still ran"
ENDINGS = ("crash", "exception")
_LOST_A_PEER = re.compile(r"(?i)connection (closed|reset) by peer|remote process exited")
_SEEN_LATE_NS = 2 * 10**9  # a death may be reported after the errors that it causes
_GRACE_NS = 60 * 10**9  # in which a launcher ends the other ranks


def mark_consequences(dataset: Dataset, reports: list[dict[str, Any]]) -> None:
    """Gives `ended_for`, the rank that failed, to each report that only follows from another."""
    endings = [n for n in reports if n["kind"] in ENDINGS and n["time_ns"]]
    failures = [each for each in endings if not _may_follow(each)]
    for attempt in {n["attempt"] for n in endings} - {n["attempt"] for n in failures}:
        failures += _terminated_first(dataset, [n for n in endings if n["attempt"] == attempt])
    for report in (each for each in endings if each not in failures):
        earliest_ns = -_SEEN_LATE_NS * (report["kind"] == "exception")
        for failure in (each for each in failures if each["attempt"] == report["attempt"]):
            is_near = earliest_ns <= report["time_ns"] - failure["time_ns"] <= _GRACE_NS
            if is_near and failure["rank"] != report["rank"]:
                report.setdefault("ended_for", failure["rank"])


def _terminated_first(dataset: Dataset, endings: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The report, if any, of a rank whose SIGTERM did not come from its launcher.

    A scheduler ends all ranks at once, and then none has failed. But one has if it alone got the
    signal, or if its torchrun has gone on to restart the same ranks.
    """
    attempts, number = dataset.once(attempts_by_client), endings[0]["attempt"]
    whole = dataset.selecting(Selection())
    own, following = (
        [each for each in whole.clients if attempts[each.client] == n] for n in (number, number + 1)
    )
    told = invocations_by_client(dataset)
    before, after = ([told.get(n.client, Invocation()) for n in each] for each in (own, following))
    ranks = {each.rank for each in own}
    has_all = ranks == {each["rank"] for each in endings}
    has_all &= {each.world_size for each in before} <= {"", str(len(ranks))}
    is_restarted = ranks == {each.rank for each in following}
    is_restarted &= {each.requeues for each in before} == {each.requeues for each in after}
    terminated = sorted((n for n in endings if n["kind"] == "crash"), key=lambda n: n["time_ns"])
    return terminated[:1] if has_all and (is_restarted or len(terminated) == 1) else []


def early_exits(dataset: Dataset, reports: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """A report for a rank that left no fault, where those of all the others only follow from it.

    An exit is no fault by itself. But nothing else cuts the peers off, or has torchrun restart.
    """
    attempts = dataset.once(attempts_by_client)
    for attempt in {each["attempt"] for each in reports}:
        endings = [n for n in reports if n["attempt"] == attempt and n["kind"] in ENDINGS]
        is_cut_off = any(each["kind"] == "exception" for each in endings)
        if not (endings and all(map(_may_follow, endings))):
            continue
        reported = {each["rank"] for each in endings}
        silent = [
            n for n in dataset.clients if attempts[n.client] == attempt and n.rank not in reported
        ]
        has_exited = len({n.rank for n in silent}) == 1 and all(n.state == "closed" for n in silent)
        if has_exited and (is_cut_off or attempt < max(attempts.values())):
            client = max(silent, key=lambda each: each.spans_recorded)
            report = {"kind": "crash", "cause": EXITED, "step": None, "attempt": attempt}
            report |= {"time_ns": min(each["time_ns"] for each in endings) - 1}
            yield report | {"rank": client.rank, "pid": client.pid, "host": client.host}


def _may_follow(report: dict[str, Any]) -> bool:
    if report["kind"] == "crash":
        return bool(report["cause"] == "SIGTERM")
    return bool(
        re.search("(?i)gloo|nccl", report["cause"]) and _LOST_A_PEER.search(report["cause"])
    )
