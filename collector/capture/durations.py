"""Lengths of time, as people write them."""

import re

_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "": 1, "m": 60, "min": 60, "h": 3600}
_SECONDS["d"] = 86_400


def seconds(value: object) -> float | None:
    """From 30, 500ms, 1.5s, 10m, 2h or 7d. None for anything else."""
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]*)?|\.[0-9]+) *([a-z]*)", str(value).strip())
    return float(match[1]) * _SECONDS[match[2]] if match and match[2] in _SECONDS else None
