"""Which spans stand for arithmetic, so that each piece of it is counted once.

Operators call each other. Autocast and DTensor call the same operator again, with the dtypes or
the local shapes that are really used, and some products are made of other products. There the inner
calls count. Any other call that can be counted stands for all that is inside it.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from collector.analysis.model.hardware.flops import ARITHMETIC, flops, is_sparse
from collector.analysis.model.hardware.inputs import Inputs, Missing
from collector.analysis.model.span_sample import nearest_above
from collector.analysis.reading.columns import Columns, numbers
from collector.analysis.reading.labels import Labels
from collector.intervals import Mask
from collector.vocabulary.kinds import NONE
from collector.vocabulary.torch_operators import (
    FACTORS_AT,
    MODE_PLUMBING,
    NO_ARITHMETIC,
    ON_META,
    SUBCLASS_PLUMBING,
)


class Costs(NamedTuple):
    """By label: what one call does."""

    is_arithmetic: Mask
    flops: NDArray[np.float64]  # 0 where they are not known
    missing: dict[int, Missing]
    is_known: Mask
    is_sparse: Mask


def costs_of(labels: Labels) -> Costs:
    is_arithmetic = labels.is_kind("op") & labels.matching(ARITHMETIC)
    is_arithmetic &= ~labels.matching(NO_ARITHMETIC) & ~labels.matching(ON_META, "details")
    count = len(labels)
    costs = Costs(is_arithmetic, np.zeros(count), {}, np.zeros(count, bool), np.zeros(count, bool))
    rows = np.flatnonzero(is_arithmetic)
    for row, label in zip(rows.tolist(), labels.table.take(rows).to_pylist(), strict=True):
        inputs = Inputs.parse(*(label[each] or "" for each in ("shapes", "dtypes", "details")))
        costs.is_sparse[row] = is_sparse(label["name"], inputs)
        if isinstance(cost := flops(label["name"], inputs), Missing):
            costs.missing[row] = cost
        else:
            costs.flops[row], costs.is_known[row] = cost, True
    return costs


def working_calls(labels: Labels, costs: Costs, spans: Columns) -> Mask:
    """The calls that stand for the work, counted or not. None is inside another."""
    label, up = spans["label"], spans["up"]
    is_call = costs.is_arithmetic[label]
    is_call &= ~_at_or_under(up, _is_rehearsal(labels, spans, is_call))
    calls, outer = np.flatnonzero(is_call), nearest_above(up, is_call)
    inner = calls[outer[calls] != NONE]
    own, around = label[inner], label[outer[inner]]
    names = numbers(labels["name"].dictionary_encode().indices)
    is_product = labels.is_in("name", *FACTORS_AT)
    is_handed_on = (names[own] == names[around]) | (is_product[around] & ~costs.is_sparse[around])
    is_wrapper = np.zeros(len(up), bool)
    is_wrapper[outer[inner[is_handed_on]]] = True
    # A call that cannot be counted gives way to any inside it that can. Not so a sparse one: in a
    # recording without layouts, those inside it look dense.
    can_give_way = is_call & ~costs.is_known[label] & ~costs.is_sparse[label]
    rows = inner[costs.is_known[own] | costs.is_sparse[own]]
    while len(rows):
        rows = np.unique(outer[rows])
        rows = rows[(rows != NONE) & can_give_way[rows]]
        is_wrapper[rows], can_give_way[rows] = True, False
    # A dispatch mode that calls nothing has kept the result, as selective checkpointing does.
    is_mode = labels.is_in("name", MODE_PLUMBING)[label] & (up != NONE)
    is_answered = np.isin(np.arange(len(up)), np.setdiff1d(up[is_mode], outer[inner]))
    is_working = is_call & ~is_wrapper & ~is_answered
    return np.asarray(is_working & (nearest_above(up, is_working) == NONE))


def _is_rehearsal(labels: Labels, spans: Columns, is_call: Mask) -> Mask:
    """DTensor first tries a new call on fake tensors of the global shapes, and then does it."""
    label, up = spans["label"], spans["up"]
    is_plumbing = labels.is_in("name", SUBCLASS_PLUMBING)[label]
    rows = np.flatnonzero(is_call & (up != NONE) & is_plumbing[up] & (up[up] != NONE))
    is_rehearsal = np.zeros(len(up), bool)
    rows = rows[np.lexsort((spans["start_ns"][rows], up[rows]))]
    followed = rows[:-1][up[rows[:-1]] == up[rows[1:]]]
    is_rehearsal[followed] = label[followed] == label[up[up[followed]]]
    return is_rehearsal


def _at_or_under(up: NDArray[np.int64], is_wanted: Mask) -> Mask:
    return is_wanted | (nearest_above(up, is_wanted) != NONE) if is_wanted.any() else is_wanted
