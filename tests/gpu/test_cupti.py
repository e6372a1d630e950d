"""The CUPTI client, on the pretend device and against the stand-in for libcupti."""

import importlib.util
import subprocess
import textwrap
from pathlib import Path

import pytest

import collector
from tests.gpu import cupti, test_windows
from tests.gpu.checks import ancestors, environment, idle_share, lines_of, tasks
from tests.gpu.test_windows import START, WITH_GAPS_BETWEEN_STEPS, sampled
from tests.support import COLLECTOR, REPOSITORY, Service, cli, cli_json, fates, rows, script

pytestmark = pytest.mark.skipif(not cupti.headers(), reason="needs NVIDIA's headers")


def record(code, options="", **more):
    return test_windows.record(code, f"--device-kernels cupti {options}", **more)


def test_the_clients_declarations_are_those_of_nvidias_headers():
    source, ours = Path(cupti.__file__).with_name("same_abi.cpp"), "collector/client/cupti/cpp"
    flags = ["-std=c++17", "-fsyntax-only", "-isystem", cupti.headers(), f"-I{REPOSITORY / ours}"]
    subprocess.run(["c++", *flags, source], check=True)


def test_the_client_needs_neither_python_nor_torch_nor_cuda():
    library = importlib.util.find_spec("collector.client.cupti._client").origin
    needed = subprocess.check_output(["ldd", "-r", library], text=True, stderr=subprocess.STDOUT)
    assert not any(word in needed.lower() for word in ("python", "torch", "cuda", "undefined"))


def test_every_task_of_every_thread_has_its_operator_step_and_line():
    code = """
        import threading
        def other():
            for _ in range(700): torch.ops.pretend.spin(1, 1000)
        for number in range(20):
            with collector.step():
                (thread := threading.Thread(target=other)).start()
                model()
                device.machine.queues.pretend_copy(0, 1000)
                thread.join()
    """
    _, run = record(code)
    found = tasks(run)
    assert len(found) == 20 * 711 and fates(run.spans)[1:] == (0, 0) and not run.warnings
    assert {task["step"] for task in found} == set(sampled(run)) == set(range(20))
    assert set(zip(lines_of(run, found), (t["origin"] for t in found), strict=True)) == {
        ("queues.pretend_launch(device, length_ns)", "pretend::spin"),
        ("device.machine.queues.pretend_copy(0, 1000)", None),
    }
    copy = next(task for task in found if task["kind"] == "memcpy")
    assert copy["name"] == "Memcpy HtoD (Pageable -> Device)" and found[0]["blocks"] in (6, None)
    assert ancestors(copy, run)[-1] == "cudaMemcpyAsync"
    assert {task["details"] for task in found} == {test_windows.CONFIG, None}


def test_names_are_demangled_a_collective_is_known_by_its_own_and_a_free_has_its_line():
    code = """
        names = [b"_Z4gemmIfEvPT_", b"f", b"ncclDevKernel_AllReduce_Sum_f32_RING_LL"]
        step(); torch.pretend.empty_cache()
        for name in names: device.machine.stand_in.stand_in_burst(1, name)
    """
    _, run = record(code)
    found = {(t["name"], t["kind"], t["op_type"]) for t in tasks(run) if not t["origin"]}
    [free] = [span for span in rows(run) if span["name"] == "cudaFree"]
    assert lines_of(run, [free]) == ["queues.pretend_free(0, 20_000_000)"]
    assert found == {
        ("void gemm<float>(float*)", "kernel", None),
        ("f", "kernel", None),
        ("ncclDevKernel_AllReduce_Sum_f32_RING_LL", "communication", "AllReduce"),
    }


def test_dropped_records_are_counted_and_their_step_is_not_called_idle():
    code = """
        for number in range(6):
            device.machine.stand_in.stand_in_drop(3 if number == 4 else 0)
            step(); device.wait()
    """
    _, run = record(code)
    assert (len(tasks(run)), run.spans.dropped) == (57, 3) and 4 not in sampled(run)
    assert "3 launches have no kernel" in " ".join(run.warnings)


def test_waits_for_the_device_are_spans_and_are_not_counted_twice():
    code = """
        device.machine.queues.pretend_set_depth(2)
        for _ in range(5): step(); device.spin(200); device.wait()
    """
    _, run = record(code)
    calls = {span["name"] for span in rows(run) if span["kind"] == "api"}
    assert calls == {"Command Buffer Full", "cudaDeviceSynchronize"}
    [wait] = [row for row in rows(run, "lines") if "pretend_wait" in (row["Text"] or "")]
    assert wait["Operators(us)"] == 0 < wait["Waiting(us)"]


def test_an_evaluation_between_marked_steps_is_in_none_and_a_wait_for_data_is_idle():
    _, run = record(WITH_GAPS_BETWEEN_STEPS)
    assert sampled(run) == list(range(13)) and idle_share(run) > 0.5
    assert {round(row["Computing(us)"]) for row in rows(run, "step_breakdown")} == {20_000}


def test_a_job_without_steps_has_all_its_time_on_the_device():
    _, run = record("del step\nfor _ in range(70): model(); device.wait()")
    assert len(tasks(run)) == 700
    [row] = rows(run, "step_breakdown")
    assert row["Computing(us)"] == pytest.approx(700 * 2000, rel=1e-3)


def test_under_a_budget_it_is_on_only_in_recorded_steps():
    code = """
        for _ in range(120):
            print(device.machine.stand_in.stand_in_is_tracing() & 1)
            step(); device.wait()
    """
    printed, run = record(code, "--overhead 2%")
    recorded = {row["step"] for row in rows(run, "recorded")} - {None}
    assert {task["step"] for task in tasks(run)} == recorded == set(sampled(run))
    assert len(tasks(run)) == 10 * len(recorded) and printed.count("0") > 60


def test_a_graph_that_is_captured_in_an_unrecorded_step_has_its_operators():
    code = """
        step()
        while device.machine.stand_in.stand_in_is_tracing() & 1: step()
        graph = device.capture(lambda: device.spin(7))
        for _ in range(40): graph.replay(); step(); device.wait()
    """
    _, run = record(code, "--overhead 10%")
    assert {t["origin"] for t in tasks(run) if t["duration_ns"] == 7e6} == {"pretend::spin"}


def test_it_comes_back_after_torch_profiler_if_that_lets_go():
    code = "del step; device.machine.stand_in.stand_in_let_kineto_go(); jobs.profiled(device)"
    _, run = record(code)
    assert {task["step"] for task in tasks(run)} == {0, 1, 2, *range(6, 14)}
    assert not run.spans.dropped
    assert {row["tracer"] for row in rows(run, "traced")} == {"cupti"}


def test_a_forked_child_leaves_cupti_alone_and_ends():
    code = """
        import ctypes
        step()
        for ending in (os._exit, ctypes.CDLL(None).exit):
            if not (child := os.fork()):
                torch.nn.Linear(1, 1)(torch.ones(1)), ending(0)
            print(os.waitpid(child, 0)[1])
        step()
    """
    printed, run = record(code)
    assert printed == ["0", "0"] and len(tasks(run)) == 20
    assert "CUPTI" not in " ".join(run.warnings)


def test_under_nsight_nothing_is_traced():
    _, run = record("for _ in range(3): step()", CUDA_INJECTION64_PATH="1")
    assert not tasks(run) and "Nsight" in " ".join(run.warnings)


def test_without_cupti_kernels_are_sampled_and_the_run_says_why():
    code = f"import torch; torch.version.cuda = '11.8'{START}for _ in range(3): step()"
    cli("run", "-o", "r", "--device-kernels", "cupti", *script(code), env=environment())
    run = collector.open_run("r")
    assert sampled(run) == [2] and "libcupti.so.11 is not found" in " ".join(run.warnings)


def test_a_client_that_was_not_built_is_not_blamed_on_a_missing_compiler():
    code = f"import sys; sys.modules['collector.client.cupti._client'] = None{START}step()"
    cli("run", "-o", "r", "--device-kernels", "cupti", *script(code), env=environment())
    assert "or the build failed. To see why" in " ".join(collector.open_run("r").warnings)


def test_nvidias_own_library_has_each_function_and_without_a_driver_says_no():
    """With a driver, it starts."""
    code = f"""
        import collector, ctypes, torch
        ctypes.CDLL({str(cupti.headers().parent / "lib/libcupti.so.13")!r})
        with collector.step(): torch.ones(1)
    """
    cli("run", "-o", "r", "--device-kernels", "cupti", *script(code))
    run = collector.open_run("r")
    has_started = any(fact["name"] == "tracer" for fact in rows(run, "facts"))
    assert has_started != ("no CUPTI client: CUPTI_ERROR" in " ".join(run.warnings))


def test_a_kill_gives_the_last_kernel_that_is_known_and_says_what_is_not():
    code = """
        step(); device.wait()
        while not len(collector.open_run("r").table("windows")): time.sleep(0.05)
        os.kill(os.getpid(), 9)
    """
    _, run = record(code, status=137)
    [stream] = cli_json("faults", run.path, status=1)[0]["streams"]
    assert stream["last_finished"]["operator"] == "pretend::spin" and not stream["unfinished"]
    text = cli("faults", run.path, status=1).stdout
    assert "last finished:    spin_kernel of pretend::spin" in text and "are not known" in text


def test_a_stuck_kernel_holds_back_only_a_few_that_had_finished():
    code = """
        import pyarrow.compute as pc
        is_task = pc.field("device") >= 0
        device.spin(1); device.wait()
        for _ in range(80): device.spin(2)
        device.spin(10**6)
        while len(collector.open_run("r").table("spans").filter(is_task)) < 70: time.sleep(0.05)
        os.kill(os.getpid(), 9)
    """
    _, run = record(code, status=137)
    assert 70 <= len(tasks(run)) <= 81


def test_a_hang_names_the_launches_whose_kernels_cupti_keeps_back():
    code = "del step; device.machine.stand_in.stand_in_withhold(); jobs.stuck(device)"
    _, run = record(code, "--hang-timeout 2", status=137, CHECKED_RUN="r")
    for report in cli_json("faults", run.path, status=1):
        launches = report["overdue_launches"]
        modules = [each["module"] for each in launches["first"]]
        assert modules[-3:] == ["stuck", "after", "after"] and launches["count"] == len(modules)
    text = cli("faults", run.path, status=1).stdout
    assert "not known to have finished" in text and "No kernel is" not in text
    assert "a launch of pretend::spin" in text and "in stuck, step 1, at " in text


def test_launches_whose_kernels_come_late_are_not_named_later():
    code = """
        device.machine.stand_in.stand_in_withhold()
        graph = device.capture(lambda: device.spin(1))
        step(); device.spin(1700); device.wait(); step(); device.wait()
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    """
    _, run = record(code, "--hang-timeout 2", status=1)
    assert "overdue launches" in [fact["name"] for fact in rows(run, "facts")]
    assert "overdue_launches" not in cli_json("faults", run.path, status=1)[-1]


def test_a_service_that_is_behind_has_the_kernels_before_it_reports_an_exception(service):
    code = f"""
        import os, signal
        from collector.client.client import ambient
        from collector.client.recording.faults import report_exception
        step(); device.wait(); collector.flush()
        os.kill({service.process.pid}, signal.SIGSTOP)
        try:
            step(); device.fail_an_assert(); device.wait()
        except RuntimeError as error:
            report_exception(ambient._recorder, error)
        finally:
            os.kill({service.process.pid}, signal.SIGCONT)
    """
    options = ["--address", service.address, "--name", "run", "--device-kernels", "cupti"]
    cli("run", *options, *script(textwrap.dedent(START) + textwrap.dedent(code)), env=environment())
    [report] = cli_json("faults", service.closed_run().path, status=1)
    [stream] = report["streams"]
    assert stream["unfinished"] and stream["first_unfinished"]["step"] >= 1


def test_a_kernel_that_was_only_slow_is_not_blamed_later():
    code = """
        step(); device.spin(1500); device.wait(); step(); device.wait()
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    """
    _, run = record(code, "--hang-timeout 2", status=1)
    report = cli_json("faults", run.path, status=1)[-1]
    assert [each["unfinished"] for each in report["streams"]] == [0] and 1 not in sampled(run)
    assert sum(task["unfinished"] for task in tasks(run)) == 1


def test_a_capture_of_a_paused_job_has_all_kernels_of_its_steps(tmp_path):
    code = START + "step(); print(flush=True)\nwhile not os.path.exists('end'): step()"
    with Service(tmp_path, "--paused", "--device-kernels", "cupti") as service:
        command = ["run", "--address", service.address, "--name", "run", *script(code)]
        with subprocess.Popen(
            [*COLLECTOR, *command], stdout=subprocess.PIPE, env=environment()
        ) as job:
            job.stdout.readline()
            cli("capture", "--address", service.address, "--num-steps", 3)
            Path("end").touch()
        run = service.closed_run()
    assert len(tasks(run)) == 30 and len(sampled(run)) == 3
