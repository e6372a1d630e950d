"""Samples and tokens a step, on made-up runs whose spans each take 1 ms."""

import pytest

from collector.analysis.model import throughput
from tests.analysis.made_up import MS, written
from tests.support import cli, cli_json, script


def op(name, shapes):
    return f"aten::{name}", "op", shapes


def trained(*layers):
    return [("net", "module", layers), ("backward", "range", "")]


LINEAR, UPDATE = op("linear", "8,16;4,16;4"), ("Optimizer.step#SGD.step", "range", "")
IDS, HEAD = op("embedding", "100,32;4,24;;;"), op("linear", "4,24,32;100,32")
POSITIONS = op("embedding", "24,32;24;;;")
ATTENTION = op("scaled_dot_product_attention", "4,2,24,16;4,2,24,16;4,2,24,16")
EVALUATION = "evaluation", "range", [op("linear", "64,16;4,16;4")]


def job(parts, steps=12, step_ms=100):
    """A part has a name, a kind, and its shapes or the parts inside it."""

    def run(client):
        def add(name, kind, inside, at, step):
            has_parts = not isinstance(inside, str)
            end = at + MS
            for each in inside if has_parts else ():
                end = add(*each, end, step)
            shapes = None if has_parts else inside
            client.add_spans(name, [at], end - at, kind=kind, step=step, shapes=shapes)
            return end + MS

        for step in range(steps):
            client.add_spans(
                "step", [at := step * step_ms * MS], step_ms * MS, kind="step", step=step
            )
            for each in parts(step) if callable(parts) else parts:
                at = add(*each, at, step)

    return run


def per_step(*ranks):
    metrics = written(*ranks).metrics
    rates = metrics["samples_per_second"], metrics["tokens_per_second"]
    return tuple(each and each / 10 for each in rates)


CASES = {
    "plain": (trained(LINEAR), 8, None),
    "accumulation": (trained(LINEAR) * 3 + [UPDATE], 24, None),
    "evaluation": ([EVALUATION, *trained(LINEAR)], 8, None),
    "inference": (trained(LINEAR)[:1], 8, None),
    "recomputation": ([trained(LINEAR)[0], ("backward", "range", [LINEAR])], 8, None),
    "images": (trained(op("conv2d", "6,3,8,8;4,3,3,3;4"), LINEAR), 6, None),
    "language": (trained(POSITIONS, IDS, HEAD), 4, 96),
    "sequence first": (trained(op("embedding", "100,32;24,4"), ATTENTION), 4, 96),
    "recurrent": (trained(op("lstm", "24,4,32;[[1,4,8],[1,4,8]];[[32,32]]")), 4, None),
    "truncated": (trained(op("lstm", "24,4,32;[[1,4,8],[1,4,8]];[[32,32]]")) * 3, None, None),
    "recommender": (trained(IDS, op("linear", "4,768;1,768")), 4, None),
    "two sequences": (trained(IDS, HEAD, op("embedding", "100,32;4,9"), HEAD), 4, None),
    "packed sequences": (trained(op("embedding", "100,32;96"), ATTENTION), None, None),
    "no batch axis": (trained(op("linear", "16;4,16")), None, None),
    "no shapes": (trained(op("linear", "")), None, None),
    "two views": (trained(LINEAR)[:1] + trained(LINEAR), None, None),
    "two optimizers": ([*trained(LINEAR), UPDATE] * 2, None, None),
    "line search": ([(*UPDATE[:2], trained(LINEAR) * 2)], None, None),
    "tensor parallel": (trained(LINEAR, ("c10d::allreduce_", "op", "")), None, None),
    "pipeline": ([*trained(LINEAR), ("c10d::send", "op", "")], None, None),
}


@pytest.mark.parametrize("case", CASES)
def test_samples_and_tokens_are_right_or_unknown(case):
    parts, *counts = CASES[case]
    assert per_step(job(parts)) == tuple(counts)


def test_ranks_add_up_and_the_warm_up_does_not_count():
    growing = job(lambda step: trained(LINEAR) * (2 if step else 1))
    assert per_step(growing, job(trained(LINEAR))) == (24, None)


def test_a_long_run_is_read_in_part_and_further_if_its_batches_vary(monkeypatch):
    monkeypatch.setattr(throughput, "CHEAP_SPANS", 0)
    for parts, read, mean in (
        (trained(LINEAR), throughput.FEW_STEPS, 8),
        (
            lambda step: trained(LINEAR) * (1 + step % 3),
            throughput.FEW_STEPS * throughput.IF_THEY_VARY,
            16,
        ),
    ):
        batches = throughput.batches(throughput.Model(written(job(parts, 200))._dataset))
        assert len(batches.numbers) == read
        assert batches.samples.mean() == pytest.approx(mean, rel=0.1)


def test_a_real_job_has_its_throughput_in_the_headline_and_its_evaluations_line_in_diff():
    job = script("""
        import sys, time, torch
        from torch import nn
        model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        def loss(ids): return model(ids).sum()
        def validate():
            loss(torch.ones(64, 6, dtype=torch.long))
            time.sleep(0.05)
        for at, ids in enumerate(torch.utils.data.DataLoader(torch.ones(96, 6).long(), 4)):
            loss(ids).backward()
            if at % 2:
                optimizer.step()
                if sys.argv[1] == "new":
                    with torch.no_grad():
                        model.eval(), validate(), model.train()
    """)
    for name in ("base", "new"):
        cli("run", "-o", name, *job, name)
    metrics = cli_json("why", "new")["metrics"]
    rates = [metrics[f"{n}_per_second"] * metrics["step_time_ms"] for n in ("samples", "tokens")]
    assert rates == pytest.approx([8000, 48_000], rel=0.001)
    assert "tokens/s" in cli("summary", "new").stdout
    view = cli_json("diff", "base", "new")
    assert view["changed"] == [] and view["phases"][0]["name"] == "evaluation"
    assert view["phases"][0]["line"].startswith("in validate")


def test_diff_says_that_accumulation_has_changed():
    base, new = (written(job([*trained(LINEAR) * count, UPDATE])) for count in (1, 3))
    said = cli("diff", base.path, new.path).stdout
    assert "Gradient accumulation went from 1 to 3 micro-batches a step." in said
