"""Training jobs with one flaw and its fix: `python -m tests.gpu.flaws DEVICE FLAW [fixed]`.

Each prints its mean step in ms. On the `cpu` they are tiny, which only shows that the code runs.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

STEPS, WARM_UP = 30, 6


class Flaw(NamedTuple):
    """The finding that it must get, and the job: a function from a `Setup` to its step."""

    kind: str
    cause: str | None  # None for any
    job: Callable


class Setup(NamedTuple):
    """Where a job runs, and whether with its fix."""

    device: str
    is_fixed: bool

    def size(self, on_a_gpu, tiny=16):
        return tiny if self.device == "cpu" else on_a_gpu

    def random(self, *shape):
        return torch.randn(shape, device=self.device)

    def trainer(self, model, loss_of, *, is_mixed=True, before_update=None, **adam):
        optimizer = torch.optim.Adam(model.to(self.device).parameters(), **adam or {"fused": True})

        def step():
            with torch.autocast(self.device, torch.bfloat16, enabled=is_mixed):
                loss = loss_of()
            loss.backward()
            if before_update:
                before_update()
            optimizer.step()
            optimizer.zero_grad()

        return step

    def perceptron(self, width, depth, rows, activation=nn.ReLU, **options):
        """Its products keep a GPU busy, unless it has few rows."""
        width, depth = self.size(width), self.size(depth, 2)
        layers = [each for _ in range(depth) for each in (nn.Linear(width, width), activation())]
        model, batch = nn.Sequential(*layers), self.random(self.size(rows), width)
        return model, lambda **more: self.trainer(
            model, lambda: model(batch).mean(), **options | more
        )


FLAWS: dict[str, Flaw] = {}


def flaw(kind, cause=None):
    return lambda job: FLAWS.setdefault(job.__name__, Flaw(kind, cause, job)).job


@flaw("precision", "float32")
def float32(setup):
    torch.set_float32_matmul_precision("high" if setup.is_fixed else "highest")
    return setup.perceptron(4096, 4, 8192, is_mixed=False)[1]()


@flaw("attention")
def attention_by_hand(setup):
    heads, length = setup.size(8, 2), setup.size(4096)
    project, tokens = nn.Linear(64 * heads, 3 * 64 * heads), setup.random(4, length, 64 * heads)

    def loss():
        query, key, value = project(tokens).view(4, length, -1, 64).transpose(1, 2).chunk(3, 1)
        if setup.is_fixed:
            return functional.scaled_dot_product_attention(query, key, value).mean()
        weights = torch.softmax(torch.matmul(query, key.mT) * 0.125, -1)
        return torch.matmul(weights, value).mean()

    return setup.trainer(project, loss)


class MishByHand(nn.Module):
    """What `nn.Mish` does in one kernel."""

    def forward(self, x):
        grown = (1 + x.clamp(max=10).exp()).square()
        return x * (grown - 1) / (grown + 1)


@flaw("fusion")
def a_chain(setup):
    return setup.perceptron(2048, 6, 32_768, nn.Mish if setup.is_fixed else MishByHand)[1]()


@flaw("alignment")
def an_odd_vocabulary(setup):
    words, rows = setup.size(32_064, 64) - (0 if setup.is_fixed else 63), setup.size(16_384)
    model = nn.Sequential(nn.Embedding(words, setup.size(2048)), nn.Linear(setup.size(2048), words))
    tokens = torch.randint(words, (rows,), device=setup.device)
    return setup.trainer(model, lambda: functional.cross_entropy(model(tokens), tokens))


@flaw("optimizer")
def an_optimizers_loop(setup):
    adam = {"fused": True} if setup.is_fixed else {"foreach": False}
    return setup.perceptron(4096, 24, 1024, **adam)[1]()


@flaw("layout")
def channels_first(setup):
    layout = torch.channels_last if setup.is_fixed else torch.contiguous_format
    width, side = setup.size(64, 8), setup.size(112, 8)
    block = lambda: (nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU())  # noqa: E731
    model = nn.Sequential(*(each for _ in range(setup.size(8, 1)) for each in block()))
    images = setup.random(setup.size(128, 2), width, side, side).to(memory_format=layout)
    return setup.trainer(model.to(memory_format=layout), lambda: model(images).mean())


@flaw("copy", "pageable")
def a_pageable_copy(setup):
    model, _ = setup.perceptron(4096, 8, 1)
    batch = torch.randn(setup.size(16_384), setup.size(4096))
    batch = batch.pin_memory() if setup.is_fixed and setup.device != "cpu" else batch
    return setup.trainer(model, lambda: model(batch.to(setup.device, non_blocking=True)).mean())


@flaw("idle device", "drained queue")
def an_item_for_each_parameter(setup):
    model, trainer = setup.perceptron(2048, 96, 8192)

    def largest_gradients():
        if setup.is_fixed:
            return torch.stack([each.grad.max() for each in model.parameters()])
        return [each.grad.max().item() for each in model.parameters()]

    return trainer(before_update=largest_gradients)


@flaw("allocator", "empty_cache")
def empty_cache(setup):
    _, trainer = setup.perceptron(4096, 12, 16_384)
    return trainer(before_update=None if setup.is_fixed else torch.cuda.empty_cache)


def step_ms(name, setup, steps=STEPS, warm_up=WARM_UP):
    step = FLAWS[name].job(setup)
    wait = getattr(torch, setup.device).synchronize
    times = []
    for count in (warm_up, steps - warm_up):
        for _ in range(count):
            step()
        wait()
        times.append(time.perf_counter())
    return 1000 * (times[1] - times[0]) / (steps - warm_up)


if __name__ == "__main__":
    device, name, *fixed = sys.argv[1:]
    print(json.dumps(step_ms(name, Setup(device, bool(fixed)))))
