"""Settings for the processes that are our own. A job or an embedding application keeps its own."""

import atexit
import functools
import gc
import os

# Read once, as each library loads.
_VARIABLES = {
    "ARROW_DEFAULT_MEMORY_POOL": "system",  # Arrow's own keeps some 100 MB that it has freed
    "OPENBLAS_NUM_THREADS": "1",  # its threads would spin on the job's cores
}


@functools.cache
def tune_process() -> None:
    """Call before importing numpy or pyarrow."""
    # Loading libraries and parsing make many objects and few cycles.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    added = _VARIABLES.keys() - os.environ.keys()
    os.environ.update({name: _VARIABLES[name] for name in added})
    import numpy  # noqa: F401
    import pyarrow as pa

    pa.default_memory_pool()
    for name in added:
        del os.environ[name]  # a job must not inherit them
