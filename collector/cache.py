"""The folder for what is made once on a machine: compiled libraries, and its CPU's speeds."""

import os
from pathlib import Path

CACHE_VARIABLE = "COLLECTOR_CACHE"


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "collector")
    return Path(os.environ.get(CACHE_VARIABLE) or default).absolute()
