"""FLOPs, bytes and bounds of operators: against TraceLens, by hand, and in real jobs."""

import ast
import collections
import csv
import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import collector
from collector.analysis.findings import alignment, attention, fusion, layout, optimizer, precision
from collector.analysis.model.hardware.inputs import Inputs
from collector.analysis.model.model import Model
from collector.analysis.model.roofline import traffic
from collector.analysis.model.roofline.calls import sampled_calls
from collector.formats.cpuinfo import processor
from collector.workflows import cpu_speeds
from tests.analysis.busy_device import HEALTHY, op, product, traced
from tests.casebook.pairs import operators
from tests.support import cli, cli_json, imported, rows


@pytest.mark.parametrize(
    ("name", "shapes", "dtypes", "size"),
    [
        ("add", "4,8;8;", "float;c10::Half;Scalar", 128 + 16 + 128),
        ("add_", "4,8;4,8;", "c10::Half;float;Scalar", 64 + 128 + 64),
        ("mul", "4,1;1,8", "long int;float", 32 + 32 + 128),
        ("mul", "4,8;", "float;double", 128 + 128),
        ("mul", "4,8;", "bool;double", 32 + 128),
        ("div", "4,8;", "long int;long int", 256 + 128),
        ("max", "4,8;4,8", "float;float", 3 * 128),
        ("gt", "4,8;", "double;Scalar", 256 + 32),
        ("copy_", "4,8;8;", "float;c10::BFloat16;Scalar", 16 + 128),
        ("fill_", "4,8;", "float;Scalar", 128),
        ("sum", "4,8;;", "float;ScalarList;Scalar", 128),
        ("addmm", "8;4,2;2,8;;", "float;float;float;Scalar;Scalar", 32 + 32 + 64 + 128),
        ("mm", "4,2;2,8;4,8", "float;float;float", 32 + 64 + 128),
        ("mv", "4,2;2", "float;float", 32 + 8 + 16),
        ("embedding", "1000,8;2,3", "float;long int", 192 + 48 + 192),
        ("sort", "4,8", "float", 0),
    ],
)
def test_bytes_by_hand(name, shapes, dtypes, size):
    assert traffic.traffic(f"aten::{name}", Inputs.parse(shapes, dtypes, "")).bytes == size


@given(
    st.sampled_from(sorted(traffic._FAMILIES)),
    st.lists(st.lists(st.integers(0, 9), max_size=4), max_size=5),
    st.sampled_from(["float", "bool", "TensorList", ""]),
)
def test_any_shapes_give_bytes_or_none(name, shapes, dtype):
    text = ";".join(",".join(map(str, each)) for each in shapes)
    call = traffic.traffic(name, Inputs.parse(text, ";".join([dtype] * len(shapes)), ""), 64)
    assert 0 <= call.bytes < math.inf and isinstance(call.dtype, str)


def test_each_operator_has_its_bound():
    run = traced([*HEALTHY, op("relu", 100, [1 << 26]), op("neg", 4, [8]), op("sort", 9, [8])])
    by_name = {row["Operator"]: row for row in rows(run, "roofline")}
    told = {name[6:]: (row["Bound"], row["Of Bound(%)"]) for name, row in by_name.items()}
    assert told == {
        "mm": ("compute", pytest.approx(100 * 700 / 989, abs=0.01)),
        "relu": ("memory", pytest.approx(100 * 4 * (1 << 26) / 4800 / 100_000, abs=0.01)),
        "neg": ("launches", 50),
        "sort": (None, None),
    }
    assert by_name["aten::mm"]["Count"] == 8


def test_the_qwen_traces_flops_and_bytes_equal_tracelenss(data):
    ours, theirs = (collections.defaultdict(lambda: [0, 0]) for _ in range(2))
    for row in rows(imported(data / "kineto/qwen_h100.json.gz"), "roofline"):
        ours[row["Operator"]][0] += row["FLOPs"] or 0
        ours[row["Operator"]][1] += row["Bytes"] or 0
    for path in (data / "kineto/qwen_h100_tracelens").glob("[A-Z]*.csv"):
        for row in csv.DictReader(path.open()):
            count = ast.literal_eval(row["name_count"])
            theirs[row["name"]][0] += count * 1e9 * float(row["GFLOPS_first"])
            theirs[row["name"]][1] += count * (1 << 20) * float(row["Data Moved (MB)_first"])
    theirs["aten::copy_"][0] = 0  # it counts a FLOP for each element that is copied
    assert len(theirs) > 6
    for name, figures in theirs.items():
        assert ours[name] == pytest.approx(figures, rel=0.001), name


def test_the_qwen_trace_is_told_of_its_chains_and_the_h200_run_of_nothing(data):
    [finding] = cli_json("why", data / "kineto/qwen_h100.json.gz")["findings"]
    assert finding["kind"] == "fusion" and 0.1 < finding["saving"][0] < finding["saving"][1] < 0.48
    assert "RMSNorm" in finding["evidence"][0] and "rotary" in finding["evidence"][1]
    assert "near its hardware's limit" in cli("why", data / "h200/gpt").stdout


def calls_of(step):
    with collector.profile() as profile:
        step(), step()
    [calls] = profile.run._dataset.once(Model).once(sampled_calls)
    return profile.run, calls


@pytest.mark.parametrize(
    ("job", "rule", "cause"),
    [
        (operators.attention_by_hand, attention, "by hand"),
        (operators.attention_with_dropout, attention, "math kernel"),
        (operators.layer_norm_by_hand, fusion, "chains"),
        (operators.dense_embedding, optimizer, "dense embedding"),
        (operators.adam_loops, optimizer, "passes"),
        (operators.stray_float64, precision, "float64"),
        (operators.needless_contiguous, layout, "reordering"),
        (operators.odd_vocabulary, alignment, "odd size"),
    ],
    ids=lambda each: getattr(each, "__name__", "").rpartition(".")[2],
)
def test_a_real_jobs_flaw_is_seen_and_its_fixed_form_has_none(job, rule, cause, monkeypatch):
    """Whether it saves enough for a finding depends on times, and `make pairs` checks that."""
    monkeypatch.setattr(alignment.Limit, "ON_HOST_SHARE", 0)
    for is_fixed in (False, True):
        causes = [each.cause for each in rule._flaws(calls_of(job(is_fixed))[1])]
        assert (cause in causes) != is_fixed


def flaws_of(rule, compute, *shapes):
    weights = torch.nn.ParameterList(torch.rand(each) for each in shapes)
    step = operators.training(weights, lambda: compute(*weights).sum())
    return list(rule._flaws(calls_of(step)[1]))


def test_what_only_looks_like_attention_or_has_no_fused_form_gets_no_advice():
    def attend(q, bias=0, dim=-1, cap=lambda scores: scores):
        return (cap(q @ q.mT) + bias).softmax(dim) @ q

    [flaw] = flaws_of(attention, attend, (2, 48, 8))
    assert "q[:, None]" in flaw.advice and "scale=" in flaw.advice
    assert not flaws_of(attention, lambda q: attend(q, dim=1), (2, 48, 8))
    assert not flaws_of(attention, lambda q: attend(q, cap=torch.tanh), (2, 48, 8))
    assert not flaws_of(attention, attend, (2, 48, 8), (48, 48))
    layer = torch.nn.MultiheadAttention(8, 2)
    [flaw] = flaws_of(attention, lambda x: layer(x, x, x)[0], (48, 2, 8))
    assert "need_weights=False" in flaw.advice


@pytest.mark.parametrize(("dim", "is_named"), [(-1, True), (0, False)])
def test_only_a_norm_of_rows_is_taken_for_layer_norm(dim, is_named):
    def normalize(x):
        return (c := x - x.mean(dim, True)) / (c.pow(2).mean(dim, True) + 1e-5).sqrt()

    [flaw] = flaws_of(fusion, normalize, (256, 128))
    assert ("F.layer_norm" in flaw.advice) == is_named


def test_a_chain_that_is_applied_twice_has_its_backward_pass():
    def activate(x):
        return 0.5 * x * (1 + x.tanh()) + x * x * x

    weight = torch.nn.ParameterList([torch.rand(256, 128)])
    _, calls = calls_of(operators.training(weight, lambda: activate(activate(weight[0])).sum()))
    assert fusion.chained(calls)[calls.is_named("tanh", "tanh_backward")].all()


def test_a_copy_that_a_view_needs_is_not_advised_against():
    assert flaws_of(layout, lambda x: x.T.contiguous().sin(), (8, 4))
    assert not flaws_of(layout, lambda x: x.T.contiguous().view(-1) + x.T.reshape(-1), (8, 4))


def test_a_bag_of_embeddings_is_a_table_too():
    bag, ids = torch.nn.EmbeddingBag(1000, 4), torch.ones(2, 3, dtype=int)
    step = operators.training(bag, lambda: bag(ids).sum(), torch.optim.Adagrad)
    [flaw, *_] = optimizer._flaws(calls_of(step)[1])
    assert flaw.cause == "dense embedding" and "Adagrad of its own" in flaw.advice


def test_lines_and_modules_have_their_backward_passes():
    model, x = torch.nn.Sequential(torch.nn.Linear(64, 32, bias=False)), torch.ones(16, 64)
    run, _ = calls_of(operators.training(model, lambda: model(x).sum()))
    layer = next(row for row in rows(run, "roofline_modules") if row["Type"] == "Linear")
    assert layer["FLOPs"] == 2 * 2 * 16 * 64 * 32
    assert any("model(x).sum()" in row["Source"] for row in rows(run, "roofline_lines"))


def test_a_cpus_speeds_are_measured_once_and_a_cache_that_cannot_be_written_is_no_error(
    monkeypatch,
):
    path = processor().speeds_file
    speeds, written_ns = json.loads(path.read_text()), path.stat().st_mtime_ns
    assert speeds["tflops"]["float32"] > 0 and min(speeds["gbps"].values()) > 0
    cpu_speeds.measure_once()
    assert path.stat().st_mtime_ns == written_ns
    monkeypatch.setenv("COLLECTOR_CACHE", f"{path}/under a file")
    cpu_speeds.measure_once()
    assert not processor().speeds_file.exists()


def test_diff_says_what_was_predicted_and_what_came():
    before, after = (
        traced([product(16384, 4096, 4096, tflops, dtype="float32"), *HEALTHY], steps=8)
        for tflops in (52, 340)
    )
    [prediction] = cli_json("diff", before.path, after.path)["predictions"]
    assert prediction["is_gone"] and prediction["saved"] == pytest.approx(0.53, abs=0.01)
    said = cli("diff", before.path, after.path).stdout
    assert "`precision (float32)` is gone" in said and "NEW saves 53%, as predicted." in said
    assert "predicted" not in cli("diff", before.path, before.path).stdout
