import pytest

from tests.soak.rounds import FAULTS, play


@pytest.mark.parametrize("faults", [*([fault] for fault in FAULTS), FAULTS[::-1]], ids="+".join)
def test_the_books_balance_after(faults, tmp_path):
    outcome = play(0, tmp_path, faults)
    assert outcome["stored"] and outcome["filtered"]
