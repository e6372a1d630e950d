import time

import numpy as np
import pytest

import collector
from tests.support import fates, names, rows


def test_a_batch_larger_than_a_packet_is_stored_in_order(record):
    start = np.arange(200_000)
    run = record(lambda client: client.add_spans("k", start, start % 7, device=2))
    table = run.table("spans")
    assert fates(run.spans) == (200_000, 0, 0)
    assert (table["duration_ns"].to_numpy() == start % 7).all()
    assert table["device"].unique().to_pylist() == [2]


def test_spans_take_the_step_and_the_parent_that_they_are_added_in(record):
    def work(client):
        with client.step(5):
            client.add_spans("k", [1], [1])

    step, kernel = sorted(rows(record(work)), key=lambda span: span["kind"] == "kernel")
    assert (kernel["step"], kernel["parent"]) == (5, step["id"])


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        ((["a"], [1, 2], [1, 2]), {}, "1 values for 2 spans"),
        (("a", [1, 2], [1, 2, 3]), {}, "duration_ns has shape"),
        (("a", [1], [-1]), {}, "from 0 up"),
        (("a", [np.nan], [1]), {}, "whole numbers"),
        (("a", [1], [1]), {"kind": "kernal"}, "Did you mean 'kernel'"),
    ],
)
def test_wrong_arguments_are_refused_even_without_a_service(arguments, options, cause):
    client = collector.connect("unix:absent.sock")
    with client, pytest.raises(collector.InputError, match=cause):
        client.add_spans(*arguments, **options)


def test_the_launch_count_is_one_for_timed_and_added_operators(record):
    def work(client):
        for number in range(5):
            with client.span(f"timed {number}", kind="op"):
                pass
            client.add_spans(f"added {number}", [time.monotonic_ns()], 1, kind="op")

    assert names(record(work, launch_count=3)) == ["timed 0", "added 0", "timed 1"]
