"""Restarts, on made-up runs whose steps take 100 ms."""

import json
import os

import pytest

from collector.client.process import identity
from collector.vocabulary.invocations import parse_invocation
from tests.analysis.made_up import MS, written
from tests.support import cli, cli_json, rows

PEER_IS_GONE = "RuntimeError: [gloo/transport/tcp/pair.cc] Connection closed by peer"


def attempt(number, numbers, *, saves_in=None, files=(), fault=None, late_ms=0, counter="restarts"):
    """Attempts begin 10 s apart. Each step ends with a collective, after 90 ms at the latest."""

    def run(client):
        client.add_row("facts", name="invocation", value=json.dumps({counter: str(number)}))
        at = number * 10_000 * MS
        for name, file, ms in files:
            told = {"file": file, "ns": at + ms * MS}
            client.add_row("facts", name=name, value=json.dumps(told))
        for step in numbers:
            client.add_spans("step", [at], 100 * MS, kind="step", step=step)
            came = (50 + late_ms) * MS
            client.add_spans("aten::mm", [at], 50 * MS, kind="op", step=step)
            client.add_spans("data", [at + 50 * MS], late_ms * MS, kind="range", step=step)
            about = {"kind": "communication", "step": step}
            client.add_spans("gloo:all_reduce", [at + came], 100 * MS - came, **about)
            if step == saves_in:
                client.add_spans("checkpoint", [at], MS, kind="range", step=step)
            at += 100 * MS
        if fault:
            kind = "crash" if fault.startswith("SIG") else "exception"
            at += MS * (kind == "crash")
            client.add_row("faults", kind=kind, cause=fault, number=0, time_ns=at, details="{}")

    return run


@pytest.mark.parametrize(
    ("saves_in", "resumed", "redone"),
    [(None, range(20, 60), 10), (None, range(40), None)],
)
@pytest.mark.parametrize("counter", ["restarts", "requeues"])
def test_each_attempt_has_its_steps_and_what_was_done_twice(counter, saves_in, resumed, redone):
    first = attempt(0, range(30), saves_in=saves_in, counter=counter)
    run = written(first, attempt(1, resumed, counter=counter), ranks=[0, 0])
    names = ("Attempt", "Steps", "Redone Steps", "Downtime(us)")
    table = [tuple(row[name] for name in names) for row in rows(run, "attempts")]
    assert table == [(0, 30, redone, 7e6), (1, 40, 0, None)]
    [finding] = [each for each in run.findings if each.kind == "restart"]
    assert finding.cost_ns == (7000 + 100 * (redone or 0)) * MS
    assert cli_json("summary", run.path)["steps"] == len(rows(run, "steps")) == 70


@pytest.mark.parametrize(
    ("loads", "redone", "told"),
    [
        ({"resume": -5, "cache": -9, "best": 3000}, 20, "twice: 20, in 2.00 s"),
        ({"resume": -5, "best": -5}, None, "at least 10, in 1.00 s"),
        ({"cache": -9}, None, "at least 5, in 500 ms"),
    ],
    ids=["one checkpoint", "two", "none"],
)
def test_only_what_the_next_attempt_loads_shows_what_was_done_twice(loads, redone, told):
    saves = [("saved", "cache", -1), ("saved", "resume", 1001), ("saved", "best", 2001)]
    resumed = attempt(1, range(40), files=[("loaded", *each) for each in loads.items()])
    run = written(attempt(0, range(30), saves_in=25, files=saves), resumed, ranks=[0, 0])
    assert rows(run, "attempts")[0]["Redone Steps"] == redone
    [finding] = [each for each in run.findings if each.kind == "restart"]
    assert told in finding.evidence[0] and ("at least" in finding.text) == (redone is None)


@pytest.mark.parametrize("ending", ["SIGTERM", PEER_IS_GONE])
def test_the_rank_that_failed_is_the_finding_and_a_straggler_is_of_one_attempt(ending):
    run = written(
        attempt(0, range(30), fault=ending, late_ms=40),
        attempt(0, range(30), fault="OSError: a shard is corrupt"),
        attempt(1, range(40)),
        attempt(1, range(40), late_ms=40),
        ranks=[0, 1, 0, 1],
    )
    [fault] = [each for each in run.findings if each.kind == "fault"]
    assert fault.ranks == (1,) and fault.evidence[0] == "Ended for that: rank 0."
    assert [each.ranks for each in run.findings if each.kind == "slow rank"] == [(1,)]
    assert [row["Failed Rank"] for row in rows(run, "attempts")] == [1, None]
    cli("report", run.path, "-o", "page.html")


def test_a_process_tells_torchruns_count(monkeypatch):
    monkeypatch.setenv(identity.INVOCATION_VARIABLE, '{"id": "a"}')
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "2")
    told = parse_invocation(identity.invocation())
    assert (told.id, told.restarts, told.parents[0]) == ("a", "2", os.getppid())


@pytest.mark.parametrize(
    ("ending", "is_restarted", "failed"),
    [(PEER_IS_GONE, False, 1), ("SIGTERM", True, 1), ("SIGTERM", False, 0)],
)
def test_a_rank_that_exits_has_failed_if_the_others_end_for_that(ending, is_restarted, failed):
    later = [attempt(1, range(9))] * 2 * is_restarted
    run = written(
        attempt(0, range(9), fault=ending), attempt(0, range(9)), *later, ranks=[0, 1] * 2
    )
    assert [each.ranks for each in run.findings if each.kind == "fault"] == [(failed,)]
    assert rows(run, "attempts")[0]["Failed Rank"] == failed


@pytest.mark.parametrize(
    ("other", "is_restarted", "failed"),
    [("SIGTERM", True, [(1,)]), (PEER_IS_GONE, False, [(1,)]), ("SIGTERM", False, [(0,), (1,)])],
)
def test_a_sigterm_that_did_not_come_from_the_launcher_is_the_failure(other, is_restarted, failed):
    ended = attempt(0, range(10), fault=other), attempt(0, range(9), fault="SIGTERM")
    run = written(*ended, *[attempt(1, range(9))] * 2 * is_restarted, ranks=[0, 1] * 2)
    assert sorted(each.ranks for each in run.findings if each.kind == "fault") == failed


def test_an_attempt_without_steps_has_its_ranks_and_is_all_downtime():
    def early(client):
        client.add_row("facts", name="invocation", value=json.dumps({"since_ns": 4000 * MS}))

    run = written(early, early, *[attempt(1, range(40))] * 2, ranks=[0, 1] * 2)
    table = [(n["Steps"], n["Ranks"], n["Downtime(us)"]) for n in rows(run, "attempts")]
    assert table == [(0, 2, 6e6), (40, 2, None)]
    assert [each.share for each in run.findings if each.kind == "restart"] == [0.6]
