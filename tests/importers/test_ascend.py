import csv
import gzip
import io
import shutil
from decimal import Decimal

import pytest

import collector
from tests.support import imported, rows

RUNS = ["cann9_five_steps", "overlapping_hccl", "bf16_training", "level0"]
AGGREGATES = ("op_statistic*", "api_statistic*", "step_trace_time*")


def vendor(folder, name):
    for path in folder.glob(f"ASCEND_PROFILER_OUTPUT/{name}.csv*"):
        text = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        return list(csv.DictReader(io.StringIO(text.decode())))
    return []


@pytest.fixture(scope="module", params=RUNS)
def case(request, data, tmp_path_factory):
    """The vendor's folder, and the run made from a copy of it without its aggregates."""
    folder, copy = data / "ascend" / request.param, tmp_path_factory.mktemp("ascend")
    shutil.copytree(folder, copy / "in", ignore=shutil.ignore_patterns(*AGGREGATES))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(copy)
        run = imported("in")
        return folder, collector.open_run(run.path.absolute())


def assert_same(ours, theirs, keys):
    ours = {tuple(row[key] for key in keys): row for row in ours}
    assert len(ours) == len(theirs)
    for row in theirs:
        own = ours[tuple(row[key] for key in keys)]
        for column in row.keys() - {"Device_id", *keys}:
            # The vendor sums times before it rounds each to the nanosecond for its events.
            tolerance = 0.0011 + 0.0005 * own["Count"] * column.startswith("Total")
            assert own[column] == pytest.approx(float(row[column]), abs=tolerance), (row, column)


def test_statistics_equal_the_vendors(case):
    folder, run = case
    assert run.warnings == []
    if theirs := vendor(folder, "op_statistic"):
        assert_same(rows(run, "op_statistic"), theirs, ("OP Type", "Core Type"))
    if folder.name in RUNS[:2]:
        ours = [
            row for row in rows(run, "api_statistic") if row["Level"] in ("acl", "node", "hccl")
        ]
        assert_same(ours, vendor(folder, "api_statistic"), ("Level", "API Name"))


def test_the_breakdown_equals_the_vendors(case):
    folder, run = case
    names = {
        "Computing": "Computing(us)",
        "Communication": "Communication(us)",
        "Overlapped": "Overlapped(us)",
        "Communication(Not Overlapped)": "Communication Not Overlapped(us)",
        "Free": "Idle(us)",
        "Stage": "Step Time(us)",
    }
    theirs = vendor(folder, "step_trace_time")
    for own, row in zip(rows(run, "step_breakdown"), theirs, strict=True):
        assert own["Step"] == int(row["Step"])
        for name, column in names.items():
            # The vendor subtracts floats of about 1.7e15, which are 0.25 apart.
            tolerance = 0.3 if name in ("Free", "Stage") else 0.02
            assert own[column] == pytest.approx(float(row[name]), abs=tolerance), name


def test_op_summary_keeps_each_task_with_its_counters(case):
    folder, run = case
    for own, row in zip(rows(run, "op_summary"), vendor(folder, "kernel_details"), strict=True):
        assert (own["Op Name"], own["Step"]) == (row["Name"], int(row["Step Id"]))
        assert own["Task Start Time(us)"] == Decimal(row["Start Time(us)"].strip())
        assert own["Task Wait Time(us)"] == pytest.approx(float(row["Wait Time(us)"]), abs=0.26)
        if row.get("aiv_total_cycles", "N/A") != "N/A":
            assert own["aiv_total_cycles"] == int(row["aiv_total_cycles"])
            assert (own["Output Shapes"] or "N/A") == (row["Output Shapes"].strip('"') or "N/A")


def test_msprofs_folder_and_its_timeline_alone_give_the_same_tasks(data):
    [folder] = (data / "ascend/cann9_five_steps").glob("PROF_*")
    whole = rows(imported(folder), "task_time")
    assert len(whole) == 35
    assert rows(imported(*folder.glob("*/msprof_*.json")), "task_time") == whole


def test_tasks_are_tied_to_their_operator_and_memory_is_read(data):
    run = imported(data / "ascend/overlapping_hccl")
    spans = {span["id"]: span for span in rows(run)}
    [conv] = (span for span in spans.values() if span["name"] == "Conv2D1")
    assert "conv" in spans[conv["parent"]]["name"].lower()
    assert [rows(run, "npu_mem")[0][key] for key in ("event", "hbm(KB)")] == ["APP", 2160232]
    theirs = vendor(data / "ascend/overlapping_hccl", "npu_module_mem")
    assert sorted(row["Total Reserved(KB)"] for row in rows(run, "npu_module_mem")) == (
        pytest.approx(sorted(float(row["Total Reserved(MB)"]) * 1024 for row in theirs))
    )


def test_step_trace_from_the_vendors_marks(data):
    steps = rows(imported(data / "ascend/step_marks_2023"), "step_trace")
    assert [step["Data Aug Bound(us)"] for step in steps] == [0, 32134.95, 23308.11]
    assert list(steps[1].values()) == [
        *("0", 2, Decimal("56635944375.25"), Decimal("56635948644.4"), Decimal("56635959739.47")),
        *(15369.16, 4269.15, 11095.07, 32134.95, 2, Decimal("56635948680.85"), 9329.68, 0),
    ]
