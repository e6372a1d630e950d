import contextlib
import itertools
import tracemalloc
from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from collector.analysis.data import intervals, shelf, spill

PAIRS = st.lists(st.tuples(st.integers(0, 60), st.integers(0, 20)), min_size=1, max_size=8)
PIECES, SIZES = st.lists(PAIRS, max_size=4), st.integers(1, 5)


@contextlib.contextmanager
def union_of(pieces, size, room_bytes):
    """With stretches and spilled pieces of that size."""
    with (
        mock.patch.multiple(intervals, STRETCH_INTERVALS=size, STRIDE=1),
        mock.patch.multiple(shelf, MEMORY_BYTES=room_bytes, PIECE_INTERVALS=size, STRIDE=1),
        mock.patch.multiple(spill, MEMORY_BYTES=0),
    ):
        union = intervals.Union(shelf=shelf.Shelf())
        for piece in pieces:
            union.add(*np.array(piece).T)
        yield union


def instants_of(pairs):
    return {at for start, length in pairs for at in range(start, start + length)}


@given(PIECES, PAIRS, SIZES, st.integers(0, 300))
def test_a_union_covers_what_counting_each_instant_does(pieces, windows, size, room_bytes):
    instants = instants_of(itertools.chain(*pieces))
    low, length = np.array(windows).T
    with union_of(pieces, size, room_bytes) as union:
        found = union.within(low, low + length).tolist()
        start, end = union.intervals()
        assert union.length() == len(instants)
    assert found == [len(instants & instants_of([each])) for each in windows]
    assert instants_of(zip(start, end - start, strict=True)) == instants


@given(PIECES, PAIRS, SIZES, st.integers(0, 300))
def test_around_windows_it_keeps_what_is_in_them_and_what_ends_their_last_gap(
    pieces, windows, size, room_bytes
):
    low, length = np.array(windows).T
    with union_of(pieces, size, room_bytes) as union:
        every_start, _ = union.intervals()
        start, end = union.around(low, low + length).intervals()
    kept = instants_of(zip(start, end - start, strict=True))
    instants = instants_of(itertools.chain(*pieces))
    assert instants & instants_of(windows) <= kept <= instants
    for high in set(low + length) - {at + 1 for at in instants}:
        assert start[start >= high][:1].tolist() == every_start[every_start >= high][:1].tolist()


def test_a_long_union_takes_the_memory_of_a_short_one(monkeypatch):
    monkeypatch.setattr(shelf, "MEMORY_BYTES", 1 << 20)
    count = 100_000

    def peak_bytes(pieces):
        tracemalloc.start()
        union = intervals.Union(shelf=shelf.Shelf())
        for number in range(pieces):
            union.add(10 * (number * count + np.arange(count)), np.full(count, 3))
        low = np.arange(pieces) * 10 * count
        assert union.within(low, low + 10 * count).tolist() == [3 * count] * pieces
        assert union.around(low, low + 100).within(low, low + 100).tolist() == [30] * pieces
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak

    assert peak_bytes(100) < 1.2 * peak_bytes(10)
