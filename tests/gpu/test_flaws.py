"""The code of the pairs, which need a GPU to show their flaws."""

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from collector.analysis.findings.finding import Finding
from tests.gpu import flaws
from tests.gpu.checks import judged_pair


@pytest.mark.parametrize("name", flaws.FLAWS)
def test_each_job_trains_at_a_tiny_size_with_and_without_its_fix(name):
    precision = torch.get_float32_matmul_precision()
    updates = []
    hook = register_optimizer_step_post_hook(lambda *_: updates.append(1))
    try:
        for is_fixed in (False, True):
            flaws.step_ms(name, flaws.Setup("cpu", is_fixed), steps=2, warm_up=1)
    finally:
        hook.remove()
        torch.set_float32_matmul_precision(precision)
    assert len(updates) == 4


def test_the_chain_computes_what_its_fix_does():
    x = torch.linspace(-20, 20, 99)
    torch.testing.assert_close(flaws.MishByHand()(x), torch.nn.Mish()(x))


def test_a_pair_fails_unless_its_finding_is_there_before_and_gone_after():
    flaw = flaws.FLAWS["a_pageable_copy"]
    finding = Finding(kind="copy", cause="pageable", text="", saving=(0.3, 0.5), user_where="a:1")
    assert "predicted 30-50%, measured 40%: 50.0 to" in judged_pair(flaw, [finding], [], 50, 30)
    assert "OUTSIDE" in judged_pair(flaw, [finding], [], 50, 45)
    for before, after in (([], []), ([finding], [finding])):
        with pytest.raises(AssertionError):
            judged_pair(flaw, before, after, 50, 30)
