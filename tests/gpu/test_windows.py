"""What only the pretend device can be made to do: lose kernels, fill its queue, err once."""

import textwrap

import pytest

import collector
from tests.gpu.checks import ancestors, environment, idle_share, lines_of, tasks
from tests.support import cli, cli_json, rows, script
from tests.warm_torch import warm_torch

START = """
import collector, os, time, torch
from tests.gpu import devices, jobs
device = devices.Pretend()
is_tracing = lambda: bool(device.machine.queues.pretend_is_tracing())
step = jobs.trainer(model := jobs.Spin(device, 10, 2))
"""
# A wait for data comes before each step, and an evaluation before step 8.
WITH_GAPS_BETWEEN_STEPS = """
        for number in range(13):
            time.sleep(0.06)
            if number == 8: device.spin(2000); device.wait()
            with collector.step(): step()
"""
CONFIG = '{"grid": [2, 3, 1], "block": [128, 1, 1], "registers": 40}'


def record(code, options="", status=0, **variables):
    job = warm_torch(script(START + textwrap.dedent(code)))
    done = cli(
        "run", "-o", "r", *options.split(), *job, status=status, env=environment(**variables)
    )
    assert "a hook failed" not in done.stderr
    return done.stdout.split(), collector.open_run("r")


def sampled(run):
    return [row["Step"] for row in rows(run, "step_breakdown")]


def test_a_full_queue_is_a_wait_for_the_device_and_no_operator():
    _, run = record("device.machine.queues.pretend_set_depth(2)\nfor _ in range(3): step()")
    assert {task["origin"] for task in tasks(run)} == {"pretend::spin"}
    assert {tuple(ancestors(task, run)) for task in tasks(run)} == {("Spin", "pretend::spin")}
    waits = [span for span in rows(run) if span["name"] == "Command Buffer Full"]
    parts = [n for n in rows(run, "breakdown") if (n["Of"], n["Activity"]) == ("host", "device")]
    waited_ns = 1000 * sum(each["Time(us)"] for each in parts)
    assert waits and waited_ns >= 0.9 * sum(each["duration_ns"] for each in waits)


def test_a_window_has_launch_configurations_compiled_kernels_shapes_and_the_allocators_calls():
    code = """
        import sys, types
        class CachingAutotuner:
            inductor_meta = {"kernel_name": "triton_poi_fused_add_0"}
            def run(self, *arguments, stream): device.machine.queues.pretend_launch(0, 1000)
        module = types.SimpleNamespace(CachingAutotuner=CachingAutotuner)
        sys.modules["torch._inductor.runtime.triton_heuristics"] = module
        own, x = CachingAutotuner.run, torch.ones(8, 4)
        device.machine.state.retries = 3
        for _ in range(14):
            torch.pretend.empty_cache()
            CachingAutotuner().run(x, x, 32, stream=0)
            step()
        print(CachingAutotuner.run is own)
    """
    printed, run = record(code)
    compiled = [task for task in tasks(run) if task["origin"] != "pretend::spin"]
    assert {(n["origin"], n["shapes"]) for n in compiled} == {("triton_poi_fused_add_0", "8,4;8,4")}
    assert "CachingAutotuner().run(" in lines_of(run, compiled)[0] and printed == ["True"]
    assert {task["details"] for task in tasks(run)} == {CONFIG}
    assert {2, 3} <= {span["step"] for span in rows(run) if span["name"] == "cudaFree"}
    assert [(n["name"], n["value"]) for n in rows(run, "samples")] == [("allocator retries", 3)]


def test_reading_a_window_imports_nothing_as_that_would_hold_the_gil():
    code = """
        import sys, threading
        main = threading.get_ident()
        class Watcher:
            def find_spec(self, name, *_):
                if threading.get_ident() != main: print(name)
        step(); sys.meta_path.insert(0, Watcher())
        for _ in range(14): step(); device.machine.queues.pretend_launch(0, 1000)
    """
    printed, run = record(code)
    assert tasks(run) and not printed


def test_a_step_that_has_lost_kernels_is_counted_and_not_called_idle():
    code = """
        for number in range(4):
            device.machine.queues.pretend_lose(3 if number == 2 else 0)
            step()
    """
    _, run = record(code, "--steps 0-")
    assert sampled(run) == [0, 1, 3]
    assert "3 launches have no kernel" in " ".join(run.warnings)


def test_every_device_in_use_is_waited_for():
    _, run = record("for _ in range(3): device.spin(300, device=1); step()")
    assert [task["step"] for task in tasks(run) if task["device"] == 1] == [2]
    assert "no kernel" not in " ".join(run.warnings)


def test_a_wait_for_data_between_marked_steps_is_idle_and_an_evaluation_is_in_no_step():
    _, run = record(WITH_GAPS_BETWEEN_STEPS)
    assert sampled(run) == list(range(2, 13)) and idle_share(run) > 0.5
    assert len(tasks(run)) == 110
    assert {round(row["Computing(us)"]) for row in rows(run, "step_breakdown")} == {20_000}


def test_a_forked_worker_inherits_no_running_kineto():
    code = """
        class Data(torch.utils.data.Dataset):
            def __len__(self): return 2
            def __getitem__(self, index): return is_tracing()
        step()
        for is_on in torch.utils.data.DataLoader(Data(), num_workers=1):
            print(is_on.item()); step()
    """
    printed, run = record(code, "--steps 0-")
    assert printed == ["False", "False"] and len(tasks(run)) == 30


def test_a_loop_with_no_steps_and_no_modules_does_not_keep_a_window_open():
    code = """
        for _ in range(3): step()
        x = torch.ones(1)
        print(is_tracing())
        while is_tracing(): x.neg_()
    """
    printed, run = record(code, "--steps 0-")
    assert printed == ["True"] and len(tasks(run)) == 30


def test_an_error_that_does_not_stick_is_passed_on_to_the_job():
    code = """
        device.machine.state.is_sticky = False
        step(); step()
        device.machine.state.error = "CUDA error: once"
        try:
            while True: step()
        except RuntimeError as error: print(str(error)[-4:])
    """
    printed, run = record(code)
    assert printed == ["once"] and cli_json("faults", run.path, status=1)[0]["met_by_collector"]


def test_a_job_that_fails_does_not_wait_at_exit_for_a_device_that_is_stuck():
    _, run = record("step(); step(); device.spin(10**7); 1 / 0", "--steps 0-", status=1)
    assert cli_json("faults", run.path, status=1)[0]["cause"].startswith("ZeroDivisionError")


@pytest.mark.parametrize(
    ("variable", "tool"), [("CUDA_INJECTION64_PATH", "Nsight"), ("KINETO_USE_DAEMON", "dynolog")]
)
def test_another_tracer_is_left_alone(variable, tool):
    # Set after torch's import, so that Kineto itself looks for no daemon.
    _, run = record(f"os.environ[{variable!r}] = '1'\nfor _ in range(3): step()")
    assert not tasks(run) and f"left to {tool}" in " ".join(run.warnings)


def test_a_compiled_graphs_inputs_die_when_it_lets_go_of_them():
    code = """
        import weakref
        from collector.frameworks.pytorch import hooks, patches
        def run_graph(_, inputs):
            alive = weakref.ref(inputs.pop())
            print(alive() is None)
        hook = lambda exits, given, _: patches.tracker.graph(exits, *given)
        hooks.wrapped(run_graph, hook)(None, [torch.ones(2)])
    """
    assert record(code, "--find-nan")[0] == ["True"]


def test_the_job_never_waits_for_a_sample_and_runs_no_kineto_itself():
    code = """
        for _ in range(14): step(); print(torch.autograd._profiler_enabled())
    """
    printed, run = record(code)
    assert set(printed) == {"False"} and sampled(run) == list(range(2, 13))
    last_ns = max(span["start_ns"] for span in rows(run) if span["kind"] == "step")
    own = [s["name"] for s in rows(run) if "collector" in s["name"] and s["start_ns"] < last_ns]
    assert own == ["collector: sampling kernels"]  # Kineto's start
    assert "sampled in 11 of 14 steps" in " ".join(run.warnings)


def test_a_kernel_that_no_operator_launched_has_its_line():
    code = """
        device.machine.queues.pretend_set_tracing_cost(5_000_000)
        for _ in range(4):
            for _ in range(20): device.machine.queues.pretend_launch(0, 7)
            step()
    """
    _, run = record(code)
    bare = [task for task in tasks(run) if task["duration_ns"] == 7]
    assert set(lines_of(run, bare)) == {
        "for _ in range(20): device.machine.queues.pretend_launch(0, 7)"
    }
    assert {(ancestors(t, run)[-1], t["origin"]) for t in bare} == {("cudaLaunchKernel", None)}


def test_kernels_follow_the_launch_rule():
    code = """
        for _ in range(4):
            with collector.span("wanted"): device.spin(7)
            step()
    """
    _, run = record(code, "--steps 1-2 --range wanted")
    assert [(t["step"], t["duration_ns"]) for t in tasks(run)] == [(1, 7e6), (2, 7e6)]


def test_without_steps_windows_follow_the_outermost_module():
    _, run = record("del step\nfor _ in range(30): model(); device.wait()", "--device-kernels on")
    assert len(tasks(run)) == 300 and len(rows(run, "windows")) > 1


def test_without_a_compiler_kernels_still_have_their_operator(tmp_path):
    _, run = record("for _ in range(3): step()", CXX="/absent", COLLECTOR_CACHE=str(tmp_path))
    assert len(tasks(run)) == 10
    assert {(t["origin"], ancestors(t, run)[-1]) for t in tasks(run)} == {("pretend::spin",) * 2}


def test_the_jobs_own_profiler_keeps_working_and_windows_return():
    printed, run = record("del step; print(jobs.profiled(device))", "--device-kernels on")
    assert printed == ["15"] and {0, 1, 2, *range(7, 14)} <= set(sampled(run))
    assert 4 not in sampled(run)
