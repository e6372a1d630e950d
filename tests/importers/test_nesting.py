import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from collector.importers.infer.nesting import parents


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 20), st.integers(0, 12)), max_size=15))
def test_a_parent_is_the_latest_span_that_encloses_to_within_a_microsecond(spans):
    spans = sorted(((t, a, a + n) for t, a, n in spans), key=lambda span: (span[1], -span[2]))
    expected = [
        max(
            (
                row
                for row, (on, _, reach) in enumerate(spans[:at])
                if on == track and end <= reach + (start < reach)
            ),
            default=-1,
        )
        for at, (track, start, end) in enumerate(spans)
    ]
    track, start, end = np.array(spans, np.int64).reshape(-1, 3).T
    assert parents(track, start * 1000, end * 1000).tolist() == expected
