"""What a trace says of a device's time: what is idle, what is unknown, and why. Times are in ms."""

from pathlib import Path

import pytest

from collector.formats import nsight_diagnostics, xla
from collector.vocabulary.warnings import kind_of
from tests.importers import vendor_files
from tests.importers.test_every_event import event, write
from tests.support import cli_json


def host(category, name, start, length, **arguments):
    return event(category, name, 1000 * (1000 + start), 1000 * length, **arguments)


def step(number, start, length):
    return host("user_annotation", f"ProfilerStep#{number}", start, length)


def work(link, launched, start, length, *, name="gemm", stream=7, launch=0.01):
    """An operator, its launch and its kernel."""
    place = {"pid": 0, "tid": stream, "device": 0, "stream": stream}
    return [
        host("cpu_op", "aten::mm", launched, launch + 0.01),
        host("cuda_runtime", "cudaLaunchKernel", launched + 0.005, launch, correlation=link),
        host("kernel", name, start, length, correlation=link, **place),
    ]


def why(events, *options):
    return cli_json("why", write(events), *options)


def idle_percent(answer):
    return round(answer["metrics"]["device_idle_percent"])


def unknown(answer):
    return [each for each in answer["not_checked"] if "unknown, not idle" in each]


def python(function, start, length, file="job.py"):
    return host("python_function", f"{file}(9): {function}", start, length)


@pytest.mark.parametrize("steps", [[step(6, 0, 100)], []], ids=["a step", "no steps"])
def test_the_hosts_time_before_the_first_kernel_and_after_the_last_is_idle(steps):
    calls = [python("prepare", 0, 60), python("decode", 90, 10)]
    answer = why([*steps, *calls, *work(1, 60, 60.02, 30)])
    assert idle_percent(answer) == 70 and not unknown(answer)
    assert answer["findings"][0]["where"] == "job.py:9"
    [row] = cli_json("summary", "t.json", "--table", "step_breakdown")
    assert (row["Step Time(us)"], row["Idle(us)"]) == (30_000, 0)  # as the vendors have it


def test_a_first_step_lasts_until_its_device_is_through():
    answer = why([step(6, 0, 61), *work(1, 60, 60.02, 39.98)])
    assert (answer["metrics"]["step_time_ms"], idle_percent(answer)) == (100, 60)


def test_the_profilers_start_and_stop_are_not_idle():
    own = [python("start_trace", 0, 50, "profiler.py"), python("stop", 80, 50, "profiler.py")]
    assert idle_percent(why([*own, *work(1, 50, 50.02, 30)])) == 0


@pytest.mark.parametrize(
    "events",
    [
        [*work(1, 0, 0.02, 0.01, stream=2), *work(2, 1, 50, 50)],
        [host("cuda_runtime", "cudaDeviceSynchronize", 0, 50), *work(2, 50, 50.02, 50)],
        [*work(1, 0, 0.02, 25), *work(2, 25, 25, 50)[:2], *work(3, 26, 75, 25)],
    ],
    ids=["a kernel waits", "the host waits", "a kernel was lost"],
)
def test_work_that_the_trace_lacks_is_unknown(events):
    answer = why([step(1, 0, 100), *events])
    assert (idle_percent(answer), answer["findings"]) == (0, [])
    [text] = unknown(answer)
    assert "50.0 ms" in text


def test_a_stream_that_starts_late_beside_recorded_work_has_no_backlog():
    answer = why([*work(1, 0, 0.02, 60), *work(2, 1, 80, 20, stream=2)])
    assert idle_percent(answer) == 20 and not unknown(answer)


def test_a_chosen_step_is_not_idle_while_the_device_is_behind():
    events = [e for n in range(4) for e in (step(n, n, 1), *work(n + 1, n, 10 * n + 0.02, 10))]
    answer = why(events, "--steps", 3)
    assert (idle_percent(answer), answer["metrics"]["step_time_ms"]) == (0, 10)


@pytest.mark.parametrize(
    ("slow", "cause", "advice"),
    [({0}, "start-up", "Warm up"), ({0, 1, 2}, "host operator", "The device's runtime blocks")],
)
def test_a_launch_that_is_slow_only_at_first_is_start_up(slow, cause, advice):
    events, at = [], 0
    for n in range(3):
        launch = 50 if n in slow else 0.01
        events += work(n + 1, at, at + launch + 0.01, 10, launch=launch)
        at += launch + 10
    [finding] = why(events)["findings"]
    assert finding["cause"] == cause and finding["advice"].startswith(advice)


@pytest.mark.parametrize(
    ("has_steps", "links_go_on", "ranks"), [(False, True, 1), (True, True, 1), (False, False, 2)]
)
def test_windows_are_one_rank_if_their_launches_go_on_counting(has_steps, links_go_on, ranks):
    for n, at in enumerate((0, 500)):
        link = 1 + 2 * n * links_go_on
        events = [*work(link, at, at + 0.02, 10), *work(link + 1, at + 30, at + 30.02, 10)]
        write([step(1, at, 40)] * has_steps + events, f"windows/{n}.json")
    summary = cli_json("summary", "windows")
    assert (summary["ranks"], idle_percent(summary)) == (ranks, 50)
    assert summary["steps"] == 2 * has_steps


def test_the_time_between_a_hosts_windows_is_not_python():
    for n in range(2):
        operator = host("cpu_op", "aten::mm", 900 * n, 200, **{"External id": n + 1})
        write([operator], f"windows/{n}.json")
    answer = cli_json("why", "windows")
    assert (answer["findings"], answer["scope"]) == ([], "This covers 400 ms, with no steps.")


def test_a_trace_of_ranges_gets_an_account_of_its_time():
    parts = (("backbone", 0, 20), ("match", 20, 80), ("sort", 30, 10))
    answer = why([host("nvtx", name, start, length) for name, start, length in parts])
    assert "match 70%, backbone 20%, sort 10%" in str(answer["time"])
    assert any("this trace has no kernels" in each for each in answer["not_checked"])


SHAPE = "bf16[8,8]{1,0:T(8,128)(2,1)S(5)}"


@pytest.mark.parametrize(
    ("instruction", "kind"),
    [
        (f"%copy-done.1 = {SHAPE} copy-done(({SHAPE}, u32[]) %copy-start)", "memcpy"),
        (f"%in.1 = (({SHAPE}, {SHAPE}), token[]) infeed(token[] %t)", "memcpy"),
        (f"%r = ({SHAPE}, token[]) recv-done(token[] %r), is_host_transfer=true", "memcpy"),
        (f"%r = ({SHAPE}, token[]) recv-done(token[] %r), channel_id=1", "communication"),
        (f"%mean.2 = {SHAPE} all-reduce({SHAPE} %fusion.1), channel_id=1", "communication"),
        (f"%reduce-scatter-done = {SHAPE} async-done({SHAPE} %a)", "communication"),
        ("all-gather-done.3", "communication"),  # as the JSON has it
        (f"%fusion.1 = {SHAPE} fusion({SHAPE} %all-reduce.1, {SHAPE} %copy-done)", "kernel"),
        (f"%all_reduce_fusion = {SHAPE} fusion({SHAPE} %a), kind=kLoop", "kernel"),
        (f"%copy.4 = {SHAPE} copy({SHAPE} %a)", "kernel"),
        (f"%cond.1 = ({SHAPE}) conditional(pred[] %p)", None),
    ],
)
def test_a_tpus_instruction_is_told_by_its_opcode(instruction, kind):
    meaning = xla.task_meaning(instruction, {})
    assert (meaning and meaning.kind) == kind


@pytest.mark.parametrize(("opcode", "words"), [("copy-done", "copies"), ("infeed", "infeed")])
def test_a_tpus_waits_are_not_computing(opcode, words):
    events = [(f"%a = {SHAPE} {opcode}(%b)", 0, 900), (f"%c = {SHAPE} fusion(%a)", 900, 100)]
    Path("a.xplane.pb").write_bytes(vendor_files.plane("/device:TPU:0", {"XLA Ops": events}))
    [finding] = cli_json("why", "a.xplane.pb")["findings"]
    assert finding["share"] == 0.9 and f"only waits for {words}" in finding["text"]


def test_tensorflows_kernels_are_summed_by_their_operators_type():
    calls, kernels = [], []
    for n, kind in enumerate(["Cast", "Cast", "Cast", "MatMul"]):
        link = {"correlation_id": n + 1}
        calls += [(f"layer_{n}/{kind}:{kind}", 10 * n, 5), ("launch", 10 * n + 1, 2, link)]
        kernels += [("kernel", 10 * n + 5, 10, link)]
    planes = ("/host:CPU", {"main": calls}), ("/device:GPU:0", {"Stream #7": kernels})
    Path("a.xplane.pb").write_bytes(b"".join(vendor_files.plane(*each) for each in planes))
    assert "Cast 75%, MatMul 25%" in str(cli_json("why", "a.xplane.pb")["time"])


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("Not all CUDA events might have been collected.", "note"),
        ("CUPTI dropped 744568 records. Some CUPTI events might be missing.", "loss"),
        ("Number of incomplete CUPTI events dropped: \t17.", "loss"),
        ("Not all NVTX events might have been collected.", "note"),
        ("Number of incomplete CUPTI events dropped: 0.", None),
        ("CUPTI dropped 0 records.", None),
        ("Number of CUDA events collected: \t12.", None),
        ("Loaded CUPTI library: /home/me/libcupti.so", None),
    ],
)
def test_nsights_diagnostics_are_told_apart(text, kind):
    warning = nsight_diagnostics.warning(text)
    assert (warning and kind_of(warning)) == kind


def test_nsights_lost_events_are_a_finding_unless_they_are_a_helpers():
    path = vendor_files.nsight(Path("a.sqlite"))
    rows = [
        (vendor_files.PID << 24, "CUPTI dropped 9 records."),
        (5 << 24, "CUPTI dropped 7 records."),
    ]
    vendor_files.write_database(path, {"DIAGNOSTIC_EVENT(globalPid, text)": rows})
    [lost] = [each for each in cli_json("why", path)["findings"] if each["kind"] == "lost data"]
    assert "dropped 9 records" in lost["text"]


@pytest.mark.parametrize(
    "collective", ["ncclDevKernel_Generic_4(Args)", "void deep_ep::internode::cached_notify<8>()"]
)
def test_a_straggler_is_named_from_kernels_that_do_not_say_their_kind(collective):
    for rank in range(2):
        events, busy = [], 60 + 30 * rank
        for n in range(6):
            at = 100 * n
            events += [step(n, at, 100), *work(2 * n + 1, at, at + 0.02, busy - 0.02)]
            events += work(2 * n + 2, at + 1, at + busy, 99 - busy, name=collective)
        write(events, f"ranks/{rank}.json", distributedInfo={"rank": rank})
    [finding] = cli_json("why", "ranks")["findings"]
    assert (finding["kind"], finding["ranks"]) == ("slow rank", [1])
    assert "profiler slows" not in finding["text"]
