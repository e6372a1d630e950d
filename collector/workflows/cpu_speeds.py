"""Measures one core's FLOP/s and memory bandwidth, once on each machine and outside any job.

`python -m` of this module prints them. It is a process of its own, as the number of BLAS threads
is fixed when numpy is imported.
"""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from collector.formats.cpuinfo import processor

TIMEOUT_S = 20
_SIDE = 512  # of the matrices that are multiplied
_WORKING_SETS = (384 << 10, 6 << 20, 24 << 20, 96 << 20)  # bytes: in the caches, and beyond them
# The instructions for products of 16-bit numbers, and how many times as fast as float32's they are.
_SPEED_UPS = {
    "bfloat16": {"amx_bf16": 8, "avx512_bf16": 2, "bf16": 2},
    "float16": {"amx_fp16": 8, "avx512_fp16": 2, "asimdhp": 2},
}
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def measure_once() -> None:
    """Not if they cannot be kept, as every job's start would then pay for it."""
    with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
        if not (path := processor().speeds_file).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            _measure_into(path)


def _measure_into(path: Path) -> None:
    unfinished = path.with_suffix(f".{os.getpid()}")
    try:
        with unfinished.open("w") as file:
            subprocess.run(
                [sys.executable, "-P", "-m", __name__],
                env=os.environ | _ONE_THREAD,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.DEVNULL,
                timeout=TIMEOUT_S,
                check=True,
            )
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def _best_ns(work: Callable[[], object], rounds: int) -> int:
    """By the thread's own clock, which a busy machine does not advance."""

    def once() -> int:
        began_ns = time.thread_time_ns()
        work()
        return time.thread_time_ns() - began_ns

    return max(min(once() for _ in range(rounds)), 1)


def _measured() -> dict[str, object]:
    import numpy as np

    def tflops(dtype: str) -> float:
        factor, result = np.ones((2, _SIDE, _SIDE), dtype)
        other = factor.copy()  # a matrix times itself may take half the work
        return 2 * _SIDE**3 / _best_ns(lambda: np.matmul(factor, other, out=result), 12) / 1000

    def gbps(size: int) -> float:
        left, right, result = np.ones((3, size // 12), np.float32)
        rounds = min(2 * _WORKING_SETS[-1] // size + 1, 50)
        return size / _best_ns(lambda: np.add(left, right, out=result), rounds)

    name, features = processor()
    peaks = {each: tflops(each) for each in ("float32", "float64")}
    for dtype, speed_ups in _SPEED_UPS.items():
        if ratios := [ratio for feature, ratio in speed_ups.items() if feature in features]:
            peaks[dtype] = max(ratios) * peaks["float32"]
    return {
        "processor": name,
        "tflops": {dtype: round(each, 5) for dtype, each in peaks.items()},
        "gbps": {size: round(gbps(size), 2) for size in _WORKING_SETS},
    }


if __name__ == "__main__":
    print(json.dumps(_measured()))
