"""Jobs for `--find-nan`. The line that a finding should name ends with `# cause`."""

import time

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from tests.casebook.parts import join_ranks, main


def train(model, loss_of, steps=6, optimizer=torch.optim.SGD):
    optimizer = optimizer(model.parameters(), 1e-3)
    for step in range(steps):
        loss_of(step).backward()
        optimizer.step()  # cause
        optimizer.zero_grad()


def after_a_harmless_one():
    model = nn.Linear(6, 6)

    def loss_of(step):
        (torch.zeros(3) / torch.zeros(3)).nansum()
        return (model(torch.randn(4, 6)).abs() + 1 - 9 * (step == 3)).log().mean()  # cause

    train(model, loss_of)


def variance_overflows():
    norm = nn.BatchNorm2d(3).half()
    norm((torch.randn(4, 3, 5, 5) * 3000).half())  # cause


class Pictures(torch.utils.data.Dataset):
    """One is blank."""

    def __len__(self):
        return 12

    def __getitem__(self, at):
        picture = torch.rand(6) * (at != 7)
        return picture / picture.max()  # cause


def blank_picture(workers):
    model = nn.Linear(6, 6)
    batches = iter(torch.utils.data.DataLoader(Pictures(), 2, num_workers=workers))
    train(model, lambda _: model(next(batches)).mean())


class Length(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x.detach().numpy()
        return torch.tensor(np.linalg.norm(ctx.x))

    @staticmethod
    def backward(ctx, gradient):
        return torch.from_numpy(gradient.item() * ctx.x / np.linalg.norm(ctx.x))


def custom_gradient():
    model = nn.Linear(6, 6)
    train(model, lambda _: Length.apply(model(torch.ones(6)) * 0))  # cause


def half_rmsprop():
    model = nn.Sequential(nn.Embedding(9, 4)).half()
    train(model, lambda _: model(torch.tensor([2])).sum(), optimizer=torch.optim.RMSprop)


def padded_row():
    model = nn.Linear(6, 6)

    def loss_of(step):
        is_padding = torch.arange(6) >= torch.tensor([[4], [3 - step]])
        scores = model(torch.randn(2, 6)).masked_fill(is_padding, -torch.inf)
        return scores.softmax(-1)[:, 0].sum()  # cause

    train(model, loss_of)


class Block(nn.Module):
    def __init__(self, is_faulty=False):
        super().__init__()
        self.up, self.down, self.is_faulty = nn.Linear(8, 16), nn.Linear(16, 8), is_faulty

    def forward(self, x):
        hidden = self.up(x).relu()
        return x + self.down(hidden + (hidden * 0).sqrt() if self.is_faulty else hidden)  # cause


def parallel(kind, is_faulty=0):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    join_ranks()
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    torch.manual_seed(0)
    model = nn.Sequential(Block(), Block(is_faulty))
    for block in model:
        if kind == "sharded":
            fully_shard(block, mesh=mesh)
        else:
            plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
            parallel.parallelize_module(block, mesh, plan)
    if kind == "sharded":
        fully_shard(model, mesh=mesh)

    def loss_of(step):
        time.sleep(0.02 * (dist.get_rank() == step % 2))  # so that a result is not there at once
        freed = [torch.full((size,), torch.nan) for size in (32, 64, 128, 280) * 8]
        del freed  # fresh memory now holds NaNs
        gathered = dist._functional_collectives.all_gather_tensor(torch.ones(64), 0, mesh)
        return model(torch.randn(4, 8)).square().mean() + gathered.mean()

    train(model, loss_of, steps=20, optimizer=torch.optim.AdamW)
    dist.barrier()


if __name__ == "__main__":
    main(globals())
