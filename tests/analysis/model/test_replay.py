"""The replay of a device's steps, against a job that is run event by event, and real runs."""

import random
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import collector
from collector.analysis.model.model import Model
from collector.analysis.model.roofline.replay import Change, _ring_ns
from collector.analysis.model.savings import device_timelines
from tests.analysis.device_job import US, Machine, model_of
from tests.analysis.traced_run import Job, write
from tests.support import imported

SYNC = None


def timeline_of(model):
    [timeline] = model.once(device_timelines)
    return timeline


def step_ns(timeline, change):
    return timeline.replayed(change)[0].after_ns / timeline.calls.steps.size


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 50), st.none() | st.integers(0, 50)), min_size=1))
def test_the_ring_takes_as_long_as_a_round_of_events(events):
    """Each event is some work of the host's, and then a kernel's length or a wait."""
    host = device = 0
    ends = []
    for _ in range(60):
        for work, kernel in events:
            host += work
            device = max(host, device) + (kernel or 0)
            host = device if kernel is SYNC else host
        ends.append(max(host, device))
    clock = np.cumsum([work for work, _ in events])
    is_sync = np.array([kernel is SYNC for _, kernel in events])
    delays = np.array([kernel for _, kernel in events if kernel is not SYNC], float)
    parts = np.cumsum(is_sync)[~is_sync]
    ring = _ring_ns(1.0 * clock[~is_sync], delays, parts, 1.0 * clock[is_sync], clock[-1])
    assert ring == ends[-1] - ends[-2]


@pytest.mark.parametrize("seed", range(8))
def test_a_change_takes_as_long_as_the_changed_job(seed):
    rng = random.Random(seed)
    host_us, kernel_us = rng.choice([(300, 2000), (1000, 1000), (2000, 300)])
    events = [
        (rng.choice(["aten::mm", "aten::bmm"]), rng.uniform(5, host_us), rng.uniform(5, kernel_us))
        for _ in range(20)
    ]
    for wait in rng.choices(["item", "copy", "empty_cache"], k=seed % 4):
        events.insert(rng.randrange(len(events) + 1), (wait, 0, 0))

    def job(kernels=1, launches=1, waits=True):
        def step(machine):
            for name, host, kernel in events:
                if name == "aten::mm":
                    machine.launch(launches * host, kernels * kernel)
                elif name == "aten::bmm":
                    machine.launch(host, kernel, name)
                elif waits:
                    getattr(machine, name)(*[500] * (name != "item"))

        return step

    timeline = timeline_of(model_of(job(), is_trace=seed % 3 == 0))
    calls, is_changed = timeline.calls, timeline.calls.is_named("mm")
    for change, changed in (
        (Change(), job()),
        (Change(time_ns=calls["time_ns"] * np.where(is_changed, 0.25, 1)), job(kernels=0.25)),
        (Change(host_share=np.where(is_changed, 0.25, 1)), job(launches=0.25)),
        (Change(no_waits=timeline.waits.synchronizations), job(waits=False)),
    ):
        assert step_ns(timeline, change) == pytest.approx(Machine().take(changed, 30), rel=0.01)


@pytest.mark.parametrize(("host_us", "kernel_us"), [(400, 100), (100, 400)])
def test_only_a_saving_on_the_side_of_the_bottleneck_counts(host_us, kernel_us):
    timeline = timeline_of(model_of(lambda job: [job.launch(host_us, kernel_us) for _ in range(9)]))
    on_device = step_ns(timeline, Change(task_ns=timeline.calls.sample.tasks["duration_ns"] / 8))
    on_host = step_ns(timeline, Change(host_share=np.full(len(timeline.calls), 1 / 8)))
    same, quicker = (on_device, on_host) if host_us > kernel_us else (on_host, on_device)
    assert same == pytest.approx(9 * 400 * US, rel=0.01)
    assert quicker == pytest.approx(9 * 100 * US, rel=0.01)  # the other side now sets the pace


def test_a_wait_that_only_samples_show_is_a_synchronization():
    def job(machine):
        machine.python(7000)
        machine.launch(100, 26_000)
        machine.synchronize()

    timeline = timeline_of(model_of(job))
    assert len(timeline.waits.synchronizations.start) == timeline.calls.steps.size
    assert step_ns(timeline, Change()) == pytest.approx(33_110 * US, rel=0.01)


def test_a_wait_for_a_step_that_is_not_in_the_sample_keeps_its_own_cost():
    def job(machine):
        machine.empty_cache(20_000)
        machine.launch(100, 30_000)

    timeline = timeline_of(model_of(job, steps=40))
    assert timeline.calls.sample.when.has_gaps
    assert step_ns(timeline, Change()) == pytest.approx(50_110 * US, rel=0.01)


def test_reading_a_number_on_the_host_is_none():
    def job(machine):
        machine.launch(100, 10)
        machine.python(50)
        machine.on_host("aten::_local_scalar_dense", 0)

    assert not timeline_of(model_of(job)).waits.synchronizations.total


@pytest.mark.parametrize("synchronizes", [False, True])
def test_the_tracers_cost_is_in_no_replay(synchronizes):
    model = collector.open_run(write(Job(synchronizes=synchronizes)))._dataset.once(Model)
    assert step_ns(timeline_of(model), Change()) == pytest.approx(30_000 * US, rel=0.02)


@pytest.mark.parametrize(
    "name", ["qwen_h100", "compiled_mi300", "rocm_mi250", "rocm_vllm_graph", "gpt"]
)
def test_no_change_gives_a_real_runs_step_time(data, name):
    is_trace = name != "gpt"
    path = data / (f"kineto/{name}.json.gz" if is_trace else "h200/gpt")
    model = (imported(path) if is_trace else collector.open_run(path))._dataset.once(Model)
    # Without steps, a device may go on after its host's last call.
    true_ns = model.step_ns if model.has_steps else model.device_step_ns
    assert step_ns(timeline_of(model), Change()) == pytest.approx(true_ns, rel=0.03)


def test_a_real_launch_bound_job_gains_nothing_from_quicker_kernels():
    path = Path(__file__).parents[2] / "gpu/h200/launch_bound"
    model = collector.open_run(path)._dataset.once(Model)
    timeline = timeline_of(model)
    change = Change(time_ns=timeline.calls["time_ns"] / 10)
    assert step_ns(timeline, change) == pytest.approx(model.step_ns, rel=0.01)
