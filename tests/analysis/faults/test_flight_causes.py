"""Which ranks hold up the others, by their flight-recorder dumps."""

import pickle
import random

import pytest

from collector.analysis.faults.flight.words import diagnose
from collector.formats.flight_dump import parse
from tests.analysis.faults.made_up_dumps import Job

FORMS = pytest.mark.parametrize("form", [{}, {"only_active": True}, {"last": 3}])


def diagnosis(job, without=(), **form):
    ranks = [rank for rank in job.ranks if rank not in without]
    return diagnose({rank: parse(pickle.dumps(job.dump(rank, **form))) for rank in ranks}, {})


def causes(job, without=(), **form):
    return [(each["reason"], each["ranks"]) for each in diagnosis(job, without, **form).reports]


def chain():
    """Rank 3 stands still. Each other rank waits for the next, and has run ahead into group 0."""
    job = Job(4, {"1": [0, 1], "2": [1, 2], "3": [2, 3]}).done("1").done("2").done("3").done("0", 5)
    return job.call([0], group="1").call([1], group="2").call([2], group="3").call([0, 1, 2])


@FORMS
def test_a_chain_of_waits_is_followed_through_every_group(form):
    [report] = diagnosis(chain(), **form).reports
    assert (report["reason"], report["ranks"]) == ("absent", [3])
    assert report["waiting_ranks"] == [0, 1, 2]
    assert [each["group"] for each in report["collectives"]] == ["3", "2", "1"]


@FORMS
def test_a_missing_dump_is_blamed_only_where_no_other_cause_is_known(form):
    assert causes(chain(), [3], **form) == [("no dump", [3])]
    assert causes(chain(), [0], **form) == [("absent", [3])]
    found = diagnosis(chain(), [1], **form)
    [report] = found.reports
    assert report["ranks"] == [3] and report["missing_ranks"] == [1]
    assert "Rank 1 has no dump, and may be a cause too, or only wait in turn." in report["evidence"]
    assert found.warnings[0].startswith("rank 1 has no dump. A chain")


@FORMS
def test_a_healthy_job_has_no_fault(form):
    job = Job(3, {"1": [1, 2]}).done("0", 3).done("1")
    for rank in job.ranks:
        job.call([rank], "all_to_all", state="completed", input_sizes=[[rank + 1]])
        job.call([rank], "broadcast", state="completed", input_sizes=[[[6], [2, 3], [3, 2]][rank]])
    for _ in range(2):
        job.message(0, "send 0->1", "recv 0<-1", state="completed", is_batch=True)
        job.message(1, "recv 1<-0", "send 1->0", state="completed", is_batch=True)
    assert causes(job, **form) == []
    found = diagnosis(job, [1], **form)
    assert not found.reports and "a fault there would not show" in found.warnings[0]


@FORMS
def test_a_call_that_some_have_finished_matters_only_if_others_wait_for_the_rest(form):
    job = Job(3).done("0", 2).call([0, 1], state="completed").call([2])
    assert causes(job, **form) == []
    assert causes(job.call([0, 1]), **form) == [("device", [2])]


def test_a_call_that_all_have_made_blames_only_a_device_that_has_not_started_it():
    assert causes(Job(3).done().call([0, 1, 2]).call([0])) == [("link", [])]
    assert causes(Job(3).done().call([0, 2], state="started").call([1])) == [("device", [1])]


@pytest.mark.parametrize(
    "odd", [{"name": "broadcast"}, {"input_sizes": [[5]]}, {"input_dtypes": ["Half"]}]
)
@FORMS
def test_one_mismatch_is_one_report_whatever_follows_it(odd, form):
    job = Job(5, {"1": [0, 1, 2, 3], "2": [0, 4]}).done("1").done("2")
    job.call([0, 1, 3], group="1").call([2], group="1", **odd)
    job.call([0, 1, 3], "barrier", "1").call([2], group="1").call([4], group="2")
    [report] = diagnosis(job, **form).reports
    assert (report["reason"], report["ranks"]) == ("mismatch", [2])
    assert report["waiting_ranks"] == [0, 1, 3, 4]


def test_of_two_ranks_that_differ_neither_is_cleared():
    assert causes(Job(2).call([0]).call([1], "broadcast")) == [("mismatch", [0, 1])]
    job = Job(2).message(0, "send 0->1").message(1, "recv 1<-0", input_sizes=[[8]])
    assert causes(job) == [("mismatch", [0, 1])]


def test_a_mismatch_that_finished_takes_in_its_own_ranks_lag_and_no_others():
    def job():
        odd = Job(3).call([0, 1], state="completed").call([2], "reduce", state="completed")
        return odd.done()

    assert causes(job().call([0, 1])) == [("mismatch", [2])]
    assert causes(job().call([0, 2])) == [("mismatch", [2]), ("absent", [1])]


@FORMS
def test_groups_that_are_used_in_different_orders_are_a_deadlock(form):
    job = Job(4, {"1": [0, 1, 2], "2": [0, 1, 2]}).done("1").done("2").done()
    job.call([0, 1], group="1").call([0, 1, 2], group="2").call([2], group="1").call([3])
    assert causes(job, **form) == [("deadlock", [2])]
    both_send = Job(2).message(0, "send 0->1").message(1, "send 1->0")
    assert causes(both_send, **form) == [("deadlock", [0, 1])]


@FORMS
@pytest.mark.parametrize("is_batch", [False, True])
def test_a_pipeline_is_followed_by_ranks_within_its_group(form, is_batch):
    job, more = Job(6, {"1": [5, 3, 1]}).done(), {"group": "1", "is_batch": is_batch}
    job.message(1, "send 2->1", state="completed", **more)
    job.message(3, "recv 1<-2", state="completed", **more)
    job.message(5, "recv 0<-1", **more).message(3, "recv 1<-2", **more)
    assert causes(job, **form) == [("absent", [1])]


def test_sibling_groups_of_one_name_are_told_apart():
    left = Job(4, {"1": [0, 1]}).done("1", 3)
    right = Job(4, {"1": [2, 3]}).call([2], "broadcast", "1")
    dumps = {n: parse(pickle.dumps((left if n < 2 else right).dump(n))) for n in range(4)}
    assert [each["ranks"] for each in diagnose(dumps, {}).reports] == [[3]]


def test_batches_of_sends_that_took_collectives_numbers_are_no_mismatch():
    job = Job(3).done()
    for rank, name in enumerate(["send 0->1", "recv 1<-0"]):
        job.counts[rank, "0"][0] += 1
        job.message(rank, name, state="completed", is_batch=True)
        job.entries[rank][-1]["is_p2p"] = False
    job.call(job.ranks, "broadcast", state="completed").done()
    assert causes(job) == []
    assert causes(job.call([1, 2])) == [("absent", [0])]


def test_a_dump_of_another_moment_is_left_out_and_not_blamed():
    job = Job(3).done().call([0, 1], state="completed").call([0, 1])
    found = diagnosis(job)
    assert not found.reports and found.warnings[0].startswith("rank 2 was left out")

    restarted = Job(3)
    restarted.now_ns += 3600 * 10**9
    restarted.done().call([0])
    restarted.entries[2] = Job(3).done("0", 9).entries[2]
    found = diagnosis(restarted)
    assert [each["ranks"] for each in found.reports] == [[1]]
    assert found.warnings[0].startswith("rank 2 was left out")


@pytest.mark.parametrize("state", ["scheduled", "completed"])  # while it waits, and timed out
def test_gloos_groups_are_known_by_who_used_them(state):
    def job(size):
        made = Job(size, {"1": [0, 1], "2": [1, 2]}, backend="gloo").done().done("1")
        return made.call([0], group="1", state=state)

    assert causes(job(3)) == [("absent", [1])]
    assert causes(job(3).call([1], group="2", state=state)) == [("unlisted", [2])]
    assert causes(job(4).call([1], group="2", state=state)) == [("unlisted", [])]


def test_a_rank_that_is_stuck_in_a_gloo_subgroup_is_told_beside_another_cause():
    job = Job(3, {"1": [1, 2]}, backend="gloo").done().call([1], group="1").call([2])
    [report] = diagnosis(job).reports
    assert (report["reason"], report["ranks"], report["unexplained_ranks"]) == ("absent", [0], [1])
    assert "Rank 1 is stuck in another group, which may be a deadlock" in report["cause"]
    assert "It may lack rank 0. If it lacks rank 2" in " ".join(report["evidence"])
    assert [each["waiting"] for each in report["collectives"]] == [[2], [1]]


def test_a_gloo_subgroup_that_cannot_wait_for_a_cause_is_a_cause_of_its_own():
    job = Job(4, {"1": [0, 1, 2], "2": [2, 3]}, backend="gloo").done("2")
    job.call([0, 1, 2], group="1").call([2], "broadcast").call([0, 1, 3], "all_reduce")
    assert causes(job) == [("mismatch", [2]), ("unlisted", [])]


def test_a_call_that_gloo_has_yet_to_mark_is_not_stuck():
    job = Job(3, backend="gloo").call([0, 1], state="completed").call([2])
    assert causes(job) == []
    assert causes(job.call([0, 1])) == [("absent", [2])]


@pytest.mark.parametrize("seed", range(40))
def test_the_ranks_that_stopped_are_named_in_a_simulated_job(seed):
    """Hosts run ahead by any amount, and a device finishes a call once all have reached it."""
    chance, ranks = random.Random(seed), range(8)
    groups = {str(n): sorted(chance.sample(ranks, chance.choice([2, 3, 4]))) for n in range(1, 7)}
    job = Job(8, groups)
    stopped, stop_at = chance.sample(ranks, chance.choice([1, 2])), chance.randrange(20)
    blocked, ahead, needed = set(), {rank: chance.randint(1, 6) for rank in ranks}, set()
    for at, group in enumerate([*chance.choices(list(groups), k=30), "0"]):
        blocked |= set(stopped) if at == stop_at else set()
        if not blocked.intersection(members := job.groups[group]):
            job.done(group)
            continue
        if set(members) - blocked:
            needed |= set(stopped) & set(members)
        blocked.update(members)
        for rank in set(members) - set(stopped):
            ahead[rank] -= 1
            job.call([rank] * (ahead[rank] >= 0), group=group)
    for form in ({}, {"only_active": True}):
        [(reason, named)] = causes(job, **form)
        assert reason == "absent" and needed <= set(named) <= set(stopped)
