import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from collector.importers.infer import nesting
from collector.importers.infer.nesting import parents
from collector.importers.trace import Trace
from collector.vocabulary.labels import Meaning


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


def test_a_trace_of_bare_times_is_nested_in_any_order():
    trace = Trace(path=None)
    times = {"start_ns": np.array([2000, 0]), "duration_ns": np.array([3000, 10_000])}
    trace.extend([Meaning("a", "op")], times | {"label": np.zeros(2, int)})
    nesting.nest(trace)
    assert trace.spans["parent"].tolist() == [1, -1]
    assert trace.spans["self_ns"].tolist() == [3000, 7000]
