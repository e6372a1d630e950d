"""Real libraries, each run healthy and with one flaw. The right answers are model-labelled.

A job prints `steps: N` with its library's own count. The line of its flaw ends with `# cause`.
"""

import linecache
import os
import re
import socket
import sys
from pathlib import Path
from typing import NamedTuple

from tests.support import cli, cli_json

JOBS = Path(__file__).with_name("jobs")
_QUIET = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_DISABLE_TELEMETRY": "1"}


class Case(NamedTuple):
    """`kind` is that of the finding that its flaw must get first."""

    job: str
    kind: str
    ranks: int = 0  # under torchrun
    least_ms: int = 0  # that the finding must give for a step
    is_quick: bool = False  # it needs only torch, and the tests run it too


CASES = (
    Case("trainer_lora.py", "evaluation"),
    Case("llama_attention.py", "attention"),
    Case("lightning_fit.py", "data"),
    Case("accelerate_loop.py", "python"),
    Case("deepspeed_zero.py 2", "checkpoint", ranks=1),
    Case("deepspeed_zero.py 3", "checkpoint", ranks=1),
    Case("parallel.py fsdp2", "slow rank", ranks=2, is_quick=True),
    Case("parallel.py tensor", "slow rank", ranks=2),
    Case("parallel.py pipeline", "waiting", ranks=2, least_ms=280),
    Case("restart.py", "fault", ranks=2),
    Case("joblib_search.py", "python"),
    Case("notebook.py", "slow steps"),
)


class Outcome(NamedTuple):
    steps: int
    librarys_steps: int
    findings: list[dict]


def outcome(case, folder, *, is_flawed):
    """Records the job in that folder."""
    script, *arguments = case.job.split()
    launcher = ["-u", "-m", "torch.distributed.run", f"--nproc-per-node={case.ranks}"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={_free_port()}", "--max-restarts=1"]
    job = [sys.executable, *launcher * bool(case.ranks), JOBS / script, *arguments]
    variables = os.environ | _QUIET | {"FLAW": "1" * is_flawed}
    done = cli("run", "-o", "run", "--", *job, cwd=folder, env=variables)
    assert "a hook failed" not in done.stderr, done.stderr
    return Outcome(
        steps=cli_json("summary", folder / "run")["steps"],
        librarys_steps=int(re.search(r"steps: ([0-9]+)", done.stdout)[1]),
        findings=cli_json("why", folder / "run")["findings"],
    )


def names_the_flaw(case, finding):
    path, _, number = (finding["user_where"] or ":0").rpartition(":")
    path = str(JOBS / case.job) if path == "<dynamic-code>" else path  # as joblib sends a function
    is_placed = linecache.getline(path, int(number)).rstrip().endswith("# cause")
    is_in_a_cell = case.job == "notebook.py" and "# cause" in finding["text"]
    is_as_long = finding["figures"].get("time_ns", 0) >= case.least_ms * 1e6
    return finding["kind"] == case.kind and (is_placed or is_in_a_cell) and is_as_long


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
