import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch

import collector
from tests.frameworks.pytorch.planted import train
from tests.support import cli, cli_json, fates, refused, rows


def test_chosen_operators_are_dumped_forward_and_backward_with_their_module():
    options = {"steps": 1, "kernel_name": "aten::linear|aten::threshold_backward"}
    loss, run = train(dump="tensors", **options)
    assert loss == train()[0]
    listed = cli_json("dumps", run.path, "--module", "layers.2")
    assert {row["step"] for row in listed} == {1}
    assert {(row["name"], row["module"], row["node"]) for row in listed} >= {
        ("aten::linear", "layers.2.linear1", None),
        ("aten::threshold_backward", "layers.2", "ReluBackward0"),
    }
    row = next(row for row in listed if row["module"] == "layers.2.linear1")
    saved = safetensors.torch.load_file(row["path"])
    again = torch.nn.functional.linear(*(saved[f"input.{n}"] for n in range(3)))
    assert torch.allclose(again, saved["output.0"])
    np.testing.assert_array_equal(run.load_dump(row["call"])["output.0"], saved["output.0"])


def test_inputs_are_taken_before_an_in_place_operator_and_stats_keep_no_file():
    x = torch.ones(2, 3).t()
    with collector.profile(dump="stats") as profile:
        x.add_(x)
    assert [(t["tensor"], t["mean"]) for t in rows(profile.run, "tensors")] == [
        ("input.0", 1),
        ("input.1", 1),
        ("output.0", 2),
    ]
    assert not list(profile.path.rglob("*.safetensors"))


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "complex128", "bool"])
def test_each_dtype_is_read_back(record, name):
    tensor = torch.tensor([[1.0, 0], [-2, 0.5]], requires_grad=True).to(getattr(torch, name)).t()
    saved = record(lambda client: client.dump("x", tensor)).load_dump(0)["input.0"]
    assert saved.dtype == np.dtype(getattr(ml_dtypes, name, name))
    assert saved.astype(complex).tolist() == tensor.detach().to(torch.complex128).tolist()


@pytest.mark.filterwarnings("ignore")
def test_sparse_meta_and_subclass_tensors_crash_nothing():
    from torch.testing._internal.two_tensor import TwoTensor

    odd = [
        torch.eye(2).to_sparse(),
        torch.ones(2, device="meta"),
        TwoTensor(torch.ones(2), torch.ones(2)),
    ]
    with collector.profile(dump="tensors", find_nan=True) as profile:
        for each in odd:
            torch.nn.Identity()(each * 2)
        torch.vmap(torch.func.grad(torch.sin))(torch.ones(3))
        with pytest.raises(RuntimeError):
            torch.ones(2).add_(torch.ones(3))
        collector.dump("mine", odd)
    assert fates(profile.run.dumps)[2] == 0 and profile.run.warnings == []
    mine = profile.run.load_dump(rows(profile.run, "dumps")[-1]["call"])
    assert {name: each.tolist() for name, each in mine.items()} == {"input.0": [[1, 0], [0, 1]]}


def other_epsilon(model):
    model.layers[2].norm1.eps = 0.1


def other_activation(model):
    model.layers[2].activation = torch.nn.functional.gelu


def extra_factor(model):
    model.layers[2].linear1.register_forward_hook(lambda module, given, result: result * 1.01)


def extra_casts(model):
    for layer in model.layers:
        layer.linear1.register_forward_hook(lambda module, given, result: result.double().float())


def other_weights(model):
    model.layers[2].linear2.weight.data += 0.01


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    runs = {}

    def get(**options):
        if (key := repr(options)) not in runs:
            output = tmp_path_factory.mktemp("base") / "run"
            runs[key] = train(count=1, output=output, **options)[1].path
        return runs[key]

    return get


@pytest.mark.parametrize(
    ("change", "options", "name", "module"),
    [
        (other_epsilon, {"dump": "tensors"}, "aten::layer_norm", "layers.2.norm1"),
        (other_epsilon, {"dump": "stats"}, "aten::layer_norm", "layers.2.norm1"),
        (other_epsilon, {"dump": "stats", "level": "module"}, "layers.2.norm1", "layers.2.norm1"),
        (other_activation, {"dump": "stats"}, "aten::relu against aten::gelu", "layers.2"),
        (extra_factor, {"dump": "stats"}, "aten::mul (only in NEW)", "layers.2.linear1"),
    ],
)
def test_one_changed_layer_is_named(base, change, options, name, module):
    new = train(count=1, change=change, **options)[1].path
    result = cli_json("diff", base(**options), new, "--tensors", status=1)
    first = result["first"]
    assert (first["name"], first["module"], first["inputs_agree"]) == (name, module, True)
    assert (result["checked"], result["context"]) == (["weights", "batch"], [])
    assert (first["basis"] == "data") == (options["dump"] == "tensors") == bool(first["cosine"])
    errors = [float(each["max_rel_error"]) for each in result["others"]]
    assert errors and errors == sorted(errors, reverse=True)


@pytest.mark.parametrize("change", [None, extra_casts])
def test_runs_with_the_same_numbers_agree_even_with_extra_casts(base, change):
    new = train(count=1, change=change, dump="stats")[1].path
    assert "No output differs" in cli("diff", base(dump="stats"), new, "--tensors").stdout


def test_other_weights_are_said_first_and_a_tolerance_can_be_set(base):
    new = train(count=1, change=other_weights, dump="stats")[1].path
    said = cli("diff", base(dump="stats"), new, "--tensors", status=1).stdout
    assert said.index("layers.2.linear2.weight") < said.index("aten::linear in layers.2.linear2")
    cli("diff", base(dump="stats"), new, "--tensors", "--atol", "1e9")


def test_runs_with_nothing_in_common_are_not_called_equal(base):
    for options, cause in (
        ({"record": "op"}, "NEW has no dumps"),
        ({"dump": "stats", "level": "step"}, "--level"),
    ):
        assert cause in refused("diff", base(dump="stats"), base(**options), "--tensors")


def test_dumps_that_have_only_inputs_are_compared_by_those(record):
    base, new = (
        record(lambda c, n=n: c.dump("x", [np.ones(2), np.full(2, n)])) for n in (1.0, 3.0)
    )
    assert "Compared 1 calls" in cli("diff", base.path, base.path, "--tensors").stdout
    found = cli("diff", base.path, new.path, "--tensors", status=1).stdout
    assert "First difference: x, rank 0\n  input.1: max error 2," in found
