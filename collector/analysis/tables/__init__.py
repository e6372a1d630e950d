"""The summary tables. Importing a module registers its assemblers. See `docs/tables.md`."""

from collector.analysis.tables import statistics, tasks

__all__ = ["statistics", "tasks"]
