from decimal import Decimal
from pathlib import Path

import pytest

from collector import InputError
from tests.support import imported, rows

PLAIN = (
    "Name,Type,Accelerator Core,Start Time(us),Duration(us),Input Shapes,cycles\n"
    'gemm,MatMul,AI_CORE,1715000000000000.123\t,1234.5,"""2,3;3""",7\n'
    "relu,Relu,AI_CORE,1715000000002000.000\t,0.250,N/A,N/A\n"
)
GERMAN = (
    "Name;Type;Accelerator Core;Start Time(us);Duration(us);Input Shapes;cycles\n"
    'gemm;MatMul;AI_CORE;1715000000000000,123;1.234,5;"""2,3;3""";7\n'
    "relu;Relu;AI_CORE;1715000000002000;0,250;N/A;N/A\n"
)
HEADER, BODY = PLAIN.split("\n", 1)
SAVED = {
    "plain": PLAIN.encode(),
    "byte-order mark and Windows line ends": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old Mac line ends": PLAIN.replace("\n", "\r").encode(),
    "UTF-16": PLAIN.encode("utf-16"),
    "semicolons and decimal commas": GERMAN.encode(),
    "thousands": PLAIN.replace("1234.5", '"1,234.5"').encode(),
    "other case": f"{HEADER.upper().replace('CYCLES', 'cycles')}\n{BODY}".encode(),
    "a title and empty rows": f"Run 7,,,\n\n{HEADER}\n,,,,,,\n{BODY}\n\n".encode(),
    "no last line end": PLAIN.rstrip().encode(),
}


def read(data):
    Path("saved.txt").write_bytes(data)
    return imported("saved.txt")


@pytest.mark.parametrize("data", SAVED.values(), ids=SAVED)
def test_however_it_was_saved_it_gives_the_same_table(data):
    run = read(data)
    keys = ("Op Name", "Task Start Time(us)", "Task Duration(us)", "Input Shapes", "cycles")
    assert [[row[key] for key in keys] for row in rows(run, "op_summary")] == [
        ["gemm", Decimal("1715000000000000.123"), 1234.5, "2,3;3", 7],
        ["relu", Decimal("1715000000002000"), 0.25, None, None],
    ]
    assert run.warnings == []


def test_bad_rows_are_counted_and_the_rest_is_kept():
    run = read(f"{PLAIN}add,Add,AI_CORE,soon,1,,\nmul,Mul,AI_CO".encode())
    assert len(rows(run, "op_summary")) == 2
    assert sorted("too few" in each or "no usable time" in each for each in run.warnings) == [1, 1]


@pytest.mark.parametrize(
    ("row", "cause"),
    [('a,A,C,100,"1,234",,', "fraction or thousands"), ("a,A,C,1.715E+15,1,,", "has rounded it")],
)
def test_a_number_that_cannot_be_known_is_refused(row, cause):
    with pytest.raises(InputError, match=cause):
        read(f"{HEADER}\n{row}\n".encode())


def test_slices_are_joined_and_an_older_export_is_passed_over(tmp_path):
    (folder := tmp_path / "out").mkdir()
    for number, line in enumerate(BODY.splitlines()):
        (folder / f"op_summary_slice_{number}_20260102000000.csv").write_text(f"{HEADER}\n{line}\n")
    (folder / "op_summary_20260101000000.csv").write_text(PLAIN)
    run = imported(folder)
    assert len(rows(run, "op_summary")) == 2 and "was skipped" in run.warnings[0]
