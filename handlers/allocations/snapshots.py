"""The blocks that were live at one earlier moment, such as the peak."""

from typing import Any

import numpy as np
import pyarrow as pa

from collector.nodes import LabelTable
from collector.vocabulary.allocations import CATEGORIES, TENSOR_LABEL
from collector.vocabulary.kinds import NONE

from .live_set import NEVER, Array, Changes, LiveSet
from .totals import HOLDER, group_starts

MAX_SINGLE_ROWS = 10_000  # smaller blocks than these share one row for each holder
MAX_TEXT_CHARS = 200


class Snapshot:
    """A moment on one device. `row` is its row of `memory_moments`.

    A leaking job has a new peak all the time, so nothing is copied when one is made. What was live
    then is what was made by then: in the live set, or among the blocks that are kept as they go.
    """

    def __init__(self, position: int, device: int, row: dict[str, Any]) -> None:
        self.row = row
        self._position = position
        self._device = device
        self._gone: list[Array] = []

    def follow(self, changes: Changes, first_position: int) -> None:
        """For each batch, from the one that the moment is in."""
        blocks, freed = changes.blocks, changes.freed
        has_gone = (freed != NEVER) & (freed > self._position - first_position)
        has_gone &= (blocks["stamp"] <= self._position) & (blocks["device"] == self._device)
        if has_gone.any():
            self._gone.append(blocks.compress(has_gone))

    def columns(self, live: LiveSet, labels: LabelTable) -> dict[str, Any]:
        """For `memory_blocks`."""
        still = live.blocks(self._device)
        blocks = np.concatenate([still.compress(still["stamp"] <= self._position), *self._gone])
        blocks, counts = _fewer(blocks)
        ids, which = np.unique(blocks["label"], return_inverse=True)
        texts = [label_texts(labels, each) for each in ids.tolist()]
        numbers = {name: blocks[name] for name in ("device", "site", "owner", "span")}
        numbers["address"] = np.where(counts == 1, blocks["address"], NONE)
        numbers["made_in_step"] = blocks["step"]
        return {
            **{name: pa.array(each.copy(), mask=each < 0) for name, each in numbers.items()},
            **{
                name: pa.array([each[name] for each in texts], pa.string()).take(which)
                for name in ("operator", "tensor", "shapes")
            },
            "category": pa.array(CATEGORIES).take(blocks["category"].copy()),
            "size_bytes": blocks["size_bytes"].copy(),
            "blocks": counts,
            "made_ns": blocks["time_ns"].copy(),
        }


def label_texts(labels: LabelTable, number: int) -> dict[str, str | None]:
    """The operator that made a block, or the tensor that it holds, and the shapes of either."""
    texts: dict[str, str | None] = dict.fromkeys(("operator", "tensor", "shapes"))
    if number in labels and (label := labels[number]).kind == "op":
        texts["tensor" if label.op_type == TENSOR_LABEL else "operator"] = label.name[
            :MAX_TEXT_CHARS
        ]
        texts["shapes"] = label.shapes[:MAX_TEXT_CHARS] or None
    return texts


def _fewer(blocks: Array) -> tuple[Array, Array]:
    """Rows, and how many blocks each stands for. A shared row describes its oldest."""
    blocks = blocks.take(np.argsort(-blocks["size_bytes"], kind="stable"))
    large, small = np.split(blocks, [MAX_SINGLE_ROWS])
    if not len(small):
        return large, np.ones(len(large), np.int64)
    small = small.take(np.lexsort([small[name] for name in ("stamp", *HOLDER)]))
    starts = group_starts(np.column_stack([small[name] for name in HOLDER]))
    shared = small.take(starts)
    shared["size_bytes"] = np.add.reduceat(small["size_bytes"], starts)
    counts = np.append(np.ones(len(large), np.int64), np.diff(starts, append=len(small)))
    return np.concatenate([large, shared]), counts
