"""The figures of kernels, shapes, modules and phases, against made-up and real traces' events."""

import collections
import gzip
import json
from pathlib import Path

import pytest

from collector.analysis.views.why import explain
from collector.vocabulary.activities import Activity
from tests.analysis.made_up import written
from tests.support import imported, rows

RANK_WAIT = Activity.RANK_WAIT


def values(run, table, *columns):
    return [tuple(row[column] for column in columns) for row in rows(run, table)]


def events_of(path, category):
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    return [each for each in events if each.get("cat") == category]


def trace_of(*calls):
    """Each call is an operator's name and shapes, and its kernel's name and microseconds."""
    events = []
    for number, (operator, shapes, kernel, kernel_us) in enumerate(calls, 1):
        common = {"ph": "X", "ts": 1000 * number}
        on_host = common | {"pid": 9, "tid": 9, "cat": "cpu_op", "name": operator, "dur": 10}
        on_device = common | {"pid": 0, "tid": 7, "cat": "kernel", "name": kernel, "dur": kernel_us}
        events.append(on_host | {"args": {"External id": number, "Input Dims": shapes}})
        events.append(on_device | {"args": {"External id": number, "device": 0, "stream": 7}})
    Path("trace.json").write_text(json.dumps({"schemaVersion": 1, "traceEvents": events}))
    return imported("trace.json")


def test_kernels_has_collectives_and_each_kernels_total_over_its_operators():
    run = trace_of(
        ("aten::mm", [], "gemm", 150),
        ("aten::add", [], "add", 200),
        ("aten::addmm", [], "gemm", 100),
        ("record_param_comms", [], "ncclDevKernel_AllReduce_Sum_f32_RING_LL", 550),
    )
    columns = ("Operator", "Time(us)", "Kernel Count", "Kernel Time(us)", "Kernel Share(%)")
    assert values(run, "kernels", *columns) == [
        ("AllReduce", 550, 1, 550, 55),
        ("aten::mm", 150, 2, 250, 25),
        ("aten::addmm", 100, 2, 250, 25),
        ("aten::add", 200, 1, 200, 20),
    ]


def test_collectives_on_the_host_are_no_kernels():
    run = written(lambda client: client.add_spans("gloo:barrier", [0], 5, kind="communication"))
    assert rows(run, "kernels") == [] and len(rows(run, "communication_statistic")) == 1


def test_lists_that_differ_only_where_they_are_cut_short_have_rows_of_their_own():
    run = trace_of(*(("aten::cat", [[[2]] * 4 + [[size]]], "cat", size) for size in (30, 70)))
    assert values(run, "shapes", "Count", "Time(us)") == [(1, 70), (1, 30)]


def test_an_operator_counts_once_though_it_calls_itself_or_has_several_kernels():
    def work(client):
        for start_ns in (0, 100):  # as under autocast
            client.add_spans("aten::mm", [start_ns], 1000, kind="op", shapes="2,3;3,4")
        client.tables["spans"][1]["parent"] = 0
        client.add_spans("attend", [2000], 10, kind="op", shapes="8,8;0;")
        client.add_spans("attend", [3000, 4000], 500, shapes="8,8;;", device=0)

    assert values(written(work), "shapes", "Operator", "Shapes", "Count", "FLOPs") == [
        ("attend", "[8, 8]", 1, None),
        ("aten::mm", "[2, 3] × [3, 4]", 1, 48),
    ]


def test_without_sites_a_modules_self_time_still_has_its_operators():
    def work(client):
        for name, kind, start_ns, ns, parent in [
            ("Net", "module", 0, 10_000, None),
            ("Net.forward", "range", 10, 9_900, 0),
            ("Linear", "module", 100, 6_000, 1),
            ("aten::addmm", "op", 110, 5_980, 2),
            ("gloo:all_reduce", "communication", 7_000, 1_000, 1),
        ]:
            client.add_spans(name, [start_ns], ns, kind=kind)
            client.tables["spans"][-1] |= {"parent": parent, "self_ns": 20}

    times = values(written(work), "modules", "Module", "Forward(us)", "Self Time(us)")
    assert times == [("Linear", 6, 6), ("Net", 10, 3)]


def test_the_self_times_of_ascends_modules_add_up_to_the_models_time(data):
    run = imported(data / "ascend/overlapping_hccl")
    times = values(run, "modules", "Module", "Forward(us)", "Backward(us)", "Self Time(us)")
    assert ("Conv2d_1", 931.42, 458.71, 1390.13) in times
    outermost = [each for each in times if each[0] in ("AlexNet_0", "CrossEntropyLoss_0")]
    outermost_us = sum(forward_us + backward_us for _, forward_us, backward_us, _ in outermost)
    assert sum(self_us for *_, self_us in times) == pytest.approx(outermost_us, rel=0.001)


def test_two_ranks_have_the_kernels_and_the_exposed_communication_of_their_events(data):
    run, exposed_us = imported(data / "kineto/two_ranks"), []
    totals = set(values(run, "kernels", "Rank", "Kernel", "Kernel Time(us)"))
    for rank in (0, 1):
        by_name, is_computing = collections.Counter(), {}
        kernels = events_of(data / f"kineto/two_ranks/rank-{rank}.json.gz", "kernel")
        for each in sorted(kernels, key=lambda each: "nccl" not in each["name"]):
            by_name[each["name"]] += each["dur"]
            each_us = range(int(each["ts"]), int(each["ts"] + each["dur"]))
            is_computing |= dict.fromkeys(each_us, "nccl" not in each["name"])
        assert {(name, us) for of, name, us in totals if of == rank} == set(by_name.items())
        exposed_us.append(list(is_computing.values()).count(False) / 2)  # of two steps
    assert rows(run, "kernels")[0]["Kernel"].startswith("ncclKernel_SendRecv")
    assert [round(us / 1000) for us in exposed_us] == [168, 152]

    # The vendors' exposed communication is ours with the waits for later ranks.
    vendors = values(run, "step_breakdown", "Rank", "Communication Not Overlapped(us)")
    assert [sum(us for of, us in vendors if of == rank) / 2 for rank in (0, 1)] == exposed_us
    ours = collections.Counter()
    for of, activity, rank, us in values(run, "breakdown", "Of", "Activity", "Rank", "Time(us)"):
        ours[activity, rank] += us / 2 * (of == "device")
    assert [ours["communication", n] + ours[RANK_WAIT, n] for n in (0, 1)] == exposed_us
    findings = explain(run._dataset).answer.findings
    [finding] = [each for each in findings if each.kind == "communication"]
    mean_us = (ours["communication", 0] + ours["communication", 1]) / 2
    assert finding.figures["time_ns"] == 1000 * mean_us
    assert finding.figures["waited_ns"] == 1000 * ours[RANK_WAIT, 1] > 1000 * ours[RANK_WAIT, 0]
    assert any(each.startswith("Rank 1 waits for later ranks") for each in finding.evidence)


def test_a_short_forward_pass_is_a_small_share_of_a_trace_without_steps(data):
    path = data / "kineto/rocm_vllm_graph.json.gz"
    [module] = [n for n in events_of(path, "python_function") if n["name"].startswith("nn.Module")]
    [forward] = [row for row in rows(imported(path), "phases") if row["Phase"] == "forward"]
    assert forward["Time(us)"] == pytest.approx(module["dur"], abs=0.01)
    assert forward["Share(%)"] < 100 * module["dur"] / 2400  # the host's events last 2.4 ms
