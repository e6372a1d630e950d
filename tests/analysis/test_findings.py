import numpy as np
import pytest

from collector.analysis.data.dataset import Dataset
from collector.protocol.packets import Note
from collector.report import series
from collector.report.content import gather
from collector.store.reader import RunFolder
from tests.sample_run import fill
from tests.support import cli, imported

MS = 1_000_000
MIB = 1 << 20


def content_of(*runs):
    content = gather(Dataset([RunFolder(run.path) for run in runs]))
    assert content.evidence.failures == {}
    return content


def told(*runs):
    return [f"{each.headline} {each.evidence}" for each in content_of(*runs).findings]


def job(*, work=lambda step: 10, load=lambda step: 0, wait=0, memory=lambda step: 500):
    """Forty steps, each of a wait for data, one operator and an all-reduce. Times are in ms."""

    def run(client):
        at = 0
        for step in range(40):
            parts = [("enumerate(DataLoader)#next", "range", load(step)), ("mm", "op", work(step))]
            parts.append(("gloo:all_reduce", "communication", wait))
            client.add_spans("step", [at], sum(p[2] for p in parts) * MS, kind="step", step=step)
            client.add_memory(memory(step) * MIB, time_ns=at)
            for name, kind, length in parts:
                client.add_spans(name, [at], length * MS, kind=kind, step=step)
                at += length * MS

    return run


@pytest.mark.parametrize(
    "healthy",
    [
        job(),
        job(work=lambda step: 10 + 900 * (step < 3), load=lambda step: 500 * (step == 0)),
        job(memory=lambda step: 500 + 400 * (step > 20)),
        job(memory=lambda step: 500 + 100 * (step % 7)),
        job(memory=lambda step: 100 * min(step, 9)),
    ],
    ids=["steady", "warm-up", "one jump", "sawtooth", "start-up"],
)
def test_a_healthy_job_has_no_finding(record, healthy):
    assert told(record(healthy)) == []


@pytest.mark.parametrize(
    ("sick", "words"),
    [
        (job(load=lambda step: 10), "waits for input 50% of the time. That is 10.0 ms of 20.0 ms"),
        (
            job(load=lambda step: 30 * (step == 17)),
            "The median is 10.0 ms, and step 17 took 40.0 ms. "
            "What grew most in step 17: waiting for data.",
        ),
        (job(memory=lambda step: 500 + 10 * step), "rose from 580 MiB to 820 MiB in 240 ms"),
    ],
)
def test_each_ailment_is_found_with_its_evidence(record, sick, words):
    [finding] = told(record(sick))
    assert words in finding


def test_the_slow_rank_is_the_one_that_waits_least(record):
    found = told(record(job(wait=6), rank=0), record(job(work=lambda step: 16), rank=1))
    assert found[0].startswith("Rank 1 is slower than the others. It takes 16.0 ms a step")


def test_an_idle_device_and_exposed_communication_are_found(record):
    idle, exposed = told(record(fill))
    assert "idle 61% of the time" in idle and "395 us of 650 us" in idle
    assert "not overlapped takes 15%" in exposed and "hides 17%" in exposed


def test_a_nan_in_a_dump_comes_first(record):
    def work(client):
        job(load=lambda step: 10)(client)
        client.dump("divide", [np.zeros(1)], [np.full(1, np.nan)])

    assert "divide made a NaN" in told(record(work))[0]


def test_the_flame_view_merges_by_path_and_children_fit_their_parents(record):
    device, host = content_of(record(fill)).flames
    bars = {
        device.labels[label][0]: (row, start, length)
        for label, row, start, length in zip(
            device.label, device.row, device.start, device.length, strict=True
        )
    }
    assert bars["step"] == (0, 0, 280_000) and bars["matmul"] == (2, 0, 150_000)
    assert bars["gemm"] == (3, 0, 100_000) and bars["ring"] == (2, 150_000, 120_000)
    assert [host.labels[label][0] for label in host.label] == ["step", "request", "matmul"]


def test_a_long_run_is_thinned_and_keeps_its_one_spike():
    lengths = np.full(1_000_000, 10)
    lengths[654_321] = 99
    steps = {"rank": lengths * 0, "step": np.arange(len(lengths)), "duration_ns": lengths}
    [line] = series.step_chart(steps)["series"]
    assert len(line["x"]) <= series.MAX_POINTS and line["x"][line["y"].index(99)] == 654_321


def test_data_is_called_lost_by_a_warnings_kind_and_not_by_its_words(record):
    def work(client):
        job()(client)
        client._recorder.send(Note(text="the loss dropped nicely.", kind="note"))
        client._recorder.send(Note(text="half of it is gone.", kind="loss"))
        client._recorder.send(Note(text="dumps were dropped: as the first release said it."))

    run = record(work)
    expected = [
        "Data was lost. Half of it is gone.",
        "Data was lost. Dumps were dropped: as the first release said it.",
        "The loss dropped nicely. ",
    ]
    assert told(run) == expected
    cli("export", run.path, "--to", "perfetto", "-o", "t.json")
    assert [each.startswith("Data was lost") for each in told(imported("t.json"))] == [1, 1, 0]
