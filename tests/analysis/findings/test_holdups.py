"""Copies, synchronizations and the allocator: one finding each, at its line, with its saving."""

import functools

import pytest

from tests.analysis.device_job import findings_of, text_at, true_saving

IMAGES = 128 * 3 * 224 * 224
RECORDINGS = [{}, {"is_trace": True, "has_shapes": False}]


def train(machine, **first):
    """The device takes 30 ms. The host takes 20, and is the slower at first."""
    for at in range(20):
        machine.launch(1000, 300 if at < 10 else 2700, **(first if at % 4 == 0 else {}))


def pair(job, **recording):
    """The flaw's one finding. The fixed job has none, and is quicker by what was predicted."""
    flawed, fixed = (functools.partial(job, is_fixed=each) for each in (False, True))
    [finding] = findings_of(flawed, **recording)
    low, high = finding.saving
    assert low - 0.01 <= true_saving(flawed, fixed) <= high + 0.01 and high - low <= 0.3
    assert recording or findings_of(fixed) == []
    return finding


@pytest.mark.parametrize("recording", RECORDINGS, ids=str)
def test_a_pageable_copy(recording):
    def job(machine, is_fixed):
        machine.copy(IMAGES, is_pinned=is_fixed)
        train(machine)

    finding = pair(job, **recording)
    assert (finding.kind, finding.cause) == ("copy", "pageable")
    assert text_at(finding.user_where).startswith("machine.copy(")
    assert ("73.5 MiB at 6.0 GB/s" in finding.text) == recording.get("has_shapes", True)
    assert "pin_memory=True" in finding.advice and "non_blocking=True" in finding.advice


def test_a_large_result_in_pageable_memory():
    def job(machine, is_fixed):
        machine.launch(100, 60_000)
        machine.copy(IMAGES, "DtoH", is_pinned=is_fixed)

    assert pair(job).cause == "pageable download"


@pytest.mark.parametrize("recording", RECORDINGS, ids=str)
def test_a_tensor_that_is_made_on_the_host(recording):
    def job(machine, is_fixed):
        if not is_fixed:
            machine.make("aten::randn", 1 << 20, 6000)
            machine.copy(1 << 20)
        train(machine)

    finding = pair(job, **recording)
    assert (finding.kind, finding.cause) == ("copy", "made on the host")
    assert "torch.randn(..., device=device)" in finding.advice and "random" in finding.advice


@pytest.mark.parametrize(
    ("before", "cause"),
    [
        ([("aten::empty", 0), ("aten::lift_fresh", 64), ("aten::detach_", 64)], "made on the host"),
        ([("aten::ones", 64), ("aten::triu", 64), ("aten::zeros", 5)], "made on the host"),
        ([("aten::arange", 0)], "made on the host"),
        ([("aten::lift_fresh", 64)], "pageable"),  # from_numpy
        ([("aten::zeros", 64), ("aten::copy_", 8)], "pageable"),  # a batch that is padded
        ([("aten::zeros", 5)], "pageable"),
    ],
)
def test_only_a_factorys_own_tensor_is_called_made(before, cause):
    def job(machine):
        for name, elements in before:
            machine.on_host(name, elements)
        machine.copy(64)
        train(machine)

    assert [each.cause for each in findings_of(job)] == [cause]


def test_a_copy_that_costs_little_is_no_finding():
    def job(machine):
        machine.copy(64)
        machine.launch(100, 30_000)

    assert findings_of(job) == []


@pytest.mark.parametrize("recording", RECORDINGS, ids=str)
def test_synchronizations_are_listed_by_line(recording):
    def job(machine, is_fixed):
        train(machine)
        for _ in range(30):
            machine.launch(60, 5, "aten::norm")
            is_fixed or machine.item()  # a norm
        machine.launch(60, 5, "aten::sum")
        is_fixed or machine.item()  # the loss

    finding = pair(job, **recording)
    assert (finding.kind, finding.cause) == ("idle device", "drained queue")
    norms, loss = finding.evidence[:2]
    assert "30 synchronizations a step (aten::item)" in norms and norms.endswith("# a norm")
    assert "1 synchronization a step" in loss and loss.endswith("# the loss")
    assert (finding.saving[0] == 0) == ("up to" in finding.text)


@pytest.mark.parametrize("recording", [*RECORDINGS, {"has_driver_calls": False}], ids=str)
def test_empty_cache(recording):
    def job(machine, is_fixed):
        train(machine, mallocs_us=0 if is_fixed else 1000)
        is_fixed or machine.empty_cache(8000)

    finding = pair(job, **recording)
    assert (finding.kind, finding.cause) == ("allocator", "empty_cache")
    assert "machine.empty_cache(" in text_at(finding.user_where)


@pytest.mark.parametrize(("retry_us", "cause"), [(2000, "retries"), (0, "growth")])
def test_the_allocators_own_calls_are_not_called_empty_cache(retry_us, cause):
    def job(machine, is_fixed):
        train(machine, **{} if is_fixed else {"mallocs_us": 4000, "retry_us": retry_us})

    finding = pair(job)
    assert (finding.kind, finding.cause) == ("allocator", cause)
    assert "expandable_segments" in finding.advice


def test_the_first_steps_allocations_are_no_finding():
    assert findings_of(lambda job: train(job, mallocs_us=9000 * (job.step == 0))) == []


@pytest.mark.parametrize(("retries", "texts"), [(0, []), (1, ["has retried"])])
def test_retries_are_told_from_their_count_alone(retries, texts):
    def job(machine):
        train(machine)
        row = {"name": "allocator retries", "device": 0, "time_ns": machine.host_ns - 1}
        machine.rows["samples"].append(row | {"value": 50.0 + retries * machine.step})

    findings = findings_of(job)
    assert len(findings) == len(texts) and all(texts[0] in each.text for each in findings)
    assert all(each.saving is None for each in findings)


def test_too_few_workers_cost_what_more_of_them_save():
    def job(machine, wait_us=280_000):
        machine.load(wait_us)
        train(machine)

    [finding] = findings_of(job)
    saved = true_saving(job, functools.partial(job, wait_us=30_000))
    assert finding.cause == "data" and finding.saving[0] <= saved <= finding.saving[1]


def test_two_causes_are_two_findings():
    def job(machine):
        machine.load(30_000)
        machine.copy(3 * IMAGES)
        train(machine)

    assert {each.cause for each in findings_of(job)} == {"data", "pageable"}


@pytest.mark.parametrize("is_trace", [False, True])
def test_a_launch_bound_job_saves_no_more_than_its_kernels_allow(is_trace):
    def job(machine, host_us=100):
        for _ in range(50):
            machine.launch(host_us, 60)

    [finding] = findings_of(job, is_trace=is_trace)
    saved = true_saving(job, functools.partial(job, host_us=1))
    assert finding.cause == "launches" and ("up to" in finding.text) == is_trace
    assert finding.saving == pytest.approx((0 if is_trace else saved, saved), abs=0.01)
