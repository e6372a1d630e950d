from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from collector.analysis.data import intervals

PAIRS = st.lists(st.tuples(st.integers(0, 60), st.integers(0, 20)), min_size=1, max_size=8)


@given(st.lists(PAIRS, max_size=4), PAIRS, st.integers(1, 5))
def test_a_union_covers_what_counting_each_instant_does(pieces, windows, stretch):
    union = intervals.Union()
    for piece in pieces:
        union.add(*np.array(piece).T)
    instants = {at for piece in pieces for start, n in piece for at in range(start, start + n)}
    low, length = np.array(windows).T
    with mock.patch.multiple(intervals, STRETCH_INTERVALS=stretch, _STRIDE=1):
        found = union.within(low, low + length).tolist()
    assert found == [len(instants.intersection(range(at, at + n))) for at, n in windows]
