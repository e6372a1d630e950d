"""The checks. Each takes a device's name, raises AssertionError, and returns a line of figures."""

import collections
import functools
import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import collector
from collector.analysis.model.stacks import catalogs
from collector.text.units import percent_range
from tests.gpu.flaws import FLAWS
from tests.gpu.nvml.check import the_devices_counters_are_read
from tests.support import REPOSITORY, cli, cli_json, rows

CHECKS = []
TIMED_STEPS = 150


class SkippedError(Exception):
    """A check cannot run on this device. Its text says why."""


def check(function):
    CHECKS.append(function)
    return function


def with_each_tracer(function):
    """Adds the check twice. It takes options too, which choose the windows or the client."""
    for name, options in (("windows", ""), ("cupti", "--device-kernels cupti")):
        check(functools.partial(function, tracer=options)).__name__ = f"{function.__name__}_{name}"


def environment(**variables):
    paths = filter(None, [os.environ.get("PYTHONPATH"), str(REPOSITORY)])
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | variables


def _command(device, job):
    module = "flaws" if job.split()[0] in FLAWS else "jobs"
    return [sys.executable, "-m", f"tests.gpu.{module}", device, *job.split()]


def bare(device, job):
    return json.loads(subprocess.check_output(_command(device, job), env=environment()))


def recorded(device, job, options="", status=0):
    """What the job has printed first, and its run."""
    folder = Path(tempfile.mkdtemp(dir="."))
    command = ["run", "-o", folder, *options.split(), "--", *_command(device, job)]
    done = cli(
        *command, status=status, env=environment(CHECKED_RUN=str(folder), CHECKED_OPTIONS=options)
    )
    assert "a hook failed" not in done.stderr, done.stderr
    if job not in ("kernels", "profiled"):  # which run torch.profiler themselves
        assert "no CUPTI client" not in done.stderr, done.stderr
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
    steps = [row for row in rows(run, "step_breakdown") if row["Step"] >= 2]
    return sum(row["Idle(us)"] for row in steps) / sum(row["Step Time(us)"] for row in steps)


def lines_of(run, spans):
    """The text of each one's line."""
    catalog = run._dataset.once(catalogs)[0]
    lines = (catalog.site(each["site"]).stack.line for each in spans)
    return [line and catalog.text(line) for line in lines]


@with_each_tracer
def kernels_are_those_of_torch_profiler(device, tracer):
    theirs, run = recorded(device, "kernels", f"--steps 1-2 {tracer}")
    ours = collections.Counter(f"{task['name']} of {task['origin']}" for task in tasks(run))
    assert ours == theirs != {}, (ours, theirs)
    assert {task["step"] for task in tasks(run)} == {1, 2}
    with_operator = [task for task in tasks(run) if task["origin"]]
    assert with_operator and all(ancestors(t, run)[-1] == t["origin"] for t in with_operator)
    assert any(ancestors(task, run)[0] == "Spin" for task in with_operator)
    on_device = [row for row in rows(run, "lines") if row["Device(us)"]]
    # The pretend operator is written in Python, and the CUPTI client sees the line inside it.
    calls = ("spin(", "pretend_launch(", "_sleep(")
    assert any(call in row["Text"] for row in on_device for call in calls), on_device
    assert rows(run, "modules")[0]["Device Forward(us)"] > 0
    return f"{sum(theirs.values())} tasks in two steps, {len(with_operator)} with an operator"


def _idle(device, load_ms, first_step_ms, tracer=""):
    truth, run = recorded(device, f"idle {load_ms} {first_step_ms}", tracer)
    steps = [row["Step"] for row in rows(run, "step_breakdown")]
    assert steps == list(range(15) if tracer else range(2, 13)), steps
    assert abs(idle_share(run) - truth) < 0.03, (idle_share(run), truth)
    return f"{idle_share(run):.1%} idle, and truly {truth:.1%}"


@with_each_tracer
def a_busy_device_is_not_idle(device, tracer):
    return _idle(device, 30, 0, tracer)


@with_each_tracer
def a_starved_device_is_idle(device, tracer):
    return _idle(device, 250, 0, tracer)


@check
def a_slow_first_step_is_passed_over(device):
    return _idle(device, 0, 3000)


@check
def overhead_of_each_mode(device):
    """It gives figures. Whether they are good is for a person with a quiet machine to say."""
    lines = []
    modes = {"device_bound": ["off", "auto"], "launch_bound": ["cupti"]}
    modes["replay"] = ["cupti --overhead 2%"]
    for job, own_modes in modes.items():
        alone = bare(device, f"timed {job}")
        lines.append(f"{job}, bare: {alone['after']:.2f} ms, slowest {alone['slowest']:.1f} ms")
        # A pretend device's figures mean nothing, so there each job and each mode only runs once.
        for mode in own_modes if device == "pretend" else itertools.chain(*modes.values()):
            ours, run = recorded(device, f"timed {job}", f"--device-kernels {mode}")
            sampled = {row["step"] for row in rows(run, "windows") if row["duration_ns"]}
            expected = {"auto": range(65, 73), "cupti": range(TIMED_STEPS)}.get(mode, ())
            assert set(expected) <= sampled and not run.spans.dropped, (job, mode, run.warnings)
            during, after = (ours[when] / alone[when] for when in ("during", "after"))
            lines.append(
                f"  {mode}: {during:.2f}x in steps 65-72, {after:.2f}x after them, "
                f"slowest {ours['slowest']:.1f} ms"
            )
    return "".join(f"\n    {line}" for line in lines)


@with_each_tracer
def a_graph_is_captured_and_replayed_undisturbed(device, tracer):
    result, run = recorded(device, "graph", f"--steps 0- --find-nan --dump stats {tracer}")
    assert result == bare(device, "graph")
    assert "captured a graph" in " ".join(run.warnings)
    assert "aten::exp" not in [dump["name"] for dump in rows(run, "dumps")]
    replayed = [task["step"] for task in tasks(run) if task["duration_ns"] > 500_000]
    assert {2, 3, 4} <= set(replayed)
    return f"{len(replayed)} long kernels"


@check
def a_graphs_kernels_have_the_operator_and_the_line_of_their_capture(device):
    _, run = recorded(device, "captured_model", "--device-kernels cupti")
    replayed = [t for t in tasks(run) if "GraphLaunch" in "".join(ancestors(t, run)[-1:])]
    with_operator = [task for task in replayed if task["origin"]]
    assert len(replayed) >= 5 * 3 and with_operator, replayed
    assert not any(text is None or "replay" in text for text in lines_of(run, replayed))
    [model] = [row for row in rows(run, "modules") if row["Module"] == "Spin"]
    assert model["Device Forward(us)"] > 5 * 3 * 900 and not run.spans.dropped
    return f"{len(replayed)} kernels, of {sorted({task['origin'] for task in with_operator})}"


def _stream(report):
    [stream] = [each for each in report["streams"] if each["unfinished"]]
    return stream


@check
def a_hang_names_the_kernel_that_is_stuck(device):
    options = "--device-kernels cupti --hang-timeout 2"
    reports = cli_json("faults", recorded(device, "stuck", options, status=137)[1].path, status=1)
    assert [report["kind"] for report in reports] == ["hang", "crash"]
    for stream in map(_stream, reports):
        assert stream["first_unfinished"]["module"] == "stuck", stream
        assert stream["last_finished"]["module"] == "before" and stream["unfinished"] >= 3, stream
    return f"{stream['first_unfinished']['name'][:40]} at {stream['first_unfinished']['where']}"


@check
def the_client_steps_aside_for_torch_profiler(device):
    theirs, run = recorded(device, "profiled", "--device-kernels cupti")
    steps = {task["step"] for task in tasks(run)}
    assert theirs > 0 and {0, 1, 2, 8} <= steps and 4 not in steps, (theirs, steps)
    return f"torch.profiler saw {theirs} tasks. {run.warnings}"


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
    run = recorded(device, "failed_assert", "--steps 1-2", status=1)[1]
    ours, jobs = cli_json("faults", run.path, status=1)
    assert "device-side assert" in ours["cause"] and "device-side assert" in jobs["cause"]
    assert "late" in ours["note"] and ours["met_by_collector"] and not jobs["met_by_collector"]
    assert ours["launched"] == jobs["launched"]
    assert "aten::index_select" in [each["name"] for each in ours["launched"]]
    return f"{len(ours['launched'])} suspects"


@check
def a_failed_assert_leaves_a_black_box(device):
    run = recorded(device, "failed_assert", "--device-kernels cupti", status=1)[1]
    [report] = cli_json("faults", run.path, status=1)
    stream = _stream(report)
    assert stream["last_finished"] and stream["first_unfinished"]["step"] == 2, stream
    return f"{stream['unfinished']} unfinished, from {stream['first_unfinished']}"


check(the_devices_counters_are_read)


def judged_pair(flaw, before, after, before_ms, after_ms):
    """`before` and `after` are findings. A saving outside its range is told, and is no failure."""

    def its(findings):
        return [n for n in findings if n.kind == flaw.kind and flaw.cause in (None, n.cause)]

    assert its(before), f"no finding of the kind {flaw.kind}, but {[n.text for n in before]}"
    assert not its(after), f"after the fix: {its(after)[0].text}"
    finding, saved = its(before)[0], 1 - after_ms / before_ms
    assert finding.user_where, f"it has no line: {finding.text}"
    low, high = finding.saving
    text = f"predicted {percent_range(low, high)}, measured {saved:.0%}"
    return f"{text}: {before_ms:.1f} to {after_ms:.1f} ms" + ", OUTSIDE" * (
        not low <= saved <= high
    )


def _pair(device, name):
    if device == "pretend":
        raise SkippedError("a pretend device runs no real kernels, so no fix saves it any time")
    jobs = name, f"{name} fixed"
    findings = [recorded(device, each)[1].findings for each in jobs]
    return judged_pair(FLAWS[name], *findings, *(bare(device, each) for each in jobs))


for _name in FLAWS:
    check(functools.partial(_pair, name=_name)).__name__ = f"pair_{_name}"
