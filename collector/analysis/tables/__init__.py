"""The summary tables. Importing a module registers its assemblers. See `docs/tables.md`."""

from collector.analysis.tables import (
    breakdown,
    fusions,
    memory,
    slowest,
    statistics,
    step_trace,
    tasks,
)

__all__ = ["breakdown", "fusions", "memory", "slowest", "statistics", "step_trace", "tasks"]
