"""What the report's charts are drawn from."""

import numpy as np

from collector.report import series
from collector.report.content import gather
from tests.sample_run import fill


def test_the_flame_view_merges_by_path_and_children_fit_their_parents(record):
    device, host = gather(record(fill)._dataset).flames
    bars = {
        device.labels[label][0]: (row, start, length)
        for label, row, start, length in zip(
            device.label, device.row, device.start, device.length, strict=True
        )
    }
    assert bars["step"] == (0, 0, 280_000) and bars["matmul"] == (2, 0, 150_000)
    assert bars["gemm"] == (3, 0, 100_000) and bars["ring"] == (2, 150_000, 120_000)
    assert [host.labels[label][0] for label in host.label] == ["step", "request", "matmul"]


def test_a_long_run_is_thinned_and_keeps_its_one_spike():
    lengths = np.full(1_000_000, 10)
    lengths[654_321] = 99
    steps = {"rank": lengths * 0, "step": np.arange(len(lengths)), "duration_ns": lengths}
    [line] = series.step_chart(steps)["series"]
    assert len(line["x"]) <= series.MAX_POINTS and line["x"][line["y"].index(99)] == 654_321
