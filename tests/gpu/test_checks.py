import pytest

from tests.gpu.checks import CHECKS, SkippedError


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_on_the_pretend_device(check):
    try:
        check("pretend")
    except SkippedError as reason:
        pytest.skip(str(reason))
