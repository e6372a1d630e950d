"""Flaws in settings, padding and gradient accumulation. As in `operators.py`, each returns a step.

Both forms may take turns in one process, so a step makes any setting that is global itself.
"""

import contextlib
import itertools
import multiprocessing
import os

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.casebook.pairs.operators import Block, blocks, mlp, training

CORES = os.sched_getaffinity(0)


def anomaly_mode(is_fixed):
    train = blocks(4, 32, count=4)

    def step():
        torch.autograd.set_detect_anomaly(not is_fixed)  # cause
        train()

    return step


def anomaly_block(is_fixed):
    model, x = mlp(128, 16), torch.randn(64, 128)
    train = training(model, lambda: model(x).mean())

    def step():
        with contextlib.nullcontext() if is_fixed else torch.autograd.detect_anomaly():  # cause
            train()

    return step


def too_many_threads(is_fixed):
    train, count = blocks(8, 64, width=128), len(CORES) * (1 if is_fixed else 16)

    def step():
        if torch.get_num_threads() != count:
            torch.set_num_threads(count)  # cause
        train()

    return step


class _Sorted(torch.utils.data.Dataset):
    def __len__(self):
        return 1 << 20

    def __getitem__(self, _):
        return torch.rand(30_000).sort().values[:64]


def workers_on_one_core(is_fixed):
    def pin(_):
        os.sched_setaffinity(0, CORES if is_fixed else {min(CORES)})  # cause

    model = nn.Linear(64, 1)
    batches = iter(DataLoader(_Sorted(), 4, num_workers=2, worker_init_fn=pin))
    # Two workers hand their batches over together, so a step takes one of each.
    return training(model, lambda: model(torch.cat([next(batches), next(batches)])).mean())


def _count(size):
    return sum(each % 3 for each in range(size))  # cause


def one_long_task(is_fixed):
    sizes = [1_000_000] * (36 if is_fixed else 6) + [30_000_000] * (not is_fixed)

    def step():
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(_count, sizes, chunksize=1)
            pool.close()
            pool.join()

    step.is_a_whole_job = True
    return step


def _sequences(lengths, width=None):
    """Ids and their mask. Without a width, as wide as the longest."""
    mask = torch.arange(width or int(lengths.max())) < lengths[:, None]
    return torch.randint(1, 500, mask.shape) * mask, mask


class _Encoder(nn.Module):
    def __init__(self, padding_idx=None):
        super().__init__()
        self.embed = nn.Embedding(500, 128, padding_idx)
        self.block, self.head = Block(128), nn.Linear(128, 500)

    def forward(self, input_ids, attention_mask=None, labels=None):
        hidden = self.block(self.embed(input_ids))
        if labels is not None:
            return F.cross_entropy(self.head(hidden).flatten(0, 1), labels.flatten())
        return (hidden if attention_mask is None else hidden * attention_mask[..., None]).mean()


def padded_ids(is_fixed):
    model = _Encoder(padding_idx=0)

    def loss():
        ids, _ = _sequences(torch.randint(30, 61, (8,)), None if is_fixed else 192)
        return model(ids)  # cause

    return training(model, loss)


def padded_with_a_mask(is_fixed):
    model = _Encoder()

    def loss():
        ids, mask = _sequences(torch.randint(100, 257, (4,)), None if is_fixed else 512)
        return model(input_ids=ids, attention_mask=mask.long())  # cause

    return training(model, loss)


def padded_labels(is_fixed):
    model = _Encoder()

    def loss():
        ids, mask = _sequences(torch.randint(40, 97, (8,)), None if is_fixed else 160)
        return model(input_ids=ids, labels=ids.masked_fill(~mask, -100))  # cause

    return training(model, loss)


def uneven_lengths(is_fixed):
    model, lengths = _Encoder(padding_idx=0), torch.tensor([200, 40, 30, 20] * 4)
    lengths = lengths.sort().values if is_fixed else lengths
    batches = itertools.cycle(_sequences(each)[0] for each in lengths.split(4))
    train = training(model, lambda: model(next(batches)))  # cause
    return lambda: [train() for _ in range(4)]


def _accumulating(model, unsynchronized):
    optimizer, x = torch.optim.SGD(model.parameters(), 1e-4), torch.randn(16, 768)

    def step():
        for is_last in (False, False, False, True):
            with unsynchronized(not is_last):
                model(x).mean().backward()  # cause
        optimizer.step()
        optimizer.zero_grad()

    return step


def ddp_without_no_sync(is_fixed):
    model = nn.parallel.DistributedDataParallel(mlp(768))
    return _accumulating(
        model, lambda may: model.no_sync() if may and is_fixed else contextlib.nullcontext()
    )


def fsdp_always_reduces(is_fixed):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(mlp(768), mesh=init_device_mesh("cpu", (2,)))

    def unsynchronized(may):
        model.set_requires_gradient_sync(not (may and is_fixed))
        return contextlib.nullcontext()

    return _accumulating(model, unsynchronized)
