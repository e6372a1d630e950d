"""How many bytes are live and reserved on one device, from record to record."""

import numpy as np

from collector.vocabulary.allocations import Event
from collector.vocabulary.kinds import NONE

from .live_set import NEVER, Array, Changes


class Level:
    """One device's totals. After `begin`, its methods take rows of that batch, in order."""

    def __init__(self, device: int) -> None:
        self._device = device
        self._live: Array = np.zeros(1, np.int64)  # after each record
        self._reserved_at: Array = np.zeros(1, np.int64)
        self._reserved: Array = np.full(1, NONE)
        self._highest, self._seen = 0, 0  # since `restart`, and up to which row

    def begin(self, records: Array, changes: Changes) -> None:
        self.highest(len(self._live) - 1)
        sizes = np.where(changes.blocks["device"] == self._device, changes.blocks["size_bytes"], 0)
        is_new, is_gone = changes.made != NONE, changes.freed != NEVER
        steps = np.zeros(len(records), np.int64)
        steps[changes.made[is_new]] = sizes[is_new]
        np.subtract.at(steps, changes.freed[is_gone], sizes[is_gone])
        self._live, self._seen = self._live[-1] + np.cumsum(steps), 0
        told = (records["event"] == Event.RESERVED) & (records["device"] == self._device)
        self._reserved_at = np.append(0, np.flatnonzero(told))
        self._reserved = np.append(self._reserved[-1], records["size_bytes"][told])

    def top_row(self, records: Array) -> int | None:
        """The last allocation that leaves the most live. By then more is known of its tensors."""
        is_own = (records["event"] == Event.ALLOCATED) & (records["device"] == self._device)
        rows = np.flatnonzero(is_own)[::-1]
        return int(rows[self._live[rows].argmax()]) if len(rows) else None

    def live(self, row: int) -> int:
        return int(self._live[row])

    def reserved(self, row: int) -> int | None:
        size_bytes = int(self._reserved[self._reserved_at.searchsorted(row, "right") - 1])
        return None if size_bytes < 0 else size_bytes

    def highest(self, row: int) -> int:
        self._highest = int(self._live[self._seen : row + 1].max(initial=self._highest))
        self._seen = row + 1
        return self._highest

    def restart(self, row: int) -> None:
        self._highest, self._seen = self.live(row), row + 1
