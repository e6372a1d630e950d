"""Where a union of very many intervals keeps them: in memory at first, and then on disk."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from collector.analysis.data.spill import Spill

Times = NDArray[np.int64]

MEMORY_BYTES = 16 << 20  # a million intervals
PIECE_INTERVALS = 1 << 14  # on disk, where a piece can be read only as a whole
STRIDE = 256


class HeldPiece(NamedTuple):
    """Intervals in memory, in order and apart. There is at least one."""

    start: Times
    end: Times

    @property
    def low(self) -> int:
        return int(self.start[0])

    @property
    def high(self) -> int:
        return int(self.end[-1])

    @property
    def some_starts(self) -> Times:
        """Enough of them to tell where the intervals lie dense."""
        return self.start[::STRIDE]

    def read(self) -> "HeldPiece":
        return self


class SpilledPiece(NamedTuple):
    """The same on disk."""

    low: int
    high: int
    some_starts: Times
    spill: Spill[Times]
    number: int

    def read(self) -> HeldPiece:
        edges = self.spill[self.number].cumsum()
        return HeldPiece(edges[::2], edges[1::2])


Piece = HeldPiece | SpilledPiece


class Shelf:
    """The room that some unions share. `keep` raises SpillError."""

    def __init__(self) -> None:
        self._held_bytes = 0
        self._spill: Spill[Times] = Spill()

    def keep(self, piece: HeldPiece) -> Iterator[Piece]:
        size_bytes = piece.start.nbytes + piece.end.nbytes
        if self._held_bytes + size_bytes <= MEMORY_BYTES:
            self._held_bytes += size_bytes
            yield piece
            return
        for at in range(0, len(piece.start), PIECE_INTERVALS):
            rows = slice(at, at + PIECE_INTERVALS)
            yield self._spilled(HeldPiece(piece.start[rows], piece.end[rows]))

    def _spilled(self, piece: HeldPiece) -> SpilledPiece:
        # The differences from one edge to the next compress far better than the times.
        number = self._spill.append(np.diff(np.column_stack(piece).ravel(), prepend=0))
        some_starts = piece.some_starts.copy()  # a view would keep all of them in memory
        return SpilledPiece(piece.low, piece.high, some_starts, self._spill, number)
