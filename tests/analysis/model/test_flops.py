"""FLOPs, against torch's own counter."""

import json

import pytest
import torch
from torch import nn
from torch.nn.attention import varlen
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import collector
from collector.analysis.model.hardware.attention import SIGNATURES
from collector.analysis.model.hardware.flops import flops
from collector.analysis.model.hardware.inputs import Inputs, Missing
from collector.analysis.model.hardware.utilisation import utilisation
from collector.analysis.model.model import Model
from collector.analysis.model.roofline.calls import sampled_calls
from collector.analysis.model.roofline.traffic import ONE_FOR_EACH_ELEMENT
from collector.frameworks.pytorch.operators import fallback
from collector.vocabulary.torch_operators import ON_META
from tests.support import imported, rows


class Block(nn.Module):
    """A ResNet's, which halves the image."""

    def __init__(self, width):
        super().__init__()
        self.path = nn.Sequential(
            nn.Conv2d(width, 2 * width, 3, 2, 1, bias=False),
            nn.BatchNorm2d(2 * width),
            nn.ReLU(),
            nn.Conv2d(2 * width, 2 * width, 3, 1, 2, dilation=2),
        )
        self.skip = nn.Conv2d(width, 2 * width, 1, 2)

    def forward(self, x):
        return (self.path(x) + self.skip(x)).relu()


def resnet():
    stem = [nn.Conv2d(3, 8, 7, 2, 3), nn.MaxPool2d(3, 2, 1)]
    head = [nn.ConvTranspose2d(32, 4, 3, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 5)]
    return nn.Sequential(*stem, Block(8), Block(16), *head), torch.randn(2, 3, 65, 49)


def transformer():
    """With dropout, torch works attention out in plain products, which its counter knows."""
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.1, batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), torch.randn(3, 10, 32)


def live(step):
    with collector.profile(output="run"):
        step()
    return collector.open_run("run")


def traced(step):
    with torch.profiler.profile(record_shapes=True) as profile:
        step()
    profile.export_chrome_trace("trace.json")
    return imported("trace.json")


def counted(run, is_all_judged=True):
    """The run's FLOPs, all of which must be known."""
    assert not utilisation(run._dataset).uncounted
    total = sum(row["FLOPs"] or 0 for row in rows(run, "shapes"))
    [calls] = run._dataset.once(Model).once(sampled_calls)
    assert calls.flops[~calls.is_in(*ONE_FOR_EACH_ELEMENT)].sum() == total or not is_all_judged
    return total


def missing(run):
    usage = utilisation(run._dataset)
    assert usage.tflops is None
    return {each.missing for each in usage.uncounted}


@pytest.mark.parametrize("recorded", [live, traced])
@pytest.mark.parametrize("is_autocast", [False, True])
@pytest.mark.parametrize("make", [resnet, transformer])
def test_flops_equal_torchs_count(make, is_autocast, recorded):
    model, batch = make()

    def step():
        with torch.autocast("cpu", enabled=is_autocast):
            loss = model(batch).sum()
        loss.backward()

    with FlopCounterMode(display=False) as counter:
        step()
    assert counted(recorded(step)) == counter.get_total_flops() > 0


@pytest.mark.parametrize(("is_causal", "share"), [(False, 1), (True, 0.5)])
def test_fused_attention_is_counted_forward_and_backward(is_causal, share):
    query = torch.randn(2, 4, 16, 8, requires_grad=True)
    attend = nn.functional.scaled_dot_product_attention
    run = live(lambda: attend(query, query, query, is_causal=is_causal).sum().backward())
    one_product = 2 * 2 * 4 * 16 * 16 * 8 * share
    counts = sorted(row["FLOPs"] for row in rows(run, "shapes") if row["FLOPs"])
    assert counts == [2 * one_product, 5 * one_product]


@pytest.mark.parametrize("recorded", [live, traced])
def test_products_that_are_made_of_other_products_count_once(recorded):
    experts = torch.randn(4, 16, 32, requires_grad=True)
    tokens, ends = torch.randn(64, 16, requires_grad=True), torch.tensor([8, 32, 48, 64]).int()
    lstm = nn.LSTM(4, 8)

    def step():
        torch._grouped_mm(tokens, experts, offs=ends).square().sum().backward()
        torch.ones(3, 5).addmm_(torch.ones(3, 7), torch.ones(7, 5))
        torch.addbmm(torch.ones(3, 5), torch.ones(2, 3, 4), torch.ones(2, 4, 5))
        torch.ones(9, 11) @ torch.ones(11)
        lstm(torch.ones(5, 2, 4, requires_grad=True))[0].sum().backward()

    by_hand = 3 * 64 * 16 * 32 + 3 * 7 * 5 + 2 * 3 * 4 * 5 + 9 * 11 + 3 * 5 * 2 * 32 * (4 + 8)
    assert counted(recorded(step), is_all_judged=recorded is traced) == 2 * by_hand


@pytest.mark.parametrize(
    ("name", "shapes", "dtypes", "multiplications"),
    [
        ("_grouped_mm", "64,16;4,16,32;4", "", 64 * 16 * 32),
        ("_grouped_mm", "16,64;64,32;4", "", 16 * 64 * 32),
        ("_grouped_mm", "4,8,16;16,64;4", "", 8 * 16 * 64),
        ("_scaled_grouped_mm", "4,8,16;4,16,32", "", 4 * 8 * 16 * 32),
        ("_scaled_mm_v2", "32,64;64,16;[32,1];;;[1,16]", "c10::Float8_e4m3fn", 32 * 64 * 16),
        ("_scaled_mm_v2", "32,64;64,16", "c10::Float4_e2m1fn_x2", 32 * 128 * 16),
        ("_weight_int8pack_mm", "3,64;16,64;16", "", 3 * 64 * 16),
        ("_weight_int4pack_mm_for_cpu", "3,64;16,32;;2,16,2", "", 3 * 64 * 16),
    ],
)
def test_grouped_and_quantized_products(name, shapes, dtypes, multiplications):
    assert flops(f"aten::{name}", Inputs.parse(shapes, dtypes, "")) == 2 * multiplications


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_product_counts_its_stored_elements_which_a_trace_lacks(layout):
    graphs = [torch.ones(10, 12).triu(first).to_sparse(layout=layout) for first in (9, 10)]
    features = torch.ones(12, 4, requires_grad=True)

    def step():
        for graph in graphs:
            (torch.sparse.mm(graph, features) + graph @ features).sum().backward()
            torch.ones(4, 10) @ graph

    assert counted(live(step)) == 5 * 2 * (6 + 3) * 4
    assert missing(traced(step)) == {Missing.SPARSITY}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_the_fallback_observer_records_the_stored_elements_too(layout):
    details = fallback._details("aten::mm", (torch.eye(8).to_sparse(layout=layout), torch.eye(8)))
    assert flops("aten::mm", Inputs.parse("8,8;8,8", "", details)) == 2 * 8 * 8


def test_a_trace_without_strides_still_tells_a_sparse_product_by_its_name():
    traced(lambda: torch.eye(8).to_sparse() @ torch.ones(8, 4))
    with open("trace.json", encoding="utf-8") as file:
        trace = json.load(file)
    for event in trace["traceEvents"]:
        event.get("args", {}).pop("Input Strides", None)
    with open("old.json", "w", encoding="utf-8") as file:
        json.dump(trace, file)
    assert missing(imported("old.json")) == {Missing.SPARSITY}


@pytest.mark.parametrize(("recorded", "tokens"), [(live, 4), (traced, 6)])
def test_a_dtensors_product_counts_with_its_local_shapes(recorded, tokens):
    """The shapes are new in each case, so DTensor also tries them on fake tensors."""
    from torch.distributed import tensor
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        mesh = tensor.init_device_mesh("cpu", (2,))
        batch = tensor.ones(tokens, 8, device_mesh=mesh, placements=[tensor.Replicate()])
        weights = [
            tensor.ones(8, columns, device_mesh=mesh, placements=[placement])
            for columns, placement in ((32, tensor.Shard(1)), (10, tensor.Replicate()))
        ]
        run = recorded(lambda: [batch @ each for each in weights * 2])
    finally:
        torch.distributed.destroy_process_group()
    assert counted(run) == 2 * 2 * tokens * 8 * (16 + 10)


@pytest.fixture
def meta_works(monkeypatch):
    for package in ("hardware", "roofline"):
        monkeypatch.setattr(f"collector.analysis.model.{package}.calls.ON_META", "no such details")


def packed_attention(longest, **options):
    """Of 64 tokens in 4 sequences. It needs a GPU, so it runs on tensors without data."""
    query = torch.empty(64, 2, 8, device="meta", dtype=torch.bfloat16, requires_grad=True)
    starts = torch.empty(5, device="meta", dtype=torch.int32)
    inputs = query, query, query, starts, starts, longest, longest
    return lambda: varlen.varlen_attn(*inputs, **options).sum().backward()


@pytest.mark.parametrize("recorded", [live, traced])
@pytest.mark.parametrize(
    ("window", "scores"), [((-1, -1), 256), ((-1, 0), 128), ((4, 0), 128 - 12 * 12 / 2)]
)
def test_packed_sequences_of_one_length_are_counted(meta_works, recorded, window, scores):
    run = recorded(packed_attention(16, window_size=window))
    assert counted(run) == (2 + 5) * 2 * 4 * 2 * scores * 8


def test_packed_sequences_of_unknown_lengths_are_not(meta_works):
    assert missing(live(packed_attention(40))) == {Missing.LENGTHS}


@pytest.mark.parametrize("name", [each for each in SIGNATURES if "flash_attn::" not in each])
def test_attentions_inputs_are_where_torch_has_them(name):
    namespace, operator = name.split("::")
    schema = getattr(getattr(torch.ops, namespace), operator).default._schema
    theirs = {
        "q": "query",
        "k": "key",
        "v": "value",
        "causal": "is_causal",
        "kind": "custom_mask_type",
        "starts": "cum_seq_q cu_seq_q cu_seqlens_q",
        "most_q": "max_q max_seqlen_q",
        "most_k": "max_k max_seqlen_k",
        "left": "window_size_left",
        "right": "window_size_right",
        "span": "window_size",
        "window": "window_size",
        "cache": "seqused_k seqlen_k",
    }
    for ours, argument in zip(SIGNATURES[name], schema.arguments, strict=False):
        assert ours == "_" or argument.name in theirs[ours].split()


def test_a_causal_query_at_the_end_of_its_keys_sees_nearly_all():
    inputs = Inputs.parse("3,2,4,8;3,100,4,8;3,100,4,8", "", '{"values": ";;;;;True;-1;-1"}')
    assert flops("flash_attn::_flash_attn_forward", inputs) == 2 * 2 * 3 * 4 * (200 - 2) * 8


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ("2,4,256;2,4,256;1,1,1;1,1,1,1", 2 * 2 * 2 * 4 * 256 * 256 * 8),
        ("2,4,256;2,4,256;" + "2,4,256,8;" * 3 + "1,1,1;1,1,1,1", 5 * 2 * 2 * 4 * 256 * 256 * 8),
        ("2,4,256;2,4,256;1,1,2;1,1,2,2", Missing.MASK),
    ],
)
def test_flex_attention_is_counted_unless_it_skips_blocks(rest, expected):
    inputs = Inputs.parse("2,4,256,8;" * 3 + rest, "", "")
    assert flops("triton_tem_fused_flex_attention_0", inputs) == expected


@pytest.mark.parametrize("details", ["{}", "[", "3", '{"values": 1, "nonzeros": [";"]}'])
@pytest.mark.parametrize("shapes", ["", "3", "a,b;", "2,3", ";;;;"])
def test_shapes_that_tell_too_little_count_nothing(shapes, details):
    for name in ("mm", "addmm", "convolution", "convolution_backward", "_flash_attention_forward"):
        assert flops(f"aten::{name}", Inputs.parse(shapes, "", details)) == Missing.SHAPES


def test_impossible_inputs_count_nothing():
    too_small = Inputs.parse("1,1,2;1,1,9", "", '{"values": ";;;[1];[0];[1];False"}')
    too_many = Inputs.parse("2,2;2,2", "", json.dumps({"nonzeros": "9" * 400 + ";"}))
    assert flops("aten::convolution", too_small) == flops("aten::mm", too_many) == Missing.SHAPES


def test_a_product_on_the_meta_device_does_no_work():
    real, meta = torch.ones(8, 8), torch.ones(8, 8, device="meta")
    assert counted(live(lambda: (meta @ meta, real @ real, meta @ meta))) == 2 * 8**3
    assert ON_META in fallback._details("aten::mm", (meta, meta))


def test_a_product_that_selective_checkpointing_keeps_counts_once_in_a_trace():
    weight = torch.ones(8, 8, requires_grad=True)
    kept = [torch.ops.aten.mm.default]
    options = {"context_fn": lambda: checkpoint.create_selective_checkpoint_contexts(kept)}

    def step():
        result = checkpoint.checkpoint(
            lambda x: (x @ weight).sin(), torch.ones(8, 8), use_reentrant=False, **options
        )
        result.sum().backward()

    assert counted(traced(step)) == 2 * 2 * 8**3
