"""A kernel's launch configuration: its grid, its block and its registers.

It is kept in the `details` of the kernel's label, as {"grid": [8, 1, 1], "block": [128, 1, 1],
"registers": 32}. Labels repeat, so it costs a span nothing.
"""

import json
from collections.abc import Hashable
from typing import Any, NamedTuple

MAX_CONFIGS = 20_000  # of one process. Grids that never repeat must not use up its labels


class LaunchConfig(NamedTuple):
    """What is not known is None. `registers` are those of one thread."""

    grid: list[int] | None = None
    block: list[int] | None = None
    registers: int | None = None

    @classmethod
    def of(cls, grid: Any, block: Any, registers: Any) -> "LaunchConfig":
        """From whatever a file has in their places."""
        return cls(_sizes(grid), _sizes(block), _count(registers))

    @classmethod
    def parse(cls, details: str | None) -> "LaunchConfig":
        try:
            return cls.of(*map(json.loads(details or "{}").get, cls._fields))
        except (ValueError, AttributeError, RecursionError):
            return cls()

    @property
    def details(self) -> str:
        known = {name: each for name, each in self._asdict().items() if each}
        return json.dumps(known) if known else ""


class LaunchConfigs:
    """Gives `details` for the first MAX_CONFIGS pairs of a kernel and a configuration."""

    def __init__(self) -> None:
        self._known: dict[Hashable, str] = {}

    def details(self, kernel: Hashable, grid: Any, block: Any, registers: Any) -> str:
        key = kernel, repr((grid, block, registers))
        if key not in self._known and len(self._known) < MAX_CONFIGS:
            self._known[key] = LaunchConfig.of(grid, block, registers).details
        return self._known.get(key, "")


def _count(value: Any) -> int | None:
    """A tool that has saved a trace again may have made `32.0` or `"32"` of it."""
    text = str(value).removesuffix(".0")
    return int(text) or None if text.isascii() and text.isdecimal() and len(text) < 12 else None


def _sizes(value: Any) -> list[int] | None:
    counts = [_count(each) or 0 for each in value[:3]] if isinstance(value, list | tuple) else []
    return counts if counts and all(counts) else None
