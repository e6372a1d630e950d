"""What the service cannot store is counted, and ends no connection."""

import os
import shutil

import numpy as np
import pytest

import collector
from collector.protocol.packets import (
    Dump,
    DumpChunk,
    Flush,
    Flushed,
    Label,
    Labels,
    Rows,
    Spans,
    Tensor,
)
from collector.store import layout, part
from collector.store.budget import StoreLimits
from tests.support import cli, fates, python, rows


def test_what_a_newer_client_sends_costs_no_more_than_itself(service):
    ones = np.ones(2, np.int64)
    tensor = Tensor(name="input.0", dtype="float2", shape=(1,))
    with service.raw_client() as client:
        for packet in (
            Rows(table="future", columns={"a": [1, 2, 3]}),
            Rows(table="facts", columns={"name": ["a", "b"], "mood": [1, 2]}),
            Dump(name="x", call=0, time_ns=0, tensors=(tensor,)),
            DumpChunk(data=memoryview(b"1")),
            Labels(labels=(Label(id=1, name="new", kind="quantum"),)),
            Spans(label=ones.astype(np.int32), start_ns=ones, duration_ns=ones),
            Flush(),
        ):
            client.send(packet)
        assert fates(client.expect(Flushed, 60).spans) == (2, 0, 0)
    run = service.closed_run()
    assert [(span["name"], span["kind"]) for span in rows(run)] == [("new", "range")] * 2
    assert [fact["name"] for fact in rows(run, "facts")] == ["a", "b"]
    assert (rows(run, "clients")[0]["rows_dropped"], fates(run.dumps)) == (3, (0, 0, 1))
    said = " ".join(run.warnings)
    for text in ("'future'", "'mood' was dropped from 2 rows", "'float2'", "'quantum'"):
        assert text in said


def test_rows_that_are_owed_past_the_limit_are_counted(tmp_path):
    layout.create_run(tmp_path / "r", "r")
    writer = part.Part(tmp_path / "r", StoreLimits(max_run_bytes=1 << 30, min_free_bytes=0), None)
    megabyte = writer.batch("facts", {"value": ["x" * (1 << 20)]})
    for _ in range(20):  # as on a full disk, where no commit succeeds in between
        writer.owe("facts", megabyte)
    writer.close()
    run = collector.open_run("r")
    assert len(run.table("facts")) == 16
    assert "4 rows of the table 'facts' were dropped" in run.warnings[0]


def test_a_run_that_is_deleted_under_the_service_leaves_its_counts(service):
    with collector.connect(service.address, run="run") as client:
        client.add_spans("k", [1, 2], 1)
        client.flush()
        shutil.rmtree(service.output / "run")
        client.add_spans("k", [3], 1)
        with pytest.raises(collector.ServiceError, match="deleted"):
            client.flush()
    run = service.closed_run()
    assert fates(run.spans) == (0, 0, 3) and "was deleted" in " ".join(run.warnings)
    assert service.status()["totals"]["spans_dropped"] == 3


@pytest.mark.parametrize(
    ("second", "is_separate"),
    [
        ({"SLURM_STEP_ID": "1"}, True),
        ({}, True),
        ({"SLURM_PROCID": "1"}, False),
        ({"SLURM_RESTART_COUNT": "1"}, False),
    ],
    ids=["another srun", "the same step again", "another task", "a requeue"],
)
def test_a_second_launch_in_one_allocation_joins_and_readers_say_so(second, is_separate):
    first = os.environ | {"SLURM_JOB_ID": "5", "SLURM_STEP_ID": "0", "SLURM_PROCID": "0"}
    for environment in (first, first | second):
        cli("run", "-o", "r", *python("with collector.span('a'): pass"), env=environment)
    assert fates(collector.open_run("r").spans) == (2, 0, 0)
    said = cli("summary", "r", "--table", "api_statistic").stderr
    assert ("2 separate launches" in said) == is_separate
