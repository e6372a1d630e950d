"""The disk limit of one run."""

import contextlib
import shutil
import time
from pathlib import Path

import attrs

_LOOK_INTERVAL_S = 1.0
_MAX_RESERVE_BYTES = 64 << 20


@attrs.frozen(kw_only=True)
class StoreLimits:
    """The settings under [store]: how much disk runs may take, and for how long."""

    max_run_bytes: int = 100 << 30
    min_free_bytes: int = 256 << 20  # left to the job's own checkpoints and logs
    delete_after_s: float | None = None
    delete_above_bytes: int | None = None
    is_temporary: bool = False  # read once and removed, so neither synced nor sealed at its end


class Budget:
    """Counts a run's bytes. The last eighth, up to 64 MiB, is kept for what is essential."""

    def __init__(self, folder: Path, limits: StoreLimits, used_bytes: int) -> None:
        self.used_bytes = used_bytes
        self.limits = limits
        self._folder = folder
        self._disk_bytes = 0  # what `used_bytes` would be with the disk full
        self._looked_at = -_LOOK_INTERVAL_S

    @property
    def reserve_bytes(self) -> int:
        return min(self.limits.max_run_bytes // 8, _MAX_RESERVE_BYTES)

    def refusal(self, size_bytes: int, *, essential: bool = False) -> str | None:
        """Why `size_bytes` more do not fit, or None if they do."""
        limits, wanted = self.limits, self.used_bytes + size_bytes
        if wanted > limits.max_run_bytes - (0 if essential else self.reserve_bytes):
            return (
                f"the run reached its disk limit of {limits.max_run_bytes:,} bytes. "
                "Raise max-run-bytes under [store], or capture less."
            )
        if essential:
            return None
        if time.monotonic() - self._looked_at >= _LOOK_INTERVAL_S:
            self._looked_at = time.monotonic()
            with contextlib.suppress(OSError):  # then a write will say what is wrong
                self._disk_bytes = self.used_bytes + shutil.disk_usage(self._folder).free
        if wanted > self._disk_bytes - limits.min_free_bytes:
            return (
                f"the disk would have under {limits.min_free_bytes:,} bytes free. "
                "Make room, or lower min-free-bytes under [store]."
            )
        return None
