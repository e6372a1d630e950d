"""What the report's figures are made of, on small made-up runs."""

import os
import time
import uuid
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import collector
from collector.report import page, series
from collector.report.bars import LEFT_OUT
from collector.report.content import gather
from collector.report.subject import Subject
from tests import job_with_lines
from tests.analysis.device_job import run_of
from tests.analysis.made_up import MS, job
from tests.job_with_lines import MIB, SOURCE
from tests.sample_run import fill


def content_of(*runs, max_bars=8000, **narrowing):
    dataset = collector.open_run(*(each.path for each in runs))._dataset.narrowed(**narrowing)
    content = gather(Subject(dataset, max_bars=max_bars))
    assert content.failures == {}
    return content


def figures_of(*runs, **options):
    return {n.key: n for each in content_of(*runs, **options).sections for n in each.figures}


def lines_of(chart):
    return {each["name"]: each["y"] for each in chart.data["series"]}


def bars_of(chart):
    names = ("row", "start_ns", "length_ns", "up", "calls")
    columns = zip(chart.data["about"], *(chart.data[name] for name in names), strict=True)
    return [chart.data["abouts"][at] | dict(zip(names, n, strict=True)) for at, *n in columns]


@pytest.fixture
def with_lines(lasting_service):
    def record(**options):
        sent = job_with_lines.packets(**options)
        return job_with_lines.send(lasting_service, uuid.uuid4().hex, sent, time.time_ns() + 10**9)

    return record


def test_the_flame_view_merges_by_path_and_children_fit_their_parents(record):
    figures = figures_of(record(fill))
    places = {
        each["name"]: (each["row"], each["start_ns"], each["length_ns"])
        for each in bars_of(figures["flame-device"])
    }
    assert places["step"] == (0, 0, 280_000) and places["matmul"] == (2, 0, 150_000)
    assert places["gemm"] == (3, 0, 100_000) and places["ring"] == (2, 150_000, 120_000)
    assert [n["name"] for n in bars_of(figures["flame-host"])] == ["step", "request", "matmul"]


def test_the_roofline_has_each_operator_under_its_roofs_and_findings_lead_to_it():
    figures = (content := content_of(run_of(slow_products, device="NVIDIA H200"))).sections
    figures = {n.key: n for each in figures for n in each.figures}
    plot = figures["roofline-plot"].data
    assert [(n["flops"], n["text"][:7]) for n in plot["roofs"]] == [(67e12, "float32")]
    assert [each["bytes"] for each in plot["slopes"]] == [4800e9]
    [point] = plot["points"]
    assert (point["x"], point["y"]) == pytest.approx((2 * 64 / 12, 2 * 64**3 / 2e-3))
    assert dict(point["about"])["line"].startswith("test_content.py:")
    assert {"roofline-operators", "roofline-lines"} <= figures.keys()
    assert [n.anchor for n in content.links[0]][:2] == ["roofline-plot", "roofline-operators"]


def slow_products(machine):
    machine.launch(100, 2000)


def test_a_long_run_is_thinned_and_keeps_its_one_spike():
    lengths = np.full(1_000_000, 10)
    lengths[654_321] = 99
    line = series.line("rank 0", np.arange(len(lengths)), lengths)
    assert len(line["x"]) <= series.MAX_POINTS and line["x"][line["y"].index(99)] == 654_321


def test_a_slow_ranks_first_link_shows_the_ranks_apart(record):
    runs = record(job(wait=21), rank=0), record(job(load=20, wait=1), rank=1)
    [links] = content_of(*runs).links
    figures = figures_of(*runs)
    assert lines_of(figures["step-time"])["rank 0"] == lines_of(figures["step-time"])["rank 1"]
    assert lines_of(figures[links[0].anchor]) == {"rank 0": [0] * 39, "rank 1": [20 * MS] * 39}
    first, second = figures["rank-table"].rows.to_pylist()
    assert (first["Rank"], first["Data(us)"], second["Waits for others(us)"]) == (1, 20e3, 20e3)
    narrowed = figures_of(*runs, ranks=((0, 0),))
    assert lines_of(narrowed["lateness"])["rank 1"] == [20 * MS] * 39


def test_a_slow_step_has_a_timeline_and_its_phases_show_why(record):
    run = record(job(load=lambda step: 900 * (step == 17)))
    [links], figures = content_of(run).links, figures_of(run)
    timeline = figures[links[0].anchor]
    assert (timeline.title, timeline.scope) == ("A slow step (17)", "It took 910 ms.")
    phases = figures["phases"]
    assert phases.data["series"][0]["x"][np.argmax(lines_of(phases)["data"])] == "17"
    heights = np.sum(list(lines_of(phases).values()), axis=0)
    assert heights.tolist() == lines_of(figures["step-time"])["rank 0"][1:]


def test_time_between_marked_steps_counts_alike_everywhere(record):
    def work(client):
        for step in range(12):
            at = 30 * step * MS
            client.add_spans("checkpoint", [at], 20 * MS, kind="range")
            client.add_spans("step", [at + 20 * MS], 10 * MS, kind="step", step=step)
            client.add_spans("aten::mm", [at + 20 * MS], 10 * MS, kind="op", step=step)

    run = record(work)
    figures = figures_of(run)
    assert content_of(run).explanation.headline == "Step time 30.0 ms. Steps 1-11."
    assert lines_of(figures["phases"]) == {"checkpoint": [20 * MS] * 11, "other": [10 * MS] * 11}
    assert lines_of(figures["host"]) == {"checkpoint": [20 * MS] * 11, "operators": [10 * MS] * 11}
    timeline = figures["timeline-typical"]
    assert timeline.scope == "It took 30.0 ms."
    assert max(each["start_ns"] + each["length_ns"] for each in bars_of(timeline)) == 30 * MS


def test_the_source_has_time_and_memory_beside_its_lines(with_lines):
    Path("train.py").write_text("\n".join(SOURCE))
    run = with_lines(file=os.path.abspath("train.py"))
    listing = figures_of(run)["source-0"]
    rows = listing.rows.to_pydict()
    assert rows["Source"] == SOURCE and rows["Line"] == [1, 2, 3, 4]
    assert rows["Time(us)"] == [None, None, 76e3, 114e3] and rows["Share(%)"][2:] == [40, 60]
    assert rows["Mostly"][2:] == ["operators", "Python"]
    assert rows["At the peak(B)"] == [2 * MIB, None, 4 * MIB, 20 * MIB]
    assert rows["Leaked(B)"] == [None, None, None, 20 * MIB]
    anchors = [[link.anchor for link in each] for each in content_of(run).links]
    assert anchors == [
        ["source-0-4", "host", "timeline-typical"],
        ["tensors", "leaks", "source-0-4"],
    ]


@pytest.mark.parametrize("change", ["an edit", "a later time", "its removal"])
def test_a_file_that_has_changed_shows_only_its_recorded_lines(with_lines, change):
    (file := Path("train.py").absolute()).write_text("\n".join(SOURCE))
    run, ran_at = with_lines(file=str(file)), file.stat().st_mtime
    if change == "an edit":
        file.write_text("\n".join(["secret = 1", *SOURCE]))
    os.utime(file, (0, ran_at + 3600 * (change == "a later time")))
    if change == "its removal":
        file.unlink()
    listing = figures_of(run)["source-0"]
    assert listing.rows["Source"].to_pylist() == [SOURCE[n].strip() for n in (0, 2, 3)]
    assert "not here as it ran" in listing.scope


def test_memory_by_category_adds_up_and_the_peak_has_its_holders(with_lines):
    figures = figures_of(with_lines())
    assert lines_of(figures["tensors"]) == {
        "parameters": [2 * MIB] * 20,
        "other": [n * MIB for n in range(1, 21)],
        "highest within the step": [(n + 6) * MIB for n in range(1, 21)],
    }
    holders = figures["holders"].rows.select(["Line", "Category", "Size(B)"]).to_pylist()
    assert [tuple(each.values()) for each in holders] == [
        ("train.py:4", "other", 20 * MIB),
        ("train.py:3", "activations", 4 * MIB),
        ("train.py:1", "parameters", 2 * MIB),
    ]


def test_a_chosen_time_narrows_the_memory_chart_too(with_lines):
    run = with_lines()
    chart = figures_of(run, since_ns=49 * MS, until_ns=99 * MS)["tensors"]
    assert chart.data["series"][0]["x"] == [5, 6, 7, 8, 9] and "steps 5 to 9" in chart.scope
    assert "tensors" not in figures_of(run, since_ns=10**12)


def test_a_sampled_line_is_not_drawn_under_what_ran_before_its_sample(lasting_service):
    sent = [n for n in job_with_lines.packets() if getattr(n, "table", "") != "python_samples"]
    # Each look, at the end of a step, stands for all the time since the one before.
    look = {"duration_ns": 10 * MS, "thread": job_with_lines.PID, "running": True}
    look["stack"] = job_with_lines.KEEPS
    looks = [look | {"time_ns": (10 * step + 10) * MS, "step": step} for step in range(20)]
    sent.append(job_with_lines.rows("python_samples", looks))
    run = job_with_lines.send(lasting_service, uuid.uuid4().hex, sent)
    [python] = [n for n in bars_of(figures_of(run)["timeline-typical"]) if n["name"] == "keep(out)"]
    assert (python["start_ns"], python["length_ns"]) == (4 * MS, 6 * MS)


def test_a_figure_from_few_samples_says_how_rough_it_is(with_lines):
    few, many = (content_of(with_lines(steps=n)).explanation.answer for n in (26, 400))
    assert "That is from samples, so it may be off by 2.0 ms or so." in few.findings[0].evidence
    assert not any("from samples" in each for each in many.findings[0].evidence)


def test_a_choice_that_misses_the_run_says_so(record):
    verdict = content_of(record(job()), steps=((100, 110),)).explanation.verdict
    assert verdict == "No finished step or other work lies within what was chosen."


def test_operators_have_shapes_and_a_rate_and_bars_have_their_module_and_line(with_lines):
    figures = figures_of(with_lines())
    [row] = figures["by-shape"].rows.to_pylist()
    assert (row["Shapes"], row["Count"]) == ("[100, 100] × [100, 100]", 80)
    assert row["TFLOP/s"] == pytest.approx(2 * 100**3 / 1e-3 / 1e12)
    assert figures["by-module"].rows["Forward(us)"].to_pylist() == [80e3]
    for key in ("timeline-typical", "flame-host"):
        bar = next(each for each in bars_of(figures[key]) if each["name"] == "aten::mm")
        assert (bar["module"], bar["line"]) == ("Net", "/job/train.py:3 in f: out = model(batch)")
    [python] = [n for n in bars_of(figures["timeline-typical"]) if n["name"] == "keep(out)"]
    assert (python["start_ns"], python["length_ns"]) == (4 * MS, 6 * MS)


def test_tables_are_summed_over_ranks_and_every_figure_says_what_it_covers(record):
    runs = [
        record(job(work=work, wait=1, shapes="1000,1000;1000,1000"), rank=work) for work in (1, 3)
    ]
    figures = figures_of(*runs, steps=((5, 14),))
    [row] = figures["by-shape"].rows.to_pylist()
    assert (row["Count"], row["Time(us)"]) == (20, 40e3)
    assert row["TFLOP/s"] == pytest.approx(20 * 2e9 / 40e-3 / 1e12)
    scope = "Totals for steps 5 to 14, without warm-up, summed over 2 ranks."
    assert figures["by-shape"].scope.startswith(scope)
    assert content_of(*runs, steps=((5, 14),)).narrowing == "Narrowed to --steps 5-14."
    assert "with start-up and warm-up" in figures_of(*runs)["by-name"].scope


def test_a_long_kernel_keeps_the_short_operator_that_launched_it(record):
    def work(client):
        with client.span("launcher", kind="op"), client.span("cudaLaunchKernel", kind="api"):
            client.add_spans("gemm", [0], 10**10, device=0)
        client.add_spans("other", np.arange(10) * 10**9, 10**9, device=1)

    bars = bars_of(figures_of(record(work), max_bars=3)["timeline-typical"])
    kernel = next(each for each in bars if each["name"] == "gemm")
    assert bars[bars[kernel["up"]]["up"]]["name"] == "launcher"


_SPANS = st.tuples(st.integers(0, 5000), st.integers(1, 2000), st.integers(1, 2))


@settings(max_examples=25)
@given(spans=st.lists(_SPANS, min_size=1, max_size=40), most=st.integers(1, 10))
def test_no_span_of_a_timeline_lies_in_what_looks_idle(lasting_service, spans, most):
    starts, lengths, streams = map(np.array, zip(*spans, strict=True))
    with collector.connect(lasting_service.address, run=(name := uuid.uuid4().hex)) as client:
        client.add_spans("kernel", starts, lengths, device=0, stream=streams)
    chart = figures_of(lasting_service.closed_run(name), max_bars=most)["timeline-typical"]
    bars = bars_of(chart)
    assert sum(each["calls"] for each in bars) == len(spans)
    assert sum(each["kind"] != LEFT_OUT for each in bars) == min(most, len(spans))
    covered = {}
    for bar in bars:
        track = [name for first, name in chart.data["tracks"] if first <= bar["row"]][-1]
        times = range(bar["start_ns"], bar["start_ns"] + bar["length_ns"])
        covered.setdefault(track, set()).update(times)
    for start, length, stream in zip(starts - starts.min(), lengths, streams, strict=True):
        assert covered[f"device 0, stream {stream}"] >= set(range(start, start + length))


def test_very_long_names_stay_whole_and_the_page_stays_small(record):
    random = np.random.default_rng(0)
    names = [random.bytes(2000).hex() for _ in range(1500)]
    lengths = np.arange(len(names), 0, -1)
    run = record(lambda client: client.add_spans(names, lengths * 10**4, lengths, device=0))
    html, content = page.make_page(run._dataset)
    assert len(html) < 5_000_000 and names[0].encode() in html
    kernels, _ = next(each.figures for each in content.sections if each.key == "kernels")
    assert f"Only the first {len(kernels.rows)} rows" in kernels.scope
