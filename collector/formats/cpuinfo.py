"""What Linux says of the processor."""

import re
import zlib
from pathlib import Path
from typing import NamedTuple

from collector.cache import cache_folder

_FIRST_CORE_CHARS = 8192


class Processor(NamedTuple):
    """Both are empty where they are not told."""

    name: str
    features: frozenset[str]

    @property
    def speeds_file(self) -> Path:
        """Where its measured speeds are kept. Hosts of several kinds may share the folder."""
        key = zlib.crc32(repr((self.name, sorted(self.features))).encode())
        return cache_folder() / f"cpu-{key:08x}.json"


def processor() -> Processor:
    """Raises OSError."""
    with Path("/proc/cpuinfo").open() as file:
        text = file.read(_FIRST_CORE_CHARS)
    # Arm's kernels have other keys than x86's.
    name = re.search(r"^(?:model name|CPU part)\s*: (.+)", text, re.MULTILINE)
    features = re.search(r"^(?:flags|Features)\s*: (.+)", text, re.MULTILINE)
    return Processor(name[1] if name else "", frozenset(features[1].split() if features else ()))
