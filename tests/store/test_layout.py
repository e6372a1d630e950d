import json
import shutil

import pyarrow.dataset
import pytest
from hypothesis import given
from hypothesis import strategies as st

import collector
from collector.store.layout import safe_name
from tests.support import fates, names


@given(st.text() | st.sampled_from([".", "..", "-rf", "a" * 999, "é" * 999]), st.text())
def test_a_name_becomes_one_short_component_of_its_own(name, other):
    safe = safe_name(name)
    assert "/" not in safe and "\0" not in safe and safe[0] not in ".-"
    assert len(safe.encode()) <= 120
    assert (safe == safe_name(other)) == (name == other)


def test_a_runs_name_leads_nowhere_else(service):
    for name in ("../out", "/tmp/out", ".."):
        collector.connect(service.address, run=name).close()
    assert sorted(collector.open_run(path).name for path in service.output.glob("[!.]*")) == [
        "..",
        "../out",
        "/tmp/out",
    ]


def test_a_later_client_adds_a_part_and_overwrites_nothing(service):
    files = {}
    for name in ("first", "second"):
        service.run_job(f"with collector.span({name!r}): pass")
        run = service.closed_run()
        assert all(path.read_bytes() == data for path, data in files.items())
        files = {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}
    assert names(run) == ["first", "second"]
    assert len(list(run.path.glob("parts/*"))) == 2


def test_sealed_files_open_without_the_collector(record):
    run = record(lambda client: client.add_spans("k", range(1_000_000), 3))
    files = list(run.path.glob("parts/*/tables/spans/*.parquet"))
    assert len(files) > 1 and not list(run.path.rglob("*.log"))
    assert pyarrow.dataset.dataset(files).to_table()["duration_ns"].to_numpy().sum() == 3_000_000


def test_a_damaged_file_is_named_and_the_rest_is_read(record, tmp_path):
    shutil.copytree(record(lambda client: client.add_spans("k", [1], [1])).path, "copy")
    next(tmp_path.rglob("labels/*.parquet")).write_bytes(b"junk")
    run = collector.open_run("copy")
    assert (names(run), fates(run.spans)) == (["<unknown>"], (1, 0, 0))
    assert "cannot be read" in run.warnings[0]


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(collector.InputError, match="Upgrade op-collector"):
        collector.open_run(tmp_path)
