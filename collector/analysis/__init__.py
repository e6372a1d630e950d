"""Pure functions from a run to tables. Nothing here imports the service."""

from collector.analysis import tables as tables  # registers them
