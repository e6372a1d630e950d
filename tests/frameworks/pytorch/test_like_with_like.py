"""`diff --tensors` on runs that differ in their form: layouts, dtypes and names."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import cli, refused


@pytest.fixture
def differences(recorded):
    def compare(base, new, *words, status=0, **options):
        paths = [recorded(job, dump="tensors", **options).path for job in (base, new)]
        if status == 2:
            return refused("diff", *paths, "--tensors", *words)
        return cli("diff", *paths, "--tensors", *words, status=status).stdout

    return compare


class Attention(nn.Module):
    def __init__(self, is_fused, scale=0.25):
        super().__init__()
        torch.manual_seed(0)
        self.qkv, self.out = nn.Linear(64, 192), nn.Linear(64, 64)
        self.is_fused, self.scale = is_fused, scale

    def forward(self, x):
        q, k, v = (t.view(2, 8, 4, 16).transpose(1, 2) for t in self.qkv(x).split(64, -1))
        if self.is_fused:
            y = F.scaled_dot_product_attention(q, k, v, scale=self.scale)
        else:
            y = (q @ k.transpose(-1, -2) / (1 / self.scale)).softmax(-1) @ v
        return self.out(y.transpose(1, 2).reshape(2, 8, 64))


def running(model, *shape, dtype=torch.float32):
    return lambda: model((torch.randn(*shape) * 5).to(dtype)).float().square().mean().backward()


def test_eager_and_fused_attention_agree_and_another_scale_does_not(differences):
    eager, fused, other = (running(Attention(*n), 2, 8, 64) for n in ([0], [1], [1, 0.3]))
    said = differences(eager, fused)
    assert "No output differs" in said and "--dump" not in said
    assert "scaled_dot_product_attention" in differences(eager, other, status=1)


class Softmax(nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.shift = shift

    def forward(self, x):
        shifted = (x + self.shift).exp()
        return shifted / shifted.sum(-1, keepdim=True)


def test_a_difference_that_is_gone_at_the_modules_output_is_not_the_cause(differences):
    def job(shift, last):
        model = nn.Sequential(Softmax(shift), nn.LayerNorm(4, eps=last))
        return lambda: model(torch.randn(3, 4))

    assert "Passed over" in differences(job(0, 1e-5), job(2, 1e-5))
    said = differences(job(0, 1e-5), job(2, 1e-2), status=1)
    assert "First difference: aten::layer_norm in 1" in said and "1e-05 in BASE, and 0.01" in said


def test_amplified_rounding_is_called_that(differences):
    model = nn.Sequential(nn.Linear(256, 256), nn.Tanh())
    model[0].weight.data *= 4
    coarse = running(copy.deepcopy(model).bfloat16(), 64, 256, dtype=torch.bfloat16)
    said = differences(running(model, 64, 256), coarse, status=1)
    assert "This is rounding, which aten::tanh amplified" in said and "--dump" not in said


@pytest.mark.parametrize("level", ["op", "module"])
@pytest.mark.parametrize("names", [("model",), ("first", "norm", "last")])
def test_modules_with_other_names_are_aligned(differences, level, names):
    def layers(eps):
        torch.manual_seed(0)
        return nn.Linear(4, 6), nn.LayerNorm(6, eps=eps), nn.Linear(6, 2)

    def renamed(eps):
        parts = layers(eps) if len(names) > 1 else [nn.Sequential(*layers(eps))]
        model = nn.Sequential()
        for name, part in zip(names, parts, strict=True):
            model.add_module(name, part)
        return running(model, 3, 4)

    base = running(nn.Sequential(*layers(1e-5)), 3, 4)
    assert "The weights agree." in differences(base, renamed(1e-5), level=level)
    where = "aten::layer_norm in 1" if level == "op" else "1"
    assert f"First difference: {where}," in differences(base, renamed(1), level=level, status=1)


def test_a_mapping_settles_what_order_cannot_and_other_models_are_refused(differences):
    def job(*names):
        torch.manual_seed(0)
        parts = nn.ModuleDict({name: nn.Linear(4, 4) for name in sorted(names)})
        return lambda: [parts[name](torch.ones(4)) for name in names]

    base, new = job("a", "b"), job("y", "x")
    differences(base, new, status=1)
    differences(base, new, "--map", "a=x", "--map", "b=y")
    assert "NEW has no dumps of 'z'" in differences(base, new, "--map", "a=z", status=2)
    other = running(nn.Sequential(nn.Conv1d(2, 3, 1), nn.GELU(), nn.Conv1d(3, 5, 1)), 2, 7)
    assert "--map" in differences(running(Attention(False), 2, 8, 64), other, status=2)
