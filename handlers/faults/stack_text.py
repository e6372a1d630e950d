"""Reads what faulthandler wrote in a client's file of stacks."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

import attrs
import msgspec

from collector.vocabulary.frameworks import RUNS_BACKWARD, is_between_cells
from collector.vocabulary.names import DATA_WORKER, OWN_FOLDERS

MAX_FRAMES = 60
_FATAL = {"Segmentation fault": "SIGSEGV", "Aborted": "SIGABRT", "Bus error": "SIGBUS"}
_FATAL |= {"Floating point exception": "SIGFPE", "Floating-point exception": "SIGFPE"}
_FATAL |= {"Illegal instruction": "SIGILL"}
_THREAD = re.compile(r"^(Current thread|Thread) 0x([0-9a-f]{1,16}).*\n((?:  .*\n)*)", re.MULTILINE)
_FRAME = re.compile(r'  File "(.*)", line ([0-9]+) in (.*)')
_OURS = re.compile(OWN_FOLDERS)
# joblib and Dask poll for their results, whether threads or processes work them out.
_GATHERS = r"/joblib/parallel\.py:\d+ in _?retrieve$|/dask/local\.py:\d+ in queue_get$"
# Frames in which a thread waits for work that it has given to other threads.
_WAITS_FOR_THREADS = re.compile(
    r"/threading\.py:\d+ in (join|_shutdown)$|/concurrent/futures/_base\.py:"
    r"|/multiprocessing/pool\.py:|/queue\.py:\d+ in join$"
    rf"| in ([\w.<>]+\.)?({'|'.join(RUNS_BACKWARD)})$"
    r"|/asyncio/base_events\.py:\d+ in _run_once$"
    f"|{_GATHERS}"
)
_WAITS_FOR_PROCESSES = re.compile(
    r"/multiprocessing/(pool\.py:|(process|spawn)\.py:\d+ in join$)|/concurrent/futures/_base\.py:"
    rf"|/subprocess\.py:\d+ in (wait|communicate)$|{_GATHERS}"
)
_WAITS_FOR_A_MESSAGE = re.compile(r"/multiprocessing/(queues|connection|synchronize)\.py:")
_SERVES_A_POOL = re.compile(
    r"/multiprocessing/pool\.py:\d+ in worker$| in _process_worker$"
    r"|/concurrent/futures/thread\.py:\d+ in _worker$|/anyio/_backends/.* in run$"
)
_WAITS_ON_A_CONDITION = re.compile(r"/threading\.py:\d+ in wait$")
# The inner ends of the stacks of idle servers and workers, a frame on each line.
_SELECTS = r"\n.*/selectors\.py:\d+ in select"
_IDLE_ENDS = (
    r"/socket\.py:\d+ in accept",
    rf"/socketserver\.py:\d+ in (serve_forever|handle_request){_SELECTS}",
    # uvloop has no frames, so its loop ends in the one that started it.
    r"/(uvicorn|hypercorn|sanic|tornado|aiohttp)/.*(\n(?=.*/(asyncio|uvloop)/).*)+"
    rf"(in _run_once{_SELECTS}|in run)",
    r"/grpc/_server\.py:\d+ in wait_for_termination(\n.*)*",
    r"/gradio/blocks\.py:\d+ in block_thread",
    r"/waitress/wasyncore\.py:\d+ in poll2?",
    r"/gunicorn/workers/sync\.py:\d+ in wait",
    r"(/pool\.py:\d+ in worker| in _process_worker)\n.*/queues\.py:\d+ in get(\n.*)*",
)
_IDLES = re.compile(rf"({'|'.join(_IDLE_ENDS)})\Z")
_STARTS_A_CHILD = re.compile(r"/multiprocessing/process\.py:\d+ in _bootstrap$")
_WAITS_FOR_WORK = re.compile(r"/multiprocessing/queues\.py:\d+ in get$")


@attrs.frozen
class Signs:
    """What a client tells of work that leaves no span."""

    busy_threads: tuple[int, ...] = ()  # those that compute in Python
    unrecorded: int = 0  # it goes up while operators run outside the chosen steps
    is_exiting: bool = False
    waiting_for_children: tuple[int, ...] = ()  # the threads that are in `waitpid`
    has_busy_children: bool = False
    # Whom a thread waits for, by its id, where that is known: other threads' ids, or a pid.
    joined_threads: dict[int, tuple[int, ...]] = attrs.Factory(dict)
    awaited_children: dict[int, int] = attrs.Factory(dict)


def is_whole(text: str) -> bool:
    """False while the client is writing it."""
    return "\nEnd\n" in text


def signs(text: str) -> Signs:
    found = Signs()
    if line := re.search(r"^Work (.*)", text, re.MULTILINE):
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            found = msgspec.json.decode(line[1], type=Signs)
    if re.search(r"^Timeout\b", text, re.MULTILINE):  # no Python code has run since they were told
        return attrs.evolve(found, busy_threads=(), joined_threads={}, awaited_children={})
    return found


def waits_for_threads(frames: list[str]) -> bool:
    innermost = frames[-3:]
    return any(map(_WAITS_FOR_THREADS.search, innermost))


def waits_for_processes(frames: list[str]) -> bool:
    innermost = frames[-4:]
    if any(map(_WAITS_FOR_A_MESSAGE.search, frames[-2:])):
        # A data loader's wait is for its own workers, whatever other children do.
        return not any("/torch/utils/data/" in each for each in frames[-8:])
    return any(map(_WAITS_FOR_PROCESSES.search, innermost))


def waits_for_anybody(frames: list[str]) -> bool:
    """Whether it waits for the work of other threads or processes."""
    return waits_for_threads(frames) or waits_for_processes(frames) or waits_on_a_condition(frames)


def is_in_a_collective(frames: list[str]) -> bool:
    return any("/torch/distributed/" in each for each in frames[-1:])


def serves_a_pool(frames: list[str]) -> bool:
    """Such a thread or process works only on tasks that it is handed."""
    return any(map(_SERVES_A_POOL.search, frames))


def waits_for_a_cell(frames: list[str]) -> bool:
    """Of a notebook's kernel. A stack that is cut short may have lost the cell's frames."""
    files = [each.rpartition(":")[0] for each in frames]
    return is_between_cells(files) and len(frames) < MAX_FRAMES


def is_idle(frames: list[str]) -> bool:
    """Whether a server waits for a request, or a pool's worker for a task."""
    return bool(_IDLES.search("\n".join(frames)))


def waits_on_a_condition(frames: list[str]) -> bool:
    """As on a queue or an event. That does not say whom the wait is for."""
    return any(map(_WAITS_ON_A_CONDITION.search, frames[-1:]))


def was_terminated(text: str) -> bool:
    """A pool's worker writes its stack at SIGTERM, under this heading."""
    return bool(re.search(r"^Stack \(most recent call first\)", text, re.MULTILINE))


def fatal_signal(text: str) -> str | None:
    found = re.search(r"^Fatal Python error: (.*)", text, re.MULTILINE)
    return _FATAL.get(found[1]) if found else None


def stacks(text: str) -> list[dict[str, Any]]:
    """The newest stack of each of the job's own threads, with its innermost frame last."""
    names: dict[str, Any] = {}
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        names = dict(json.loads(text.partition("\n")[0].removeprefix("Threads ")))
    newest = re.split(r"^(?:Fatal Python error|Timeout)\b.*\n", text, flags=re.MULTILINE)[-1]
    found = []
    for heading, ident, lines in _THREAD.findall(newest)[:256]:
        frames = _FRAME.findall(lines)
        # The collector's threads have only its frames above those of `threading`.
        own = [f"{file}:{line} in {name}" for file, line, name in frames if not _OURS.search(file)]
        started = [file for file, _, _ in frames if not file.endswith("/threading.py")]
        if own and not (started and _OURS.search(started[-1])):
            known = names.get(str(int(ident, 16)))
            thread, name = known if isinstance(known, list) and len(known) == 2 else (None, None)
            found.append({"thread": thread, "name": name, "frames": _innermost_last(own)})
            if heading == "Current thread" and fatal_signal(text):
                found[-1]["has_crashed"] = True
    return found[::-1]


def _innermost_last(frames: list[str]) -> list[str]:
    """Of a deep stack it keeps both ends: the job's own line may be far outside."""
    if len(frames) > MAX_FRAMES:
        frames = frames[: MAX_FRAMES * 3 // 4] + frames[-MAX_FRAMES // 4 :]
    return frames[::-1]


def busy_worker(text: str, pid: int) -> Iterator[dict[str, Any]]:
    """A data loader's worker, unless it waits for work. A fork's inherited frames are left out."""
    for stack in stacks(text):
        frames = stack["frames"]
        loops = [at for at, frame in enumerate(frames) if frame.endswith(" in _worker_loop")]
        own = frames[loops[-1] + 1 :] if loops else frames
        is_main = loops or stack["thread"] == pid
        if is_main and own and "/multiprocessing/queues.py:" not in own[0]:
            yield stack | {"name": f"{DATA_WORKER} (pid {pid})", "frames": own}


def child(text: str, pid: int) -> Iterator[dict[str, Any]]:
    """A child, unless it waits for work. What `multiprocessing`'s has inherited is left out."""
    for stack in stacks(text):
        frames = stack["frames"]
        starts = [at for at, frame in enumerate(frames) if _STARTS_A_CHILD.search(frame)]
        own = frames[starts[-1] :] if starts else frames * (stack["thread"] == pid)
        if own and not any(map(_WAITS_FOR_WORK.search, own)):
            yield stack | {"name": f"its child (pid {pid})", "frames": own, "child": pid}
