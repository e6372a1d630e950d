import pytest

from tests.casebook.cases import HEALTHY_NUMBERS, PLANTED, findings, is_right


@pytest.mark.parametrize("case", [n for n in PLANTED if n.is_quick], ids=lambda case: case.job)
def test_a_finding_names_the_planted_cause(case, tmp_path):
    """The other tests load the machine, and may slow a step for reasons of their own."""
    found = findings(case, tmp_path)
    assert any(is_right(case, [each], is_loaded=True) for each in found), found


@pytest.mark.parametrize("case", [n for n in HEALTHY_NUMBERS if n.is_quick], ids=lambda n: n.job)
def test_sharded_and_unwritten_tensors_raise_no_alarm(case, tmp_path):
    assert findings(case, tmp_path) == []
