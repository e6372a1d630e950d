"""Flaws of a busy device, and what their fixes save."""

import pytest

from collector.analysis.views.why import explain
from tests.analysis.busy_device import HEALTHY, op, product, ranged, traced

BIG = [16, 1024, 4096]
GELU = [op(name, 400, BIG) for name in ("pow", "mul", "add", "mul", "tanh", "add", "mul")]


def only_finding(calls, **options):
    [finding] = traced(calls, **options).findings
    return finding


def holds(finding, saved):
    low, high = finding.saving
    return low <= saved <= high and high - low <= 0.3


def attention(query=(8, 16, 2048, 64), dtype="bfloat16", between=()):
    batch, rows, width = query[0] * query[1], query[2], query[3]
    scores = [*query[:3], rows]
    return [
        op("bmm", 600, [batch, rows, width], [batch, width, rows], dtype=dtype),
        *(op(name, 900, scores, dtype=dtype) for name in ("div", *between, "_softmax")),
        op("bmm", 500, [batch, rows, rows], [batch, rows, width], dtype=dtype),
    ]


def test_a_job_near_its_limit_is_told_so():
    view = explain(traced(HEALTHY)._dataset)
    assert not view.answer.findings and "near its hardware's limit" in view.verdict
    assert view.roofline.percent == pytest.approx(100 * 700 / 989, abs=1)
    slow = explain(traced([product(16384, 4096, 4096, tflops=300)] * 8)._dataset)
    assert "near" not in slow.verdict


def test_float32_without_tf32_and_the_saving_that_it_has():
    def job(tflops, kernel):
        return [product(16384, 4096, 4096, tflops, dtype="float32", kernel=kernel), *HEALTHY]

    before, after = traced(job(52, "sm80_xmma_gemm_f32f32")), traced(job(340, "sm90_gemm_tf32"))
    [finding] = before.findings
    assert (finding.kind, finding.cause, after.findings) == ("precision", "float32", [])
    assert "set_float32_matmul_precision" in finding.advice and "numbers" in finding.advice
    assert holds(finding, 1 - after.metrics["step_time_ms"] / before.metrics["step_time_ms"])


def test_a_device_without_tf32_is_told_of_autocast_and_one_without_bfloat16_of_float16():
    v100 = "Tesla V100-SXM2-32GB"
    finding = only_finding([product(4096, 4096, 4096, 14, dtype="float32")], device=v100)
    assert "GradScaler" in finding.advice and "precision(" not in finding.advice
    finding = only_finding([product(4096, 4096, 4096, 9)], device=v100)
    assert finding.cause == "no bfloat16" and "torch.float16" in finding.advice


def test_float64_costs_little_in_products_where_the_device_has_plenty():
    double = [product(4096, 4096, 4096, 60, dtype="float64")]
    assert traced(double).findings == []
    slow = [product(1024, 1024, 1024, 0.4, dtype="float64")]
    assert only_finding(slow, device="NVIDIA L4").saving[0] > 0.9


def test_attention_by_hand_is_one_finding_and_no_chain():
    finding = only_finding(attention(between=["masked_fill", "mul"]) + HEALTHY)
    assert (finding.kind, finding.cause) == ("attention", "by hand")
    assert finding.figures["time_ns"] == 4_700_000 and "memory-bound" in finding.text
    assert "flex_attention" in only_finding(attention(between=["tanh"]) + HEALTHY).advice


def test_a_softmax_between_two_layers_is_no_attention():
    layers = [product(16384, 4096, 4096), op("_softmax", 100, [16384, 4096])] * 4
    assert traced(layers).findings == []


@pytest.mark.parametrize(
    ("query", "dtype", "reason"),
    [
        ([128, 2048, 64], "bfloat16", "4 dimensions"),
        ([8, 16, 2048, 60], "bfloat16", "60 wide"),
        ([8, 16, 2048, 64], "bfloat16", "backend is turned off"),
    ],
)
def test_the_math_kernel_is_told_with_its_reason(query, dtype, reason):
    inside = attention((8, 16, 2048, query[-1]), dtype)
    math = op("_scaled_dot_product_attention_math", inside, query, query, query, dtype=dtype)
    finding = only_finding([math, *HEALTHY[:2]])
    assert (finding.saving[0] < 0.01) == ("backend" in reason)
    assert finding.cause == "math kernel" and reason in finding.evidence[1]


def test_a_chain_is_named_and_saves_all_but_about_one_of_its_passes():
    finding = only_finding(GELU + HEALTHY)
    assert finding.kind == "fusion" and 'F.gelu(x, approximate="tanh")' in finding.advice
    assert holds(finding, 6 * 400 / (7 * 400 + 6283))


@pytest.mark.parametrize(
    "calls",
    [
        [op("mul_", 400, BIG), op("add_", 400, BIG, BIG)] * 8,
        [op("copy_", 400, BIG, BIG), op("add", 400, BIG, BIG), op("copy_", 400, BIG, BIG)],
    ],
    ids=["an average over many tensors", "casts"],
)
def test_what_one_kernel_could_not_join_is_no_chain(calls):
    assert traced(calls + HEALTHY).findings == []


def test_a_flaw_is_no_finding_while_the_host_is_the_bottleneck():
    slow_product = product(16384, 4096, 4096, 52, dtype="float32", kernel="sgemm")
    calls = [slow_product, *[op("relu", 5, [8])] * 200]
    assert "precision" in [each.kind for each in traced(calls).findings]
    assert "precision" not in [each.kind for each in traced(calls, call_us=150).findings]


def test_an_odd_vocabulary_is_found_where_it_is_slow_and_an_odd_batch_is_not():
    finding = only_finding([product(16384, 1024, 50257, 130), *HEALTHY])
    assert finding.kind == "alignment" and "50,304" in finding.advice
    assert traced([product(16384, 1024, 50257, 650), *HEALTHY]).findings == []
    assert traced([product(16383, 1024, 50304, 130), *HEALTHY]).findings == []


def test_an_optimizer_that_loops_and_one_that_is_fused():
    def update(name, *calls):
        return [*HEALTHY, ranged(f"Optimizer.step#{name}.step", *calls)]

    names = ("mul_", "lerp_", "mul_", "addcmul_", "sqrt", "div", "add_", "addcdiv_")
    loop = [op(name, 40, [4096, 4096], dtype="float32") for name in names] * 12
    finding = only_finding(update("AdamW", *loop))
    assert (finding.kind, finding.text[:28]) == ("optimizer", "AdamW loops over its tensors")
    assert "fused=True" in finding.advice and "96 element-wise" in finding.evidence[0]
    assert "torch.compile" in only_finding(update("Lion", *loop)).advice
    assert traced(update("AdamW", op("_fused_adamw_", 3000))).findings == []
    assert traced(update("SGD", *[op("add_", 300, [4096, 4096], [4096, 4096])] * 12)).findings == []


def test_conversions_around_convolutions_ask_for_channels_last():
    def convolution(*kernels):
        inside = [op("cudnn_convolution", 500, kernel=each) for each in kernels]
        return op("convolution", inside, [128, 64, 56, 56], [64, 64, 3, 3])

    finding = only_finding([convolution("nchwToNhwcKernel", "fprop", "nhwcToNchwKernel")] * 4)
    assert finding.kind == "layout" and finding.saving[1] == pytest.approx(2 / 3, abs=0.01)
    assert traced([convolution("fprop")] * 4).findings == []


def test_a_kernel_far_from_its_bound_promises_nothing():
    finding = only_finding([op("sum", 9000, BIG, kernel="reduce_kernel"), *HEALTHY])
    assert (finding.kind, finding.saving[0]) == ("slow kernel", 0)
    assert "0.31% of its bound" in finding.text and "reduce_kernel" in finding.evidence[1]


def test_findings_are_ranked_by_what_they_save():
    far = op("sum", 5000, BIG)  # it takes longer, and its saving is unsure
    kinds = [each.kind for each in traced([*GELU, *GELU[:3], HEALTHY[0], far, *HEALTHY]).findings]
    assert kinds == ["fusion", "slow kernel"]


def test_an_unknown_device_gets_no_finding_that_needs_its_peaks():
    calls = [product(16384, 4096, 4096, 52, dtype="float32"), *GELU, *GELU[:4]]
    assert [each.kind for each in traced(calls, device="Some GPU").findings] == ["fusion"]
