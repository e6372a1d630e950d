"""What `--find-nan --level step` saves, so that the bad step can be run again."""

import collections
import contextlib
import dataclasses
import itertools

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import collector
from tests.support import cli_json


def reading_ahead(loader):
    """As accelerate's loader does, to know which batch is the last."""
    for batch, _ in itertools.pairwise(itertools.chain(loader, [None])):
        yield batch


class Model(torch.nn.Linear):
    def forward(self, values, mask):
        return super().forward(values * mask)


def loader_of(numbers, kind=dict):
    """Each batch is filled with its number, and all have the same mask."""
    batches = [{"values": torch.full((2,), float(n)), "mask": torch.ones(2)} for n in numbers]
    return DataLoader(batches, batch_size=None, collate_fn=kind)


def saved_of(batches, bad, *, per_step=1, is_marked=False, evaluates=False, change=torch.clone):
    """The finding's tensors, and the random state at each step's start. Batch `bad` gives a NaN."""
    states = []
    with collector.profile(find_nan=True, level="step") as profile:
        model = Model(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        batches = iter(batches)
        while group := list(itertools.islice(batches, per_step)):
            states.append(torch.get_rng_state())
            with collector.step() if is_marked else contextlib.nullcontext():
                for batch in group:
                    loss = model(**{key: change(each) for key, each in batch.items()}).sum()
                    (loss * (np.nan if batch["values"][0] == bad else 1)).backward()
                torch.rand(1)
                optimizer.step()
                optimizer.zero_grad()
            if evaluates:
                model.eval()
                with torch.no_grad():
                    for batch in loader_of(range(90, 95)):
                        model(**batch)
                model.train()
    return collector.load_dump(cli_json("nan", profile.run.path, status=1)[0]["path"]), states


def numbers_in(saved, prefix="batch"):
    keys = sorted(key for key in saved if key.startswith(prefix) and key.endswith("values"))
    return [saved[key][0] for key in keys]


@pytest.mark.parametrize("evaluates", [False, True])
@pytest.mark.parametrize("is_marked", [False, True])
@pytest.mark.parametrize("read", [iter, reading_ahead])
@pytest.mark.parametrize("bad", [2, 5])
def test_the_bad_steps_own_batch_and_random_state_are_saved(bad, read, is_marked, evaluates):
    batches = read(loader_of(range(6)))
    saved, states = saved_of(batches, bad, is_marked=is_marked, evaluates=evaluates)
    assert numbers_in(saved) == [bad]
    np.testing.assert_array_equal(saved["random.torch"], states[bad])


@pytest.mark.parametrize("is_marked", [False, True])
@pytest.mark.parametrize("read", [iter, reading_ahead])
def test_accumulated_batches_are_saved_up_to_the_bad_one(read, is_marked):
    saved, _ = saved_of(read(loader_of(range(12))), 6, per_step=4, is_marked=is_marked)
    assert numbers_in(saved) == [4, 5, 6]


def test_a_tokenizers_kind_of_batch_is_saved():
    saved, _ = saved_of(reading_ahead(loader_of(range(6), collections.UserDict)), 2)
    assert numbers_in(saved) == [2]


@dataclasses.dataclass
class Batch:
    values: torch.Tensor
    mask: torch.Tensor


def test_a_batch_that_is_a_dataclass_is_saved():
    loader = loader_of(range(6), lambda fields: Batch(**fields))
    saved, _ = saved_of(map(vars, reading_ahead(loader)), 2)
    assert numbers_in(saved) == [2]


@pytest.mark.parametrize("is_marked", [False, True])
def test_a_batch_that_the_job_changes_is_saved_as_it_was_fetched(is_marked):
    saved, _ = saved_of(loader_of(range(6)), 3, is_marked=is_marked, change=lambda x: x + 0.5)
    assert numbers_in(saved) == [3]


@pytest.mark.parametrize("change", [lambda x: x + 0.5, lambda x: x if x[0] == 1 else x + 0.5])
def test_the_models_input_is_saved_where_its_batch_cannot_be_told(change):
    saved, _ = saved_of(reading_ahead(loader_of(range(2, 8))), 4, change=change)
    assert numbers_in(saved, "model_input") == [4.5]


def test_batches_that_no_module_gets_make_room_for_later_ones():
    def after_a_pass_over_the_data():
        list(loader_of(range(100, 400)))
        yield from reading_ahead(loader_of(range(6)))

    saved, _ = saved_of(after_a_pass_over_the_data(), 0)
    assert numbers_in(saved) == [0]
