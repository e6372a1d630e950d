"""What `why` says of a trace is true of its events, on made-up traces. Times are in ms."""

import itertools

import pytest

from collector.formats import kineto
from collector.text.printable import shortened_apart
from tests.importers.test_every_event import write
from tests.importers.test_observed_time import host, idle_percent, python, step, why, work
from tests.support import cli, cli_json


def busy_steps(count):
    return [
        e
        for n in range(count)
        for e in (step(n + 1, 10 * n, 10), *work(n + 1, 10 * n, 10 * n + 0.02, 9.9))
    ]


def task(name, start, length, category="kernel", **arguments):
    return host(category, name, start, length, pid=0, tid=7, device=0, stream=7, **arguments)


@pytest.mark.parametrize(
    "last",
    [[step(4, 30, 0.05)], [step(4, 30, 40), *work(4, 30, 30.02, 9.9)]],
    ids=["a stub", "what follows the loop"],
)
def test_a_last_step_that_ends_with_the_profiler_is_not_judged(last):
    answer = why([*busy_steps(3), *last])
    assert (answer["metrics"]["step_time_ms"], idle_percent(answer)) == (10, 1)
    assert "steps 1 to 3. Step 4 is left out" in answer["scope"] and not answer["findings"]
    assert cli_json("why", "t.json", "--steps", 4)["metrics"]["step_time_ms"] != 10


def test_a_last_step_that_is_slow_for_a_recorded_reason_is_judged():
    last = [step(4, 30, 50), *work(4, 30, 30.02, 9.9), python("save", 40, 40)]
    assert why([*busy_steps(3), *last])["metrics"]["step_time_ms"] == 20


@pytest.mark.parametrize(("period", "steps"), [(30, "steps 1 to 2"), (10, "steps 1 to 3")])
def test_where_only_kernels_have_steps_the_last_lacks_its_gap(period, steps, tmp_path):
    rows = [f"{n},gemm,MatMul,AI_CORE,{1000 * period * n},10000" for n in (1, 2, 3)]
    header = "Step Id,Name,Type,Accelerator Core,Start Time(us),Duration(us)"
    (path := tmp_path / "kernel_details.csv").write_text("\n".join([header, *rows]))
    answer = cli_json("why", path)
    assert answer["metrics"]["step_time_ms"] == period and steps in answer["scope"]


@pytest.mark.parametrize(
    ("strides", "is_thinned"), [(range(1, 31), True), ([1] * 30, False), ([10] * 30, False)]
)
def test_the_gaps_of_a_trace_that_lacks_most_operators_have_no_known_cause(strides, is_thinned):
    events = []
    for n, number in enumerate(itertools.accumulate(strides)):
        events += work(n + 1, 10 * n, 10 * n + 0.02, 5)
        events[-3]["args"]["External id"] = number
    idle, *losses = why(events)["findings"]
    assert idle["cause"] == ("unknown" if is_thinned else "python")
    assert ("up to" in idle["text"], len(losses)) == (is_thinned, is_thinned)
    assert all("at least 435 operators" in each["text"] for each in losses)


def test_backward_is_a_phase_before_torch_wrapped_its_nodes():
    nodes = [("AddmmBackward", 2, 5), ("torch::autograd::AccumulateGrad", 7, 1)]
    events = [step(1, 0, 10), *(host("Operator", *each, tid=2) for each in nodes)]
    assert "backward 60%" in str(why(events)["time"])


def test_a_forward_function_may_be_named_for_backward():
    calls = [("ScaleBackward", 0, 5), ("autograd::engine::evaluate_function: MmBackward0", 5, 2)]
    events = [step(1, 0, 10), *(host("cpu_op", *each) for each in calls)]
    assert "backward 20%" in str(why(events)["time"])


@pytest.mark.parametrize("dims", [b"[[32.0, 100.0], []]", b'[["32", "100"], []]'])
def test_sizes_that_were_saved_again_are_the_same_shapes(dims):
    assert kineto.shapes(dims) == "32,100;"


@pytest.mark.parametrize("saved", [float, str])
def test_ids_that_were_saved_again_still_tie_a_kernel_to_its_operator(saved):
    events = [e for n in range(3) for e in work(saved(n + 1), n, n + 0.02, 0.9)]
    assert "aten::mm 100%" in str(why(events)["time"])


def test_a_line_that_waits_for_the_device_is_not_in_operators():
    wait = [python("report", 1, 90), host("cuda_runtime", "cudaDeviceSynchronize", 2, 88)]
    text = str(
        why(
            [
                step(1, 0, 100),
                host("user_annotation", "forward", 0, 1),
                *work(1, 0, 0.02, 89.9),
                *wait,
            ]
        )["time"]
    )
    assert "90% (mostly waiting), at job.py:9 report" in text
    assert "waits for the device for 88%" in text


def test_a_wait_for_autograds_thread_is_not_counted_twice():
    events = [
        step(1, 0, 100),
        python("load", 0, 30, "data.py"),
        python("train", 30, 70),
        python("_engine_run_backward", 40, 60, "torch/autograd/graph.py"),
        host("cpu_op", "autograd::engine::evaluate_function: MmBackward0", 40, 60, tid=2),
    ]
    assert "The hottest line has 30% (mostly Python or waiting), at data.py:9" in str(
        why(events)["time"]
    )


@pytest.mark.parametrize(("length", "cause"), [(0.2, "launches"), (5, "communication")])
def test_a_short_call_of_a_devices_collective_waits_for_no_rank(length, cause):
    events = []
    for n in range(10):
        at = n * length
        events += [host("cpu_op", "c10d::allreduce_", at, length)]
        events += [
            host("cuda_runtime", "cudaLaunchKernel", at + length - 0.02, 0.01, correlation=n + 1)
        ]
        events += [task("ncclDevKernel_AllReduce(x)", at + length - 0.01, 0.01, correlation=n + 1)]
    assert [each["cause"] for each in why(events)["findings"]] == [cause]


@pytest.mark.parametrize(("gap", "has_caveat"), [(0.1, True), (100, False)])
def test_a_profiler_is_not_blamed_for_long_gaps(gap, has_caveat):
    [finding] = why([task("gemm", n * gap, gap / 2) for n in range(4)])["findings"]
    assert ("profiler slows" in finding["text"]) == has_caveat
    assert ("The gaps last up to 50.0 ms" in finding["text"]) != has_caveat
    assert ("profiler slows" in cli("why", "t.json").stdout) == has_caveat


@pytest.mark.parametrize(("gap", "has_caveat"), [(0.5, True), (50, False)])
def test_a_profiler_may_have_caused_short_gaps_in_python(gap, has_caveat):
    events = [python("train", 0, 5 * gap)]
    events += [e for n in range(5) for e in work(n + 1, n * gap, n * gap + 0.02, 0.05)]
    finding = why(events)["findings"][0]
    assert finding["cause"] == "python"
    assert ("slows each call of Python" in finding["text"]) == has_caveat


def test_a_host_without_torch_is_not_said_to_run_python():
    events = [e for n in range(3) for e in work(n + 1, 20 * n, 20 * n + 0.02, 5)[1:]]
    table = cli("why", write(events)).stdout.split("is idle for  ")[1]
    assert table.splitlines()[1].startswith("outside operators")


def test_operators_shares_leave_out_kernels_from_before_the_trace():
    events = [task("gemm", 0, 20, correlation=1), step(1, 0, 30), *work(5, 1, 20, 10)]
    assert "computing time: aten::mm 100%." in str(why(events)["time"])


def test_kernels_without_an_operator_are_said_to_be_listed_apart():
    text = str(why([task("gemm", 0, 30, correlation=1), *work(5, 1, 30, 10)])["time"])
    assert "gemm 75%, aten::mm 25%" in text and "goes by its own name" in text


def test_names_that_start_alike_are_told_apart():
    names = [f"void {'at::native::' * 9}{each}_kernel" for each in ("copy", "fill")]
    copy, fill, other = shortened_apart([*names, "gemm"], 60)
    assert copy.endswith("copy_kernel") and fill.endswith("fill_kernel") and other == "gemm"


def test_ranges_are_told_where_operators_are_a_small_part():
    events = [host("Session", "initialize", 0, 90), host("cpu_op", "aten::mm", 90, 10)]
    assert "initialize 90%" in str(why(events)["time"])


@pytest.mark.parametrize(
    ("computing", "advice"), [(2, "no more than that"), (50, "another stream")]
)
def test_overlap_is_advised_only_where_kernels_could_hide_the_copies(computing, advice):
    copy = task("Memcpy HtoD", 0, 50, "gpu_memcpy")
    [finding] = why([copy, task("gemm", 50, computing)])["findings"]
    assert advice in finding["advice"]


def test_steps_between_windows_are_not_said_to_be_covered():
    for n, number in enumerate((5, 16)):
        events = [step(number, 500 * n, 10), *work(n + 1, 500 * n, 500 * n + 0.02, 9)]
        write(events, f"windows/{n}.json")
    assert cli_json("why", "windows")["scope"].startswith("This covers 2 of steps 5 to 16")


def test_an_ascend_timeline_has_lines_of_python(data):
    answer = cli_json("why", data / "ascend/overlapping_hccl")
    assert "59% (mostly waiting), at main.py:483 __str__" in str(answer["time"])
    assert not any(each.startswith("Lines of Python") for each in answer["not_checked"])


def test_the_first_step_has_no_wait_for_work_from_before_the_trace():
    wait = host("cuda_runtime", "cudaStreamSynchronize", 0, 14)
    answer = why([step(1, 0, 24), wait, *work(1, 14, 14.02, 9.9)])
    assert answer["metrics"]["step_time_ms"] == pytest.approx(10, abs=0.1)
