import pytest

from tests.gpu.checks import CHECKS


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_on_the_pretend_device(check):
    check("pretend")
