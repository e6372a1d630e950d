"""Arrow's allocator, in the processes that are our own."""

import os

_VARIABLE = "ARROW_DEFAULT_MEMORY_POOL"


def use_system_allocator() -> None:
    """Call before importing pyarrow, whose default keeps some 100 MB that it has freed."""
    if _VARIABLE not in os.environ:
        os.environ[_VARIABLE] = "system"
        import pyarrow as pa

        pa.default_memory_pool()
        del os.environ[_VARIABLE]  # a job must not inherit it
