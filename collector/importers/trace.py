"""One process's imported trace, in the same terms as a live client's data."""

from pathlib import Path
from typing import Any, NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

from collector.errors import InputError
from collector.protocol.kinds import NONE
from collector.protocol.packets import MAX_LABEL_ID

Columns = dict[str, NDArray[Any]]


class Meaning(NamedTuple):
    """A label without its id."""

    name: str
    kind: str
    op_type: str = ""
    engine: str = ""
    level: str = ""
    origin: str = ""
    shapes: str = ""
    dtypes: str = ""

    def launched_by(self, operator: "Meaning") -> "Meaning":
        return self._replace(
            op_type=self.op_type or operator.name,
            origin=operator.name,
            shapes=operator.shapes,
            dtypes=operator.dtypes,
        )


class Numbering(dict[Any, int]):
    """Gives each new key the next number."""

    def __missing__(self, key: Any) -> int:
        number = self[key] = len(self)
        return number

    def of(self, keys: Any, count: int) -> NDArray[np.int64]:
        return np.fromiter(map(self.__getitem__, keys), np.int64, count)


@attrs.define(kw_only=True)
class Trace:
    """`spans` has the wire's columns, in the order of starts; a span's id is its row plus one."""

    path: Path
    labels: list[Meaning]
    spans: Columns
    rank: int | None = None
    notes: list[str] = attrs.field(factory=list)

    def __attrs_post_init__(self) -> None:
        if not len(self.spans["start_ns"]):
            raise InputError(
                f"{self.path} holds no timed events. Check that the profiler ran while the job "
                "did some work."
            )
        if len(self.labels) > MAX_LABEL_ID:
            raise InputError(
                f"{self.path} has over {MAX_LABEL_ID:,} distinct names and shapes, which is the "
                "limit. Trace fewer steps."
            )

    def is_kind(self, *kinds: str) -> NDArray[np.bool_]:
        return np.array([label.kind in kinds for label in self.labels], bool)[self.spans["label"]]


def nearest(is_wanted: NDArray[np.bool_], parent: NDArray[np.int64]) -> NDArray[np.int64]:
    """For each row, itself if it is wanted, else its nearest wanted ancestor, else NONE."""
    found = np.where(is_wanted, np.arange(len(parent)), parent)
    for _ in range(64):  # each round doubles the distance covered
        pending = np.flatnonzero((found != NONE) & ~is_wanted[found])
        if not len(pending):
            break
        found[pending] = found[found[pending]]
    return found
