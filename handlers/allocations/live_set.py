"""The blocks that are live in one process. No Python code runs for each event.

A block is kept as the record that allocated it. Its `stamp` is its *position*: the place of that
record among all of the process's, from 1.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from collector.vocabulary.allocations import ALLOCATION_DTYPE, Event
from collector.vocabulary.kinds import NONE

Array = NDArray[Any]

MAX_BLOCKS = 2_000_000  # each costs the service about 170 bytes
NEVER = np.iinfo(np.int64).max


class Changes(NamedTuple):
    """The blocks that a batch of records has touched. `made` and `freed` are rows of the batch."""

    blocks: Array
    made: Array  # NONE for one that was live before. Those come first
    freed: Array  # NEVER for one that is still live
    before: Array  # those that were live before, as they were then
    is_crowded: bool  # some that are live could not be kept


class LiveSet:
    """Pairs each free with its allocation. A free of an unknown block is passed over."""

    def __init__(self) -> None:
        self._slots: dict[int, int] = {}  # by `_keys`
        self._blocks = np.zeros(0, ALLOCATION_DTYPE)
        self._free: list[int] = []

    def blocks(self, device: int) -> Array:
        is_live = (self._blocks["event"] == Event.ALLOCATED) & (self._blocks["device"] == device)
        return self._blocks.compress(is_live)

    def apply(self, records: Array) -> Changes:
        rows = np.flatnonzero(
            (records["event"] >= Event.ALLOCATED) & (records["event"] <= Event.GUESSED)
        )
        # Side by side, the events of one address tell its story in order.
        keys = _keys(records)[rows]
        order = np.argsort(keys, kind="stable")
        rows, keys = rows[order], keys[order]
        event = records["event"][rows]
        is_made = event == Event.ALLOCATED
        is_first = np.diff(keys, prepend=keys[:1] - 1) != 0

        before, was_live = self._take(keys[is_first])
        blocks = np.concatenate([before, records.take(rows[is_made])])
        earlier = np.full(len(rows), NONE)
        earlier[np.flatnonzero(is_first)[was_live]] = np.arange(len(before))
        # For each event, the latest block at its address: just after it, and just before.
        begun = np.where(is_made, len(before) + np.cumsum(is_made) - 1, earlier)
        latest = begun[np.maximum.accumulate(np.where(is_made | is_first, np.arange(len(rows)), 0))]
        previous = np.where(is_first, earlier, np.roll(latest, 1))

        # A new block at an address shows that the one before it is gone, told or not.
        ends = (is_made | (event == Event.FREED)) & (previous != NONE)
        freed = np.full(len(blocks), NEVER)
        np.minimum.at(freed, previous[ends], rows[ends])
        for kind in (Event.GUESSED, Event.IDENTIFIED):
            told = np.flatnonzero((event == kind) & (latest != NONE))
            told = told[rows[told] < freed[latest[told]]]
            _identify(blocks, latest[told], records.take(rows[told]))

        live = np.flatnonzero(freed == NEVER)
        if is_crowded := len(self._slots) + len(live) > MAX_BLOCKS:
            live = live[np.argsort(-blocks["size_bytes"][live], kind="stable")]
            live, left_out = np.split(live, [MAX_BLOCKS - len(self._slots)])
            freed[left_out] = len(records) - 1
        self._put(blocks.take(live))
        made = np.append(np.full(len(before), NONE), rows[is_made])
        return Changes(blocks, made, freed, before, is_crowded)

    def _take(self, keys: Array) -> tuple[Array, Array]:
        """Removes the blocks with these keys. Gives them, and which of the keys had one."""
        found = map(self._slots.pop, keys.tolist(), itertools.repeat(NONE))
        slots = np.fromiter(found, np.int64, len(keys))
        was_live = slots != NONE
        blocks = self._blocks.take(slots[was_live])
        self._blocks["event"][slots[was_live]] = 0
        self._free += slots[was_live].tolist()
        return blocks, was_live

    def _put(self, blocks: Array) -> None:
        if not len(blocks):
            return
        if len(blocks) > len(self._free):
            size, more = len(self._blocks), max(len(blocks), len(self._blocks) // 2)
            self._blocks = np.concatenate([self._blocks, np.zeros(more, ALLOCATION_DTYPE)])
            self._free += range(size, size + more)
        slots = self._free[-len(blocks) :]
        del self._free[-len(blocks) :]
        self._blocks[slots] = blocks
        self._slots.update(zip(_keys(blocks).tolist(), slots, strict=True))


def _keys(records: Array) -> Array:
    keys: Array = records["address"] ^ (records["device"].astype(np.int64) + 1) << 56
    return keys


def _identify(blocks: Array, which: Array, told: Array) -> None:
    is_known = (blocks["category"][which] != 0) | (blocks["owner"][which] != NONE)
    applies = (told["event"] == Event.IDENTIFIED) | ~is_known
    for name in ("category", "owner", "label"):
        blocks[name][which[applies]] = told[name][applies]
