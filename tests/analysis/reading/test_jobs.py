"""Which processes are one job, and one attempt of it."""

import json
import subprocess
import sys

import pytest

import collector
from collector.analysis.reading.jobs import jobs
from collector.vocabulary.invocations import parse_invocation
from tests.analysis.made_up import job, written
from tests.support import cli, cli_json, refused, rows, script


def process(pid, rank=0, *, steps=3, command="train.py", facts=(), **told):
    """Processes begin in the order of their pids."""

    def run(client):
        client.record = {"pid": pid, "command": command}
        own = {"id": "a", "since_ns": pid, "parents": [1]} | told
        for name, value in {"invocation": json.dumps(own), **dict(facts)}.items():
            client.add_row("facts", name=name, value=value)
        job(steps=steps)(client)

    return run, rank


def worker(pid, rank, agent, restarts=0, size=2, port=1, **told):
    meeting = {"rendezvous": f"none:{port}", "world_size": str(size), "restarts": str(restarts)}
    return process(pid, rank, **{"agent": agent, "worker": pid} | meeting | told)


def spawned(pid, rank):
    facts = {"started by": "multiprocessing", "groups": json.dumps({"0": [2, rank]})}
    return process(pid, rank, parents=[9], facts=facts)


DATA_WORKER = {"steps": 0, "facts": {"role": "data worker"}}
POOL = {"facts": {"started by": "multiprocessing"}}
SLURM = {"slurm_step": "7.0"}
CASES = {
    "two scripts at once, each with a data worker": (
        [process(2), process(3), *(process(n + 2, parents=[n], **DATA_WORKER) for n in (2, 3))],
        [[[2, 4]], [[3, 5]]],
    ),
    "a script that prepares the data": ([process(2, steps=0), process(3)], [[[2, 3]]]),
    "the same before torchrun": ([process(2, steps=0), worker(3, 0, "a", size=1)], [[[2, 3]]]),
    "a sweep": (
        [process(2, steps=0, command="sweep.py"), process(3, parents=[2]), process(4, parents=[2])],
        [[[2, 3]], [[4]]],
    ),
    "mp.spawn": ([spawned(10, 0), spawned(11, 1)], [[[10, 11]]]),
    "mp.spawn, twice": (
        [process(9, steps=0), spawned(10, 1), spawned(11, 0), spawned(20, 1), spawned(21, 0)],
        [[[9, 10, 11]], [[20, 21]]],
    ),
    "a trainer that runs mp.spawn": (
        [process(9), spawned(10, 1), spawned(20, 0)],
        [[[9]], [[10, 20]]],
    ),
    "forks that each train, one with a data worker": (
        [
            *(process(n, parents=[9], **POOL) for n in (10, 11)),
            process(12, parents=[10, 9], **DATA_WORKER),
        ],
        [[[10, 12]], [[11]]],
    ),
    "a trainer that runs another": (
        [process(2), process(3, parents=[2], command="x")],
        [[[2]], [[3]]],
    ),
    "torchrun's workers each run a training": (
        [
            *(worker(2 + n, n, "a") for n in (0, 1)),
            *(worker(4 + n, n, "a", worker=2 + n, parents=[2 + n]) for n in (0, 1)),
            *(worker(6 + n, n, "a", restarts=1) for n in (0, 1)),
        ],
        [[[2, 3], [6, 7]], [[4]], [[5]]],
    ),
    "rank 0 starts the others": ([process(2), process(3, 1, parents=[2], command="x")], [[[2, 3]]]),
    "ranks that only their group tells": (
        [process(2 + n, facts={"groups": json.dumps({"0": [2, n]})}) for n in (0, 1)],
        [[[2, 3]]],
    ),
    "srun, twice": (
        [process(2 + n, n % 2, id=str(n), slurm_step=f"7.{n // 2}") for n in range(4)],
        [[[2, 3]], [[4, 5]]],
    ),
    "a requeue": ([process(2, **SLURM), process(3, id="b", requeues="1", **SLURM)], [[[2], [3]]]),
    "one torchrun after another": (
        [worker(2, 0, "a"), worker(3, 1, "a"), worker(4, 1, "b"), worker(5, 0, "b")],
        [[[2, 3]], [[4, 5]]],
    ),
    "two jobs of two hosts at once": (
        [
            worker(2, 0, "a"),
            worker(3, 0, "b", port=2),
            worker(4, 1, "c"),
            worker(5, 1, "d", port=2),
        ],
        [[[2, 4]], [[3, 5]]],
    ),
    "only one host counts the restart": (
        [worker(2, 0, "a"), worker(3, 1, "b"), worker(4, 0, "a"), worker(5, 1, "b", restarts=1)],
        [[[2, 3], [4, 5]]],
    ),
    "a host is replaced": (
        [worker(2, 0, "a"), worker(3, 1, "b"), worker(4, 1, "c"), worker(5, 0, "a", restarts=1)],
        [[[2, 3], [4, 5]]],
    ),
    "a host joins": (
        [worker(2, 0, "a", size=1), worker(3, 1, "b"), worker(4, 0, "a")],
        [[[2], [3, 4]]],
    ),
    "a worker's own helper": (
        [worker(2, 0, "a", size=1), worker(3, 0, "a", size=1, worker=2, steps=0)],
        [[[2, 3]]],
    ),
}


def run_of(processes):
    return written(*(each for each, _ in processes), ranks=[rank for _, rank in processes])


@pytest.mark.parametrize(("processes", "pids"), CASES.values(), ids=CASES)
def test_processes_are_sorted_into_jobs_and_attempts(processes, pids):
    run = run_of(processes)
    by_id = {row["client"]: row["pid"] for row in rows(run, "clients")}
    assert pids == [
        [
            sorted(by_id[client] for client, attempt in each.attempts.items() if attempt == number)
            for number in sorted(set(each.attempts.values()))
        ]
        for each in jobs(run._dataset)
    ]


def test_every_answer_is_of_one_job_and_says_which():
    job_line = script("""
        import collector, sys
        steps, ms = map(int, sys.argv[1:])
        client = collector.connect()
        for step in range(steps):
            client.add_spans("step", [step * ms * 10**6], ms * 10**6, kind="step", step=step)
            client.add_spans("work", [step * ms * 10**6], ms * 10**6, kind="op", step=step)
        assert steps > 10
    """)
    command = " ".join(job_line)
    cli("run", "-o", "r", "--", "sh", "-c", f"{command} 30 10; {command} 8 50; true")
    told = cli_json("why", "r")
    assert (told["job"], told["metrics"]["step_time_ms"], told["findings"]) == (1, 10, [])
    assert "of job 1" in told["scope"] and "8 steps, a fault" in " ".join(told["warnings"])
    other = collector.open_run("r", job=2)
    assert (other.metrics["step_time_ms"], len(rows(other, "steps"))) == (50, 8)
    assert [each.kind for each in other.findings] == ["fault"]
    summary = cli_json("summary", "r", "--job", 2)
    assert (summary["job"], summary["jobs"], summary["steps"]) == (2, 2, 8)
    assert [each["Count"] for each in rows(other, "op_statistic")] == [8]
    assert [
        each["job"] for each in json.loads(cli("faults", "r", "--format", "json", status=1).stdout)
    ] == [2]
    assert "has 2 jobs" in refused("why", "r", "--job", 3)


def test_a_workers_children_know_the_worker_and_its_torchrun():
    tell = "from collector.client.process.identity import invocation; print(invocation())"
    command = ["sh", "-c", 'echo $$; "$0" -c "$1"; true', sys.executable, tell]
    variables = {"TORCHELASTIC_RESTART_COUNT": "0", "MASTER_PORT": "5"}
    pid, text = subprocess.check_output(command, env=variables, start_new_session=True).splitlines()
    told = parse_invocation(text)
    assert (told.worker, told.agent.partition(".")[0]) == (int(pid), str(told.parents[1]))
