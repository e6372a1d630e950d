import json
import math
import threading

import ml_dtypes
import numpy as np
import pytest
import safetensors
import trio
import xxhash
from collector.handlers.dump_buffer import statistics as dump_statistics
from collector.handlers.dump_buffer.side_by_side import side_by_side
from collector.handlers.dump_buffer.statistics import Statistics
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

from collector.protocol.packets import Dump, DumpChunk, Tensor
from tests.support import cli_json, fates, rows

GRID = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
LAYOUTS = {
    "strided": GRID[:, ::2, ::-1],
    "transposed": GRID.T,
    "broadcast": np.broadcast_to(np.int16(3), (2, 2)),
    "big-endian": GRID.astype(">f8"),
    "empty": np.zeros((0, 3), np.int64),
    "0-d": np.float16(1.5),
    "bool": GRID > 5,
    "bfloat16": GRID.astype(ml_dtypes.bfloat16).T,
    "complex": (GRID + 1j).astype(np.complex64),
}


def files(run):
    return [run.path / dump["path"] for dump in rows(run, "dumps")]


@pytest.mark.parametrize("array", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout_is_read_back_equal(record, array):
    [path] = files(record(lambda client: client.dump("op", [None, array], array)))
    stored = dict(safetensors.deserialize(path.read_bytes()))
    assert sorted(stored) == ["input.1", "output.0"]
    for tensor in stored.values():
        values = np.frombuffer(tensor["data"], array.dtype.newbyteorder("<"))
        np.testing.assert_array_equal(values.reshape(tensor["shape"]), array)


def test_a_tensor_larger_than_the_staging_buffer_may_be_overwritten_at_once(record):
    array = np.arange(3 * 4_000_001, dtype=np.int32).reshape(3, -1)[:, ::-1]
    expected = array.copy()

    def work(client):
        client.dump("big", [array])
        array[:] = 0

    run = record(work)
    np.testing.assert_array_equal(load_file(files(run)[0])["input.0"], expected)
    assert rows(run, "tensors")[0]["checksum"] == xxhash.xxh3_64_hexdigest(expected.tobytes())


def test_a_dump_is_filed_by_process_device_step_and_call(record, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")

    def work(client):
        with client.step(7):
            client.dump("../../etc/x", [GRID], device=1)
            client.dump("../../etc/x", [GRID], device=1)

    run = record(work, rank=3)
    first, second = cli_json("dumps", run.path)
    shown = [first[key] for key in ("rank", "step", "name", "device", "physical_device", "shape")]
    assert shown == [3, 7, "../../etc/x", "1", "6", [2, 3, 4]]
    assert (first["call"], second["call"], first["mean"]) == (0, 1, 11.5)
    path = files(run)[0].resolve()
    assert path.is_relative_to(run.path)
    assert path.parts[-3:-1] == ("device1", "step7") and path.parts[-4].startswith("rank3-")
    header = json.loads(path.read_bytes()[8 : -GRID.nbytes])
    assert header["__metadata__"]["physical_device"] == "6"


def test_what_is_no_tensor_is_counted_and_the_job_goes_on(record):
    def work(client):
        client.dump("bad", [np.array(["text"])])
        client.dump("good", [1.0])

    assert fates(record(work).dumps) == (1, 0, 1)


def test_a_dump_that_stops_short_is_absent(lasting_service):
    tensors = (Tensor(name="input.0", dtype="uint8", shape=(8,)),)
    with lasting_service.raw_client("short") as client:
        for call, data in enumerate([b"1234", b"12345678", b"12"]):
            client.send(Dump(name="x", call=call, time_ns=0, tensors=tensors))
            client.send(DumpChunk(data=memoryview(data)))
    run = lasting_service.closed_run("short")
    assert fates(run.dumps) == (1, 0, 2)
    assert list(run.path.rglob("*.safetensors")) == files(run)
    assert not list(run.path.rglob("partial/*"))


def measured(array, piece=1 << 30):
    statistics, data = Statistics(array.dtype.name), memoryview(array.tobytes())
    for at in range(0, len(data), piece):
        statistics.update(data[at : at + piece])
    return statistics.result()


@pytest.mark.parametrize("is_compiled", [True, False])
@given(st.lists(st.floats(width=32), max_size=20), st.integers(1, 9), st.integers(1, 800))
def test_statistics_match_numpy_however_the_bytes_are_cut(is_compiled, values, repeats, piece):
    assert dump_statistics.compiled is not None
    array = np.array(values, np.float32).repeat(repeats)
    finite = array[np.isfinite(array)].astype(np.float64)
    with pytest.MonkeyPatch.context() as patch:
        if not is_compiled:
            patch.setattr(dump_statistics, "compiled", None)
        result = measured(array, piece)
    assert (result["nan_count"], result["inf_count"]) == (
        np.isnan(array).sum(),
        np.isinf(array).sum(),
    )
    if len(finite):
        assert (result["min"], result["max"]) == (finite.min(), finite.max())
        assert result["norm"] == pytest.approx(math.hypot(*finite))
        assert result["mean"] == pytest.approx(finite.mean(), abs=1e-6 * abs(finite).max())
    else:
        assert result["mean"] is None


@pytest.mark.parametrize("odd", [-9, 9, 3e38, math.nan, math.inf, -math.inf])
def test_one_odd_value_is_seen_at_any_place_in_a_tensor(odd):
    for place in range(100):
        array = np.ones(100, np.float32)
        array[place] = odd
        finite, result = array[np.isfinite(array)].astype(np.float64), measured(array)
        assert (result["nan_count"], result["inf_count"]) == (math.isnan(odd), math.isinf(odd))
        assert (result["min"], result["max"]) == (finite.min(), finite.max())
        assert result["mean"] == pytest.approx(finite.mean())
        assert result["norm"] == pytest.approx(math.hypot(*finite))


@pytest.mark.parametrize("piece", [8, 1 << 20])
def test_a_mean_is_right_where_the_sum_overflows(piece):
    result = measured(np.array([1.5e308, 1.5e308, 1.5e308, -0.5e308]), piece)
    assert result["mean"] == pytest.approx(1e308)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "bfloat16"])
def test_narrow_floats_are_decoded_as_ml_dtypes_does(name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    every = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    for value in every[:: 1 if dtype.itemsize == 1 else 127]:
        ours, theirs = measured(np.array([value])), measured(np.array([value], np.float32))
        assert ours | {"checksum": ""} == theirs | {"checksum": ""}


def test_device_minus_one_is_the_host_and_a_lower_one_is_refused(record):
    def work(client):
        client.dump("host", [1], device=-1)
        client.dump("nowhere", [1], device=-2)

    run = record(work)
    assert [(dump["name"], dump["device"]) for dump in rows(run, "dumps")] == [("host", None)]
    assert fates(run.dumps) == (1, 0, 1)


@pytest.mark.parametrize("has_threads", [True, False])
def test_work_side_by_side_is_done_once_and_its_error_is_raised(has_threads, monkeypatch):
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    def offered():
        done.append("offered")
        begun.set()
        raise OSError("the disk is full")

    done, begun = [], threading.Event()
    if not has_threads:
        monkeypatch.setattr(trio.lowlevel, "start_thread_soon", refuse)
    with pytest.raises(OSError, match="full"):
        side_by_side(offered, begun.wait if has_threads else lambda: None)
    assert done == ["offered"]
