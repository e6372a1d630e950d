import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from collector.store import log

RECORDS = [b"".join(log.encode([("t", pa.record_batch({"n": [n]}))], None)) for n in range(3)]
WHOLE = b"".join(RECORDS)


def numbers(data):
    contents = log.decode(pa.py_buffer(data))
    return contents.tables["t"]["n"].to_pylist() if contents.tables else []


@given(st.integers(0, len(WHOLE)), st.binary(max_size=40))
def test_a_torn_tail_costs_only_the_tail(cut, garbage):
    data = WHOLE[:cut] + garbage
    whole = sum(data.startswith(b"".join(RECORDS[: n + 1])) for n in range(3))
    assert numbers(data) == list(range(whole))


@given(st.integers(0, len(WHOLE) - 1), st.integers(0, 7))
def test_a_flipped_bit_is_never_read_as_data_and_costs_one_record(at, bit):
    data = bytearray(WHOLE)
    data[at] ^= 1 << bit
    assert numbers(bytes(data)) == [n for n in range(3) if n != at // len(RECORDS[0])]
