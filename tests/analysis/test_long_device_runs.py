"""A run with more kernels than `why` can look at gets the answers of a short one."""

import pytest

from tests.analysis import launching_run
from tests.analysis.launching_run import KERNEL_NS, PERIOD_NS
from tests.support import cli_json

CALLS, FLOPS_A_CALL = 10_000, 2 * 8**3


@pytest.mark.parametrize("has_steps", [True, False])
@pytest.mark.parametrize("rounds", [3, 150])
def test_idle_time_and_flops_do_not_depend_on_the_runs_length(lasting_service, rounds, has_steps):
    name = f"launching-{rounds}-{has_steps}"
    path = launching_run.record(lasting_service, name, rounds, CALLS, has_steps=has_steps)
    found = cli_json("why", path)

    launches = found["idle"][0]
    idle_share = 1 - KERNEL_NS / PERIOD_NS
    assert launches["text"] == "launches that cannot keep up"
    assert launches["time_ns"] / launches["wall_ns"] == pytest.approx(idle_share, 0.01)
    [finding] = found["findings"]
    judged_ns = (rounds - has_steps) * CALLS * PERIOD_NS  # the first step is warm-up
    assert finding["cost_ns"] == pytest.approx(idle_share * judged_ns, 0.01)
    assert found["hardware"]["tflops"] == pytest.approx(FLOPS_A_CALL / PERIOD_NS / 1000, 0.02)

    is_partly_read = rounds == 150 and not has_steps
    assert any("judged from" in each for each in finding["evidence"]) == is_partly_read
    assert found["hardware"]["is_of_the_start"] == is_partly_read
