"""What the casebook's jobs are made of."""

import os
import sys

import torch
from torch import nn

MODELS = {
    "small": lambda: (_mlp(128, 2), (64, 128)),
    "mlp": lambda: (_mlp(512, 3), (256, 512)),
    "cnn": lambda: (_cnn(), (16, 3, 32, 32)),
    "transformer": lambda: (_transformer(), (4, 32, 128)),
    "lstm": lambda: (Recurrent(), (16, 24, 64)),
}


def _mlp(width, depth):
    return nn.Sequential(*(n for _ in range(depth) for n in (nn.Linear(width, width), nn.GELU())))


def _cnn():
    sizes = ((3, 32), (32, 64), (64, 64))
    return nn.Sequential(
        *(n for a, b in sizes for n in (nn.Conv2d(a, b, 3, 2), nn.BatchNorm2d(b), nn.ReLU()))
    )


def _transformer():
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    return nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)


class Recurrent(nn.LSTM):
    def __init__(self):
        super().__init__(64, 128, batch_first=True)

    def forward(self, x):
        return super().forward(x)[0]


class Trainer:
    """A model, its optimizer and a batch."""

    def __init__(self, kind="mlp", wrap=lambda model: model):
        self.plain, self.shape = MODELS[kind]()
        self.model = wrap(self.plain)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4)
        self.batch = torch.randn(self.shape)

    def loss(self, batch=None):
        return self.model(self.batch if batch is None else batch).square().mean()

    def update(self, loss):
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def step(self, batch=None):
        self.update(loss := self.loss(batch))
        return loss


class Items(torch.utils.data.Dataset):
    def __init__(self, count, load):
        self._count, self._load = count, load

    def __len__(self):
        return self._count

    def __getitem__(self, at):
        return self._load(at)


def loader(count, load, **options):
    """Of whole batches."""
    return torch.utils.data.DataLoader(Items(count, load), batch_size=None, **options)


def join_ranks():
    store = torch.distributed.FileStore("store", int(os.environ["WORLD_SIZE"]))
    rank = int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    return rank


def launch(ms, count=1):
    """Kernels on the pretend device."""
    from tests.gpu import pretend  # noqa: F401

    for _ in range(count):
        torch.ops.pretend.spin(0, int(ms * 1e6))


def main(jobs):
    name, *arguments = sys.argv[1:]
    jobs[name](*(int(each) if each.isdecimal() else each for each in arguments))
