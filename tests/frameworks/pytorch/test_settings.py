"""What is recorded for the findings about settings and padding."""

import collections
import json
import linecache

import pytest
import torch

from collector.analysis.findings import padding
from collector.analysis.model.model import Model
from collector.analysis.model.roofline.calls import sampled_calls
from collector.formats.linux_scheduling import quota_millicores
from collector.frameworks.pytorch.padding import Schedule, counts_in
from tests.support import names, rows

MASK = torch.arange(8) < torch.tensor([[2], [5], [3]])
IDS = torch.arange(1, 25).view(3, 8) * MASK
PROMPT = torch.arange(8) < 1


@pytest.mark.parametrize(
    ("batch", "padding_id", "source"),
    [
        ({"input_ids": IDS, "attention_mask": MASK.long()}, 7, "attention_mask"),
        (collections.UserDict(attention_mask=MASK.flip(1)), None, "attention_mask"),
        ((IDS, {"src_key_padding_mask": ~MASK}), None, "src_key_padding_mask"),
        ([IDS.T.contiguous().T, torch.ones(3)], 0, "padding_idx"),
        ({"input_ids": IDS, "labels": IDS.masked_fill(~MASK | PROMPT, -100)}, None, "labels"),
        # As for a masked language model, whose labels are mostly ignored.
        ({"input_ids": IDS, "labels": IDS.masked_fill(~PROMPT, -100)}, None, "labels"),
    ],
)
def test_padding_is_counted_by_its_best_sign(batch, padding_id, source):
    counts = {"sequences": 3, "width": 8, "longest": 5, "tokens": 10}
    assert counts_in(batch, padding_id) == {"source": source, **counts}


class _Loud(torch.Tensor):
    @classmethod
    def __torch_function__(cls, *_, **__):
        raise AssertionError("the job's code ran")


@pytest.mark.parametrize(
    "mask",
    [MASK.to("meta"), MASK.to_sparse(), MASK[None], MASK[:0], MASK & False, "text", None],
    ids=["device", "sparse", "3-D", "empty", "no tokens", "text", "none"],
)
def test_what_is_no_plain_mask_on_the_host_is_not_read(mask):
    assert counts_in({"attention_mask": mask}, 0) is None
    assert counts_in({"attention_mask": MASK.as_subclass(_Loud)}, 0) is None


def test_few_calls_of_a_long_job_are_looked_at():
    schedule, looks = Schedule(), 0
    for _ in range(100_000):
        schedule.left -= 1
        if schedule.left < 0:
            looks += 1
            schedule.looked(True)
    assert 30 < looks < 60


def test_only_counts_are_stored_and_the_batch_stays_as_it_was(recorded):
    ids = IDS.clone()
    run = recorded(lambda: torch.nn.Sequential(torch.nn.Embedding(25, 4, padding_idx=0))(ids))
    [row] = rows(run, "padding")
    assert (row["width"], row["longest"], row["tokens"]) == (8, 5, 10)
    assert ids.untyped_storage().resizable() and "aten::ne" not in names(run)


def lines_of(run):
    told = [json.loads(each["value"]) for each in rows(run, "facts") if each["name"] == "set at"]
    return {n["setting"]: linecache.getline(n["file"], n["line"]).strip() for n in told}


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_settings_have_their_lines_and_anomaly_mode_keeps_its_stacks(recorded):
    stacks, threads = [], torch.get_num_threads()

    def job():
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.benchmark = False
        torch.set_num_threads(3)
        torch.set_num_threads(1)
        with torch.autograd.detect_anomaly():
            doubled = torch.ones(2, requires_grad=True) * 2
        stacks.append(doubled.grad_fn.metadata["traceback_"])

    run = recorded(job)
    torch.set_num_threads(threads)
    assert lines_of(run).items() >= {
        ("cudnn.benchmark", "torch.backends.cudnn.benchmark = True"),
        ("threads", "torch.set_num_threads(3)"),
        ("anomaly detection", "with torch.autograd.detect_anomaly():"),
    }
    assert "anomaly mode: taking a stack" in names(run) and "doubled = " in stacks[0][-1]


def test_the_recompile_limit_is_recorded_once(recorded):
    @torch.compile(backend="eager", dynamic=False)
    def scale(x, factor):
        return x * factor

    def job():
        with torch._dynamo.config.patch(recompile_limit=1):
            for factor in range(3):
                scale(torch.ones(2), factor)

    events = [(each["event"], each["function"]) for each in rows(recorded(job), "torch_compiles")]
    assert events == [("compile", "scale"), ("recompile limit", "scale")]


@pytest.mark.parametrize(
    ("files", "quota"),
    [
        ({"cpu.max": "150000 100000\n"}, 1500),
        ({"cpu.max": "max 100000\n"}, 0),
        ({"cpu.cfs_quota_us": "400000\n", "cpu.cfs_period_us": "100000\n"}, 4000),
        ({"cpu.cfs_quota_us": "-1\n", "cpu.cfs_period_us": "100000\n"}, 0),
        ({}, 0),
    ],
)
def test_a_cgroups_quota_in_either_version(tmp_path, files, quota):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert quota_millicores(tmp_path) == quota


class Translator(torch.nn.Module):
    def __init__(self, form):
        super().__init__()
        self.words, self.form = torch.nn.Embedding(9, 8, padding_idx=0), form
        self.encoder = torch.nn.Linear(8 * 12 if form == "flattens" else 8, 8)
        self.targets, self.decoder = torch.nn.Embedding(9, 8), torch.nn.Linear(8, 8)

    def forward(self, ids):
        words = self.words(ids)
        hidden = self.encoder(words.flatten(1) if self.form == "flattens" else words)
        return (
            hidden.sum() + self.decoder(self.targets(ids)).sum()
            if self.form == "decodes"
            else hidden
        )


@pytest.mark.parametrize("form", ["encodes", "decodes", "flattens"])
def test_only_work_that_shrinks_with_the_counted_width_is_saved(recorded, form):
    def job():
        model, ids = Translator(form), torch.tensor([[1] * 2 + [0] * 10] * 3)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(5):
            model(ids).sum().backward()
            optimizer.step()

    [calls] = recorded(job)._dataset.once(Model).once(sampled_calls)
    assert padding._has_a_fixed_width(calls) == (form == "flattens")
    grows = padding._powers(calls, padding._counted(calls.steps)) > 0
    assert not (grows & calls.has_a_module(lambda each: each.path == "decoder")).any()
    assert (
        grows & calls.has_a_module(lambda each: each.path == "encoder")
    ).any() or form == "flattens"
