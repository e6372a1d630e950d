import json
import os
import subprocess
from pathlib import Path

import collector
from collector.store import seal
from tests.support import COLLECTOR, Service, cli, cli_json, fates, python, refused, rows

JOB = python("with collector.step(), collector.span('a', kind='op'): pass")


def task(rank, job="77", **more):
    own = {"SLURM_JOB_ID": job, "SLURM_PROCID": str(rank), "SLURM_STEP_ID": "0"}
    return os.environ | own | {"SLURM_STEP_NUM_TASKS": "4"} | more


def test_one_line_on_every_node_of_a_slurm_job_gives_one_run_and_a_requeue_adds_to_it():
    command = [*COLLECTOR, "run", "-o", "shared/run", *JOB]
    nodes = [subprocess.Popen(command, env=task(rank)) for rank in range(4)]
    assert [node.wait() for node in nodes] == [0] * 4
    cli(*command[3:], env=task(0, SLURM_RESTART_COUNT="1"))
    assert "exists" in refused(*command[3:], env=task(0, job="78"))
    run = collector.open_run("shared/run")
    assert sorted(client["rank"] for client in rows(run, "clients")) == [0, 0, 1, 2, 3]
    assert (fates(run.spans), run.warnings) == ((10, 0, 0), [])


def test_each_hosts_folder_of_one_job_is_one_source(tmp_path):
    Path("gathered").mkdir()
    for rank in range(2):
        Path(f"host{rank}").mkdir()
        with Service(tmp_path / f"host{rank}") as service:
            for _ in range(2):
                cli("run", "--address", service.address, *JOB, env=task(rank))
            [folder] = service.output.glob("*-77.0")
            service.stop()
        folder.rename(f"gathered/host{rank}")
    whole = cli_json("summary", "gathered")
    assert whole == cli_json("summary", "gathered/host0", "gathered/host1")
    assert (whole["run"], whole["ranks"], whole["spans"]["stored"]) == (folder.name, 2, 8)
    assert collector.open_run("gathered").table("op_statistic")["Rank"].to_pylist() == [0, 1]


def test_another_hosts_part_is_never_recovered_where_locks_are_not_shared(service):
    with collector.connect(service.address, run="run") as client:
        client.flush()
        service.kill()
    [part] = service.output.glob("run/parts/*")
    info = json.loads((part / "part.json").read_text())
    (part / "part.json").write_text(json.dumps(info | {"host": "elsewhere"}))
    service.start()
    assert seal.part_state(part) == "live" and list(part.glob("log/*.log"))
    os.utime(part / "lock", (0, 0))
    assert seal.part_state(part) == "crashed"
