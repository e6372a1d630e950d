"""Windows in a job with no device. `tests/gpu/` has those on one."""

import gzip
import json
import types

import pytest
import torch

import collector
from collector.client.instrument import Instrument
from collector.frameworks.pytorch.device import kineto_events, windows
from collector.frameworks.pytorch.device.accelerator import Accelerator
from tests.support import cli, names, rows


class AsKernel:
    """A real event of the window, posing as a kernel that it launched."""

    def __init__(self, event):
        self.__dict__.update({name: getattr(event, name) for name in ("start_ns", "duration_ns")})
        self.linked_correlation_id = event.correlation_id
        self.name, self.activity_type = lambda: "void gemm", lambda: "kernel"
        self.device_type = lambda: torch.autograd.DeviceType.CUDA
        self.device_index = self.device_resource_id = self.correlation_id = lambda: 1


@pytest.fixture
def kernels(monkeypatch):
    real = kineto_events.read_events

    def with_kernels(events, *rest):
        return real([*events, *(AsKernel(e) for e in events if e.name() == "aten::addmm")], *rest)

    monkeypatch.setattr(kineto_events, "read_events", with_kernels)


def train(steps, each=lambda step: None):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 5))
    for step in range(steps):
        with collector.step():
            model(torch.ones(2, 3)).sum().backward()
            each(step)


def test_kernels_land_in_their_step_on_the_jobs_clock_under_the_rule(kernels, capfd):
    with collector.profile(device_kernels="on", steps="1-2", range="1") as profile:
        train(4)
    spans = rows(profile.run)
    tasks = [span for span in spans if span["kind"] == "kernel"]
    assert [(t["step"], t["origin"], t["shapes"]) for t in tasks] == [
        (step, "aten::addmm", "5;2,4;4,5;;") for step in (1, 2)
    ]
    launches = [span for span in spans if span["name"] == "aten::addmm"]
    for task, launch in zip(tasks, launches, strict=True):
        assert abs(task["start_ns"] - launch["start_ns"]) < 50e6
    assert [window["step"] for window in rows(profile.run, "windows")] == [1, 2]
    assert "collector" not in capfd.readouterr().err


def test_an_accelerator_is_sampled_and_outputs_state_the_coverage(kernels, monkeypatch):
    monkeypatch.setattr(windows, "accelerator_in_use", lambda: Accelerator(None, None))
    with collector.profile() as profile:
        train(4)
    assert [window["step"] for window in rows(profile.run, "windows")] == [2]
    said = cli("summary", profile.path, "--table", "op_statistic").stderr
    assert "sampled in 1 of 4 steps" in said and "unknown, not idle" in said


def test_without_steps_windows_follow_the_outermost_module(kernels, monkeypatch):
    monkeypatch.setattr(windows, "SHORT_WINDOW_NS", 0)
    with collector.profile(device_kernels="on") as profile:
        for _ in range(3):
            torch.nn.Linear(2, 2)(torch.ones(1, 2))
    assert len(names(profile.run, "kernel")) == len(rows(profile.run, "windows")) == 3


def test_the_jobs_own_profiler_keeps_working_and_windows_return(kernels):
    peer = torch.profiler.profile()

    def profile_step_two(step):
        {1: peer.start, 2: peer.stop}.get(step, lambda: None)()

    with collector.profile(device_kernels="on") as profile:
        train(4, profile_step_two)
    assert [event.name for event in peer.events()].count("aten::addmm") == 2
    assert [window["step"] for window in rows(profile.run, "windows")] == [0, 1, 3]
    assert names(profile.run, "op").count("aten::addmm") == 8


def test_an_accelerator_with_no_kernels_collected_is_said_to_give_launch_times(monkeypatch):
    module = types.SimpleNamespace(is_initialized=lambda: True)
    monkeypatch.setattr(torch, "npu", module, raising=False)
    with collector.profile() as profile:
        train(2)
    said = " ".join(profile.run.warnings)
    assert "Ascend's kernels cannot be collected" in said and "launch times" in said


def test_a_real_traces_events_give_the_tasks_that_its_import_gives(data, record):
    path = data / "kineto/nccl.json.gz"

    def event(raw):
        arguments, category = raw.get("args", {}), raw["cat"]
        is_device = category == "kernel" or category.startswith("gpu_")
        is_linked = is_device or category.startswith("cuda_")
        external = arguments.get("External id", 0)
        values = {
            "name": raw["name"],
            "activity_type": category,
            "device_type": types.SimpleNamespace(name="CUDA" if is_device else "CPU"),
            "correlation_id": arguments.get("correlation", 0) if is_linked else external,
            "linked_correlation_id": external if is_linked else 0,
            "start_ns": round(raw["ts"] * 1000),
            "duration_ns": round(raw["dur"] * 1000),
            "device_index": arguments.get("device"),
            "device_resource_id": arguments.get("stream"),
            "start_thread_id": 1,
            "shapes": [],
            "dtypes": [],
        }
        return types.SimpleNamespace(**{k: (lambda v=v: v) for k, v in values.items()})

    def work(client):
        events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
        events = [event(each) for each in events if each["ph"] == "X"]
        seen = kineto_events.read_events(events, 0, lambda *_: None)
        Instrument(client._recorder).spans.add(*seen.tasks)

    def tasks(run):
        keys = ("kind", "name", "op_type", "duration_ns", "stream")
        return sorted([str(s[key]) for key in keys] for s in rows(run) if s["device"] is not None)

    cli("import", path, "-o", "imported")
    assert tasks(record(work)) == tasks(collector.open_run("imported"))
