"""Rows of bars along an axis of time: the data of a flame view or a timeline."""

from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from collector.analysis.data.labels import Labels
from collector.text.printable import shortened

MAX_BARS = 8000


@attrs.frozen(kw_only=True)
class Bars:
    """A chart of bars.

    Each bar has a row, a start and a length in nanoseconds, and one of `labels`.
    """

    title: str
    caption: str
    tracks: list[tuple[int, str]]  # each one's first row, and its name
    labels: list[tuple[str, str, str]]  # name, kind and shapes
    label: list[int]
    row: list[int]
    start: list[int]
    length: list[int]
    note: list[str]


def described(labels: Labels, rows: NDArray[Any], *, shapes: bool) -> dict[str, Any]:
    """The fields `labels` and `label`."""
    used, label = np.unique(rows, return_inverse=True)
    texts = [
        (
            shortened(each["name"] or ""),
            each["kind"],
            shortened(each["shapes"] or "") if shapes else "",
        )
        for each in labels.table.select(["name", "kind", "shapes"]).take(used).to_pylist()
    ]
    return {"labels": texts, "label": label.tolist()}
