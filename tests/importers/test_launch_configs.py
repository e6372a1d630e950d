"""A kernel's grid, block and registers, from each format to the table `roofline` and back out."""

import contextlib
import json
import sqlite3
from pathlib import Path

import pytest

from collector.formats import launch_config
from collector.formats.launch_config import LaunchConfig, LaunchConfigs
from tests.importers import vendor_files
from tests.support import cli, imported, rows


def test_each_operator_has_its_longest_kernels_and_an_export_gives_them_back():
    def event(category, name, start, length, **arguments):
        place = {"pid": 0, "tid": 7} if category == "kernel" else {"pid": 9, "tid": 1}
        return (
            {"ph": "X", "cat": category, "name": name, "ts": start, "dur": length}
            | place
            | {"args": arguments}
        )

    inputs = {"Input Dims": [[512, 512], [512, 512]], "Input type": ["float", "float"]}
    events = [event("cpu_op", "aten::mm", 0, 2000, **inputs)]
    for number, (length, blocks) in enumerate([(10, 1), (900, 4), (20, 2)], 1):
        config = {"grid": [blocks, 2, 1], "block": [128, 1, 1], "registers per thread": 40}
        events.append(event("cuda_runtime", "cudaLaunchKernel", 9 * number, 5, correlation=number))
        place = {"device": 0, "stream": 7, "correlation": number}
        events.append(event("kernel", "gemm", 1000 * number, length, **place, **config))
    header = {"deviceProperties": [{"id": 0, "name": "NVIDIA H200"}]}
    Path("trace.json").write_text(json.dumps(header | {"traceEvents": events}))
    run = imported("trace.json")
    [row] = rows(run, "roofline")
    assert (row["Grid"], row["Block"], row["Registers"]) == ("[4, 2, 1]", "[128, 1, 1]", 40)
    [slow] = [each for each in run.findings if each.kind == "slow kernel"]
    assert "a grid of [4, 2, 1], blocks of [128, 1, 1] threads, 40 registers" in slow.evidence[1]

    cli("export", run.path, "--to", "kineto", "-o", "out")
    exported = json.loads(Path("out/rank0.pt.trace.json").read_text())["traceEvents"]
    kernels = [each["args"] for each in exported if each.get("cat") == "kernel"]
    assert [(n["grid"][0], n["block"][0], n["registers per thread"]) for n in kernels] == [
        (blocks, 128, 40) for blocks in (1, 4, 2)
    ]


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        (([8.0, "2", 1], [64], "32"), ([8, 2, 1], [64], 32)),
        (([0, 0, 0], "64", -1), (None, None, None)),
        (([[1], None], [1e30, True], {"a": 1}), (None, None, None)),
    ],
)
def test_only_counts_are_kept(given, kept):
    assert LaunchConfig.parse(LaunchConfig.of(*given).details) == kept


def test_grids_that_never_repeat_stop_making_labels(monkeypatch):
    monkeypatch.setattr(launch_config, "MAX_CONFIGS", 2)
    configs = LaunchConfigs()
    kept = [bool(configs.details("gemm", [size], None, None)) for size in (1, 2, 3, 1)]
    assert kept == [True, True, False, True]


def configs_of(run):
    return {LaunchConfig.parse(n["details"]).details for n in rows(run) if n["name"] == "gemm"}


def test_nsight_and_rocprof_give_them_and_the_operator_too():
    path = vendor_files.nsight(Path("a.sqlite"))
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        for column, value in {
            "blockX": 64,
            "blockY": 2,
            "blockZ": 1,
            "registersPerThread": 9,
        }.items():
            connection.execute(
                f"ALTER TABLE CUPTI_ACTIVITY_KIND_KERNEL ADD {column} DEFAULT {value}"
            )
    run = imported(path)
    assert configs_of(run) == {LaunchConfig([2, 3, 1], [64, 2, 1], 9).details}
    assert {span["origin"] for span in rows(run) if span["name"] == "gemm"} == {"aten::mm"}

    path = vendor_files.rocprof(Path("results.json"))
    [process] = (results := json.loads(path.read_text()))["rocprofiler-sdk-tool"]
    process["kernel_symbols"][0] |= {"arch_vgpr_count": 12, "accum_vgpr_count": 4}
    for each in process["buffer_records"]["kernel_dispatch"]:
        each["dispatch_info"] |= {"grid_size": {"x": 1000}, "workgroup_size": {"x": 256}}
    path.write_text(json.dumps(results))
    assert configs_of(imported(path)) == {LaunchConfig([4, 1, 1], [256, 1, 1], 16).details}
