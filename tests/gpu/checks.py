"""The checks. Each takes a device's name, raises AssertionError, and returns a line of figures."""

import collections
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import collector
from tests.support import REPOSITORY, cli, cli_json, rows

CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


def environment(**variables):
    paths = filter(None, [os.environ.get("PYTHONPATH"), str(REPOSITORY)])
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | variables


def _command(device, job):
    return [sys.executable, "-m", "tests.gpu.jobs", device, *job.split()]


def bare(device, job):
    return json.loads(subprocess.check_output(_command(device, job), env=environment()))


def recorded(device, job, options="", status=0):
    """What the job has printed first, and its run."""
    folder = Path(tempfile.mkdtemp(dir="."))
    command = ["run", "-o", folder, *options.split(), "--", *_command(device, job)]
    done = cli(*command, status=status, env=environment())
    assert "a hook failed" not in done.stderr, done.stderr
    assert "profiler_start" not in done.stderr, "Kineto's log reaches the job's stderr"
    return json.loads(done.stdout.partition("\n")[0] or "null"), collector.open_run(folder)


def tasks(run):
    return [span for span in rows(run) if span["device"] is not None]


def ancestors(span, run):
    """Their names, the outermost first."""
    by_id, names = {each["id"]: each for each in rows(run)}, []
    while span["parent"] is not None:
        span = by_id[span["parent"]]
        names.insert(0, span["name"])
    return names


def idle_share(run):
    steps = rows(run, "step_breakdown")
    return sum(row["Idle(us)"] for row in steps) / sum(row["Step Time(us)"] for row in steps)


@check
def kernels_are_those_of_torch_profiler(device):
    theirs, run = recorded(device, "kernels", "--steps 1-2")
    assert collections.Counter(task["name"] for task in tasks(run)) == theirs != {}
    assert {task["step"] for task in tasks(run)} == {1, 2}
    with_operator = [task for task in tasks(run) if task["origin"]]
    assert with_operator and all(ancestors(t, run)[-1] == t["origin"] for t in with_operator)
    assert any(ancestors(task, run)[0] == "Spin" for task in with_operator)
    on_device = [row for row in rows(run, "lines") if row["Device(us)"]]
    assert any("spin(" in row["Text"] or "_sleep(" in row["Text"] for row in on_device)
    assert {row["Kernel"] for row in rows(run, "kernels")} <= set(theirs)
    assert rows(run, "modules")[0]["Device Forward(us)"] > 0
    return f"{sum(theirs.values())} tasks in two steps, {len(with_operator)} with an operator"


def _idle(device, load_ms, first_step_ms):
    truth, run = recorded(device, f"idle {load_ms} {first_step_ms}")
    assert [row["Step"] for row in rows(run, "step_breakdown")] == [2, *range(5, 13)]
    assert abs(idle_share(run) - truth) < 0.03, (idle_share(run), truth)
    return f"{idle_share(run):.1%} idle, and truly {truth:.1%}"


@check
def a_busy_device_is_not_idle(device):
    return _idle(device, 30, 0)


@check
def a_starved_device_is_idle(device):
    return _idle(device, 250, 0)


@check
def a_slow_first_step_is_passed_over(device):
    return _idle(device, 0, 3000)


@check
def overhead_during_and_after_sampling(device):
    """It gives figures. Whether they are good is for a person with a quiet machine to say."""
    alone, (ours, run) = bare(device, "overhead"), recorded(device, "overhead")
    assert {row["step"] for row in rows(run, "windows")} == {2, *range(5, 13), *range(65, 73)}
    ratios = ", ".join(f"{ours[when] / alone[when]:.2f}x {when}" for when in alone)
    return f"{ratios}, of a step of {alone['after']:.1f} ms"


@check
def a_graph_is_captured_and_replayed_undisturbed(device):
    result, run = recorded(device, "graph", "--steps 0- --find-nan --dump stats")
    assert result == bare(device, "graph")
    assert "captured a graph" in " ".join(run.warnings)
    assert "aten::exp" not in [dump["name"] for dump in rows(run, "dumps")]
    replayed = [task["step"] for task in tasks(run) if task["duration_ns"] > 500_000]
    assert {2, 3, 4} <= set(replayed)
    return f"{len(replayed)} long kernels"


@check
def compiled_steps_give_the_same_losses(device):
    losses, run = recorded(device, "compiled", "--find-nan")
    assert losses == bare(device, "compiled") and not rows(run, "findings")
    return f"{len(losses)} losses"


@check
def a_nan_is_found(device):
    [finding] = rows(recorded(device, "nan", "--find-nan")[1], "findings")
    assert (finding["operator"], finding["step"]) == ("aten::sqrt", 2)
    return "aten::sqrt, in step 2"


@check
def running_out_of_memory_in_backward_is_placed(device):
    [fault] = cli_json("faults", recorded(device, "out_of_memory", status=1)[1].path, status=1)
    spans = sorted((s for each in fault["threads"] for s in each["spans"]), key=_start)
    names = [span["name"] for span in spans if not span["name"].startswith("autograd::")]
    assert names == ["train", "backward", "HopBackward", "aten::empty"]
    assert len(fault["threads"]) == 2
    return " > ".join(names)


@check
def a_devices_memory_is_as_its_allocator_says(device):
    (allocated, reserved), run = recorded(device, "leak", status=1)
    [fault] = cli_json("faults", run.path, status=1)
    autopsy = fault["autopsy"]
    assert (autopsy["device"], autopsy["request"]["size_bytes"]) == (0, 2**45)
    # CUDA reports the size that was asked for, and its books have that rounded up.
    assert 0 <= allocated - autopsy["live_bytes"] < 4096
    # It gives back what it has cached before it gives up.
    assert autopsy["live_bytes"] <= autopsy["reserved_bytes"] <= reserved
    assert autopsy["request"]["free_bytes"] > 0 and autopsy["holders"][0]["size_bytes"] >= 12 << 20
    [pool] = [n for n in cli_json("memory", run.path, "--at", 11)["pools"] if n["device"] == 0]
    assert pool["reserved_bytes"] == reserved and pool["step_peak_bytes"] >= 15 << 20
    [leak] = autopsy["leaks"]
    assert (leak["bytes_per_step"], leak["device"]) == (1 << 20, 0)
    return f"{autopsy['live_bytes']:,} bytes live, and by its own books {allocated:,}"


def _start(span):
    return span["start_ns"]


@check
def a_failed_assert_is_a_fault_and_reaches_the_job(device):
    printed, run = recorded(device, "failed_assert", status=1)
    assert printed == {"is_kineto_on": False}
    ours, jobs = cli_json("faults", run.path, status=1)
    assert "device-side assert" in ours["cause"] and "device-side assert" in jobs["cause"]
    assert ours["step"] == 2 and "late" in ours["note"] and ours["launched_since_a_wait"]
    assert ours["met_by_collector"] and not jobs["met_by_collector"]
    assert ours["launched"] == jobs["launched"]
    assert "aten::index_select" in [each["name"] for each in ours["launched"]]
    return f"{len(ours['launched'])} suspects"
