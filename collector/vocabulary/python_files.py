"""Whose code a Python file is."""

import functools
import re

from collector.vocabulary.names import OWN_FOLDERS

# Python's own, and that of torch, numpy and the collector.
_MACHINERY = re.compile(
    r"/lib(64)?/python3[.0-9t]*/(?!(site|dist)-packages/)|^<frozen |^<eval_with_key>"
    rf"|/(site|dist)-packages/(torch|numpy|collector)/|/torchinductor_|{OWN_FOLDERS}"
    r"|/collector/(protocol|vocabulary|text)/|^<attrs generated "
)
_INSTALLED = re.compile(r"/(site|dist)-packages/")
# Of multiprocessing, concurrent.futures and joblib's loky, with the function that takes tasks.
_POOL_WORKER = re.compile(
    r"/multiproc\w+/pool\.py:worker$|/(futures/process|loky/process_executor)\.py:_process_worker$"
)


@functools.lru_cache(maxsize=4096)
def is_machinery(file: str) -> bool:
    """Whether its lines are never the answer. The *job's line* is the innermost of the others."""
    return bool(_MACHINERY.search(file))


def is_installed(file: str) -> bool:
    return bool(_INSTALLED.search(file))


def is_a_pools_worker(file: str, function: str) -> bool:
    return bool(_POOL_WORKER.search(f"{file}:{function}"))


OPENERS = ("(", "[", "{")  # a line that ends so goes on in the next
