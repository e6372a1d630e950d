import contextlib
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import collector
from collector.formats import ascend_dump
from tests.support import cli, cli_json, imported, rows

ARRAYS = [
    np.arange(6, dtype=np.int64).reshape(2, 3),
    np.array([1.5], ml_dtypes.bfloat16),
    np.float32(2),
]


@pytest.fixture
def run(record):
    def work(client):
        for step in range(3):
            with client.step(step):
                client.dump("../my op", ARRAYS[:2], ARRAYS[2])

    shutil.copytree(record(work).path, "run")
    return collector.open_run("run")


def test_ascends_format_gives_the_same_tensors_back(run):
    cli("export", "run", "--to", "ascend-dump", "-o", "out")
    again = imported("out")
    assert [(d["name"], d["step"]) for d in rows(again, "dumps")] == [
        ("../my op", n) for n in range(3)
    ]
    assert "Compared 3 calls" in cli("diff", "run", "out", "--tensors").stdout
    assert [t["checksum"] for t in rows(again, "tensors")] == [
        t["checksum"] for t in rows(run, "tensors")
    ]


def test_a_file_written_from_the_formats_description_is_read_and_a_cut_one_is_named():
    output = bytes([0x08, 1, 0x10, 29, 0x1A, 2, 0x08, 2, 0x30, 8])  # float32, FRACTAL_NZ, (2,)
    given = bytes([0x08, 7, 0x1A, 3, 0x0A, 1, 1, 0x28, 4])  # int32, with a packed shape
    header = b"\x0a\x032.0\x10\x07" + b"\x1a\x0a" + output + b"\x22\x09" + given + b"\x32\x03a/b"
    whole = (
        len(header).to_bytes(8, "little")
        + header
        + np.int32(9).tobytes()
        + np.float32([1, 2]).tobytes()
    )
    Path("in/5").mkdir(parents=True)
    Path("in/5/Add.a_b.1.2.7").write_bytes(whole)
    Path("in/5/Add.cut.1.2.8").write_bytes(whole[:-1])
    run = imported("in")
    assert {k: v.tolist() for k, v in run.load_dump(0).items()} == {
        "input.0": [9],
        "output.0": [1, 2],
    }
    assert "Add.cut.1.2.8 was skipped: its header claims more bytes" in run.warnings[0]
    cli("export", run.path, "--to", "ascend-dump", "-o", "out")
    written = Path("out/rank0/5/Add.a_b.1.2.7").read_bytes()
    assert ascend_dump.decode(written[8:-12]) == ascend_dump.decode(header)


@given(st.binary(max_size=40))
def test_any_header_is_decoded_or_refused(data):
    with contextlib.suppress(ValueError):
        assert all(block.size_bytes >= 0 for block in ascend_dump.decode(data)[2])


def test_a_cut_or_corrupt_dump_is_named_and_the_others_still_load(run):
    cut, flipped, _ = (run.path / dump["path"] for dump in rows(run, "dumps"))
    cut.write_bytes(cut.read_bytes()[:-1])
    flipped.write_bytes(flipped.read_bytes()[:-1] + b"\x7f")
    assert cut.name in cli("dumps", "run").stderr
    said = cli("export", "run", "--to", "npy", "-o", "out", status=3).stderr
    assert cut.name in said and "fails its checksum" in said
    loaded = [np.load(path).tolist() for path in sorted(Path("out").rglob("*.npy"))]
    assert loaded == [[[0, 1, 2], [3, 4, 5]], [1.5], 2]


@pytest.mark.parametrize(
    "header",
    [b"", b'{"a": {"dtype": "U8", "shape": [1099511627776], "data_offsets": [0, 1099511627776]}}'],
)
def test_a_header_that_claims_too_much_is_refused(header):
    Path("x").write_bytes((len(header) or 2**60).to_bytes(8, "little") + header)
    with pytest.raises(collector.InputError, match="claims more bytes"):
        collector.load_dump("x")


def test_dumps_can_be_filtered(run):
    assert len(cli_json("dumps", "run", "--name", "*op", "--steps", "1-2")) == 6
    assert cli_json("dumps", "run", "--bad") == []
