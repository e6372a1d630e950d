"""Flaws that show in operators and shapes. Each function takes `is_fixed`, and returns a step."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


def training(model, loss, make=lambda weights: torch.optim.SGD(weights, 1e-4)):
    optimizer = make(model.parameters())

    def step():
        loss().backward()
        optimizer.step()  # the update
        optimizer.zero_grad()

    return step


class Block(nn.Module):
    """A transformer's, whose parts can be replaced."""

    def __init__(self, width, attend=None, activate=F.gelu, normalize=None):
        super().__init__()
        self.attend = attend or (lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True))
        self.activate = activate
        self.normalize = normalize or (lambda x: F.layer_norm(x, x.shape[-1:]))
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.normalize(x)).unflatten(-1, (3, -1, 32)).permute(2, 0, 3, 1, 4)
        x = x + self.out(self.attend(q, k, v).transpose(1, 2).flatten(2))
        return x + self.down(self.activate(self.up(self.normalize(x))))


def blocks(batch, length, width=64, count=2, **parts):
    model = nn.Sequential(*(Block(width, **parts) for _ in range(count)))
    x = torch.randn(batch, length, width)
    return training(model, lambda: model(x).mean())


def attention_by_hand(is_fixed):
    def attend(q, k, v):
        scores = q @ k.transpose(-2, -1) / q.shape[-1] ** 0.5
        future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        return scores.masked_fill(future, float("-inf")).softmax(-1) @ v  # cause

    return blocks(2, 640, attend=None if is_fixed else attend)


def attention_by_einsum(is_fixed):
    def attend(q, k, v):
        weights = (torch.einsum("bhqd,bhkd->bhqk", q, k) * 32**-0.5).softmax(-1)  # cause
        return torch.einsum("bhqk,bhkd->bhqd", weights, v)

    return blocks(2, 1024, count=1, attend=F.scaled_dot_product_attention if is_fixed else attend)


def attention_with_dropout(is_fixed):
    def attend(*qkv):
        return F.scaled_dot_product_attention(*qkv, dropout_p=0 if is_fixed else 0.1)  # cause

    return blocks(2, 384, attend=attend)


def attention_in_three_dimensions(is_fixed):
    def attend(*qkv):
        inputs = qkv if is_fixed else [each.flatten(0, 1) for each in qkv]
        return F.scaled_dot_product_attention(*inputs, is_causal=True).view_as(qkv[0])  # cause

    return blocks(2, 768, count=1, attend=attend)


def gelu_by_hand(is_fixed):
    def gelu(x):
        return 0.5 * x * (1 + torch.erf(x * 0.7071067812))  # cause

    return blocks(128, 32, width=32, activate=F.gelu if is_fixed else gelu)


def tanh_gelu_by_hand(is_fixed):
    def gelu(x):
        return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x.pow(3))))  # cause

    def fused(x):
        return F.gelu(x, approximate="tanh")

    return blocks(128, 32, width=32, activate=fused if is_fixed else gelu)


def layer_norm_by_hand(is_fixed):
    def normalize(x):
        return (c := x - x.mean(-1, True)) / (c.pow(2).mean(-1, True) + 1e-5).sqrt()  # cause

    scales, x = nn.ParameterList([torch.ones(512)]), torch.randn(2048, 512)
    model = nn.ModuleList([scales, nn.Linear(512, 32)])

    def loss():
        hidden = x * scales[0]
        return model[1](F.layer_norm(hidden, (512,)) if is_fixed else normalize(hidden)).mean()

    return training(model, loss)


def mlp(width, depth=3):
    return nn.Sequential(*(n for _ in range(depth) for n in (nn.Linear(width, width), nn.ReLU())))


def adam_loops(is_fixed):
    model, x = mlp(1024), torch.randn(32, 1024)
    return training(model, lambda: model(x).mean(), lambda n: torch.optim.Adam(n, fused=is_fixed))


def adamw_over_many_tensors(is_fixed):
    model, x = mlp(256, 24), torch.randn(16, 256)
    options = {"fused": True} if is_fixed else {"foreach": False}
    return training(model, lambda: model(x).mean(), lambda n: torch.optim.AdamW(n, **options))


def dense_embedding(is_fixed):
    table, head = nn.Embedding(200_000, 32, sparse=is_fixed), mlp(32 * 16, 2)
    optimizers = [
        (torch.optim.SparseAdam if is_fixed else torch.optim.Adam)(table.parameters()),
        torch.optim.SGD(head.parameters(), 1e-4),
    ]

    def step():
        head(table(torch.randint(200_000, (256, 16))).flatten(1)).mean().backward()
        for each in optimizers:
            each.step()  # cause
            each.zero_grad()

    return step


def float64_from_numpy(is_fixed):
    x = torch.from_numpy(np.random.default_rng(0).random((512, 512)))
    x = x.float() if is_fixed else x
    model = mlp(512, 2).to(x.dtype)
    return training(model, lambda: model(x).mean())  # cause


def stray_float64(is_fixed):
    weights = torch.from_numpy(np.linspace(1, 2, 2048))
    weights = weights.float() if is_fixed else weights
    model, x = nn.Linear(16, 2048), torch.randn(512, 16)
    return training(model, lambda: (model(x) * weights).logsumexp(-1).mean())  # cause


def float16_on_a_cpu(is_fixed):
    dtype = torch.float32 if is_fixed else torch.float16
    model, x = mlp(192, 2).to(dtype), torch.randn(192, 192, dtype=dtype)
    return training(model, lambda: model(x).float().mean())  # cause


def channels_first(is_fixed):
    layout = torch.channels_last if is_fixed else torch.contiguous_format
    layers = (nn.Conv2d(64, 64, n, padding="same") for n in (1, 3, 1, 3))
    model = nn.Sequential(*(n for each in layers for n in (each, nn.BatchNorm2d(64), nn.ReLU())))
    model = model.append(nn.MaxPool2d(2)).to(memory_format=layout)
    images = torch.randn(8, 64, 48, 48).contiguous(memory_format=layout)

    def loss():
        with torch.autocast("cpu", torch.bfloat16):
            return model(images).float().mean()  # cause

    return training(model, loss)


def needless_contiguous(is_fixed):
    model, series = nn.Linear(256, 32), torch.randn(32, 256, 512)

    def loss():
        by_time = series.transpose(1, 2)
        by_time = by_time if is_fixed else by_time.contiguous()  # cause
        return (by_time @ model.weight.T.expand(32, -1, -1)).mean()

    return training(model, loss)


def odd_vocabulary(is_fixed):
    model, x = nn.Linear(256, 4096 if is_fixed else 4093), torch.randn(512, 256)

    def loss():
        with torch.autocast("cpu", torch.bfloat16):
            return model(x).mean()  # cause

    return training(model, loss)
