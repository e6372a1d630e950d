"""What a process can tell about itself from its environment."""

import contextlib
import functools
import json
import os
import sys
import time
from collections.abc import Mapping
from types import FrameType
from typing import Any

from collector.client.process.interrupts import ignoring
from collector.errors import InputError

RUN_VARIABLE = "COLLECTOR_RUN"
CAPTURE_VARIABLE = "COLLECTOR_CAPTURE"
INVOCATION_VARIABLE = "COLLECTOR_INVOCATION"
COMMAND_VARIABLE = "COLLECTOR_COMMAND"  # what `collector run` has started, as a shell would take it
WARNED_VARIABLE = "COLLECTOR_WARNED"  # the address of which `collector run` has said that it fails

_OUR_MAIN = "); from collector."  # in the code that starts a helper

# Where the start of a process that multiprocessing made can be seen in its stack.
_WORKER_STARTS = {("popen_fork.py", "_launch"), ("spawn.py", "_main"), ("forkserver.py", "main")}

# Set by torchrun, Open MPI, MPICH and Slurm, from the innermost launcher to the outermost.
RANK_VARIABLE = "COLLECTOR_RANK"
_RANK_VARIABLES = (RANK_VARIABLE, "RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
_MEETING_VARIABLES = (
    "TORCHELASTIC_RUN_ID",
    "MASTER_PORT",
    "WORLD_SIZE",
    "TORCHELASTIC_RESTART_COUNT",
)
_MAX_PARENTS = 8
_PARENT, _START_TIME = 1, 19  # places in `_status`
_VISIBLE_DEVICE_VARIABLES = (
    "ASCEND_RT_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
)


def rank(environment: Mapping[str, str] | None = None) -> int:
    """By this process's environment, or by another's."""
    for name in _RANK_VARIABLES:
        value = (os.environ if environment is None else environment).get(name, "")
        if value.isdecimal() and len(value) <= 10 and int(value) < 2**31:
            return int(value)
    return 0


def is_under_run() -> bool:
    return CAPTURE_VARIABLE in os.environ


def is_our_tool() -> bool:
    """Whether this process is a command or a helper of collector's, and no part of a job."""
    words = sys.orig_argv[1:4]
    return any(os.path.basename(each) == "collector" or _OUR_MAIN in each for each in words)


def run_name() -> str:
    return os.environ.get(RUN_VARIABLE) or _own_run_name()


@functools.cache  # so that a forked child joins its parent's run
def _own_run_name() -> str:
    script = os.path.splitext(os.path.basename(sys.argv[0] if sys.argv else ""))[0]
    stem = script if script[:1].isalnum() else "python"
    return slurm_run_name(stem) or f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"


def slurm_job() -> str:
    return os.environ.get("SLURM_JOB_ID", "")[:64]


def slurm_run_name(stem: str) -> str | None:
    """For one of the several tasks of an `srun`: a name that all of them arrive at."""
    step = os.environ.get("SLURM_STEP_ID")
    is_one_of_several = os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1"
    return f"{stem}-{slurm_job()}.{step}" if slurm_job() and step and is_one_of_several else None


def _place_in_slurm() -> dict[str, str]:
    """What the tasks of one `srun` have in common, and no others. Empty outside Slurm."""
    if not slurm_job():
        return {}
    step = os.environ.get("SLURM_STEP_ID", "")[:32]
    return {
        "slurm_step": f"{slurm_job()}.{step}" if step else slurm_job(),
        "requeues": os.environ.get("SLURM_RESTART_COUNT", "0")[:32],
    }


def new_invocation() -> dict[str, str]:
    """What tells one `collector run` from the others that add to a run."""
    return {"id": os.urandom(8).hex(), **_place_in_slurm()}


def invocation() -> str:
    """How this process was started, as the JSON of `vocabulary/invocations.py`."""
    told: dict[str, Any] = dict(_place_in_slurm())
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        told = dict(json.loads(os.environ.get(INVOCATION_VARIABLE, "")[:256]))
    job, port, size, restarts = (os.environ.get(name, "")[:40] for name in _MEETING_VARIABLES)
    own = {
        "since_ns": time.time_ns(),
        "parents": _parents(os.getpid()),
        "rendezvous": port and f"{job}:{port}",
        "world_size": size,
        "restarts": restarts,
        **(_place_under_torchrun() if restarts else {}),
    }
    return json.dumps(told | {name: value for name, value in own.items() if value})


def _status(pid: int) -> list[bytes]:
    """The fields of `/proc/PID/stat` that follow the process's name."""
    with open(f"/proc/{pid}/stat", "rb") as stat:
        return stat.read().rpartition(b")")[2].split()


def _parents(pid: int) -> list[int]:
    """The pids of a process's ancestors, the nearest first."""
    parents: list[int] = []
    with ignoring(OSError, ValueError, IndexError):
        while len(parents) < _MAX_PARENTS and (pid := int(_status(pid)[_PARENT])):
            parents.append(pid)
    return parents


def _place_under_torchrun() -> dict[str, object]:
    """torchrun gives each worker a session of its own, which the worker's children inherit."""
    worker = os.getsid(0)
    with ignoring(OSError, ValueError, IndexError), open(f"/proc/{worker}/environ", "rb") as file:
        if b"TORCHELASTIC_RESTART_COUNT=" in file.read():
            agent = int(_status(worker)[_PARENT])
            return {"worker": worker, "agent": f"{agent}.{int(_status(agent)[_START_TIME])}"}
    return {}


def is_worker() -> bool:
    """Whether multiprocessing started this process. It may still be starting."""
    process = sys.modules.get("multiprocessing.process")
    if process is None or process.parent_process() is not None:
        return process is not None
    stack_frame: FrameType | None = sys._getframe()
    while stack_frame is not None:
        folder, file = os.path.split(stack_frame.f_code.co_filename)
        if (
            folder.endswith("multiprocessing")
            and (file, stack_frame.f_code.co_name) in _WORKER_STARTS
        ):
            return True
        stack_frame = stack_frame.f_back
    return False


def capture() -> dict[str, Any]:
    """The capture options that `collector run` passed down."""
    try:
        return dict(json.loads(os.environ.get(CAPTURE_VARIABLE) or "{}"))
    except (ValueError, TypeError):
        raise InputError(f"${CAPTURE_VARIABLE} is not a JSON object. Unset it.") from None


def physical_device(logical: int) -> str:
    """The machine's name for a device, which the process knows by its place in a visible list."""
    for name in _VISIBLE_DEVICE_VARIABLES:
        visible = [each.strip() for each in os.environ.get(name, "").split(",") if each.strip()]
        if logical < len(visible):
            return visible[logical]
    return str(logical)


def epoch_offset_ns() -> int:
    """What to add to the monotonic clock to get the time since the epoch."""
    samples = [(time.monotonic_ns(), time.time_ns(), time.monotonic_ns()) for _ in range(5)]
    before, now, after = min(samples, key=lambda sample: sample[2] - sample[0])
    return now - (before + after) // 2
