"""Finds an update that passes over every parameter many times, or over a whole embedding table."""

import re
from collections.abc import Iterator

import numpy as np

from collector.analysis.findings.cause import placed
from collector.analysis.findings.causes.flaw import (
    CHANGES_NUMBERS,
    Flaw,
    changed,
    findings_of,
    hottest,
)
from collector.analysis.findings.finding import OPTIMIZER
from collector.analysis.findings.registry import Results, rule
from collector.analysis.findings.thresholds import OptimizerLimits as Limit
from collector.analysis.model.hardware.inputs import Inputs
from collector.analysis.model.model import Model
from collector.analysis.model.roofline.calls import Calls
from collector.analysis.model.roofline.traffic import ARITHMETIC, Family
from collector.analysis.reading.settings import settings
from collector.intervals import Mask
from collector.vocabulary.frameworks import Call
from collector.vocabulary.names import FOREACH

_HAVE_FUSED, _TAKE_SPARSE = ("Adam", "AdamW", "SGD"), ("SGD", "Adagrad")
_DENSE_GRADIENTS = ("aten::embedding_dense_backward", "aten::_embedding_bag_dense_backward")
# A fused update takes so many times as long as the slowest pass, at the most and at the least.
# A device is bound by its bytes: seven tensors for Adam, where one pass has up to four.
_OF_SLOWEST_PASS, _OF_SLOWEST_PASS_ON_A_CPU = (2, 1), (1.05, 0.7)
_SPARSE_NS = 1_000_000  # that a sparse update may take besides, to sort its rows


@rule
def costly_update(model: Model) -> Results:
    return findings_of(model, _flaws)


def _flaws(calls: Calls) -> Iterator[Flaw]:
    if not calls.is_update.any():
        return
    rest = calls.is_update
    if table := _whole_table(calls):
        yield table
        rest = rest & ~table.rows
    if passes := _many_passes(calls, rest):
        yield passes


def _optimizer(calls: Calls) -> str:
    """The class of the one that takes the most time."""
    spans, labels = calls.sample.spans, calls.sample.labels
    is_update = labels.means(Call.UPDATE)[spans["label"]]
    label = np.bincount(spans["label"][is_update], spans["duration_ns"][is_update]).argmax()
    return re.sub(r".*#|\.step$", "", labels["name"][int(label)].as_py())


def _many_passes(calls: Calls, rows: Mask) -> Flaw | None:
    is_batched = calls.each(lambda each: each.name.startswith("aten::_foreach_"))
    is_pass = rows & (calls.is_in(Family.POINTWISE) | is_batched)
    # Such as Muon and Shampoo spend their time in products, which no fusing takes away.
    is_other_work = calls.is_in(*ARITHMETIC, Family.COMPILED) | calls.each(
        lambda each: "fused" in each.name or "linalg" in each.name
    )
    rows = rows & ~is_other_work
    if calls.share_of(is_pass) <= calls.share_of(calls.is_update & is_other_work):
        return None
    _, names = np.unique(calls.each(lambda each: each.name)[is_pass], return_inverse=True)
    slowest_ns = np.bincount(names, calls["time_ns"][is_pass]).max()
    is_a_loop = calls.share_of(is_pass & is_batched) < calls.share_of(is_pass) / 2
    name, count = _optimizer(calls), np.count_nonzero(is_pass) / _updates(calls)
    advice = f"Make it with fused=True: torch.optim.{name}(..., fused=True)."
    if name not in _HAVE_FUSED:
        advice = "Compile its step: torch.compile(optimizer.step)."
        advice += " Or pass foreach=True, if it has that." * (calls.is_on_a_device and is_a_loop)
    is_asked_for = calls.steps.loop.dataset.once(settings).get(FOREACH) == "False"
    advice += " Take foreach=False out." * is_asked_for
    what = "loops over its tensors" if is_a_loop else "passes over all parameters many times"
    factors = _OF_SLOWEST_PASS if calls.is_on_a_device else _OF_SLOWEST_PASS_ON_A_CPU
    host = (0.2, 0.1) if is_a_loop else (1, 0.5)
    return Flaw(
        kind=OPTIMIZER,
        cause="passes",
        what=f"{name} {what}",
        rows=rows,
        changes=changed(calls, rows, *(each * slowest_ns for each in factors), host=host),
        advice=advice,
        location=hottest(calls, rows),
        evidence=(f"An update runs {count:,.0f} element-wise operators.",),
        is_a_default=not is_asked_for,
    )


def _whole_table(calls: Calls) -> Flaw | None:
    """The largest table of which a step reads few rows. A product with it would read them all."""
    looked_up: dict[tuple[int, ...], Mask] = {}
    labels = calls.sample.labels
    is_lookup = calls.is_in(Family.LOOKUP) | calls.is_named("_embedding_bag")
    for label in np.unique(calls["label"][is_lookup]).tolist():
        table = tuple(Inputs.parse(labels["shapes"][label].as_py() or "0", "", "").shapes[0])
        looked_up[table] = looked_up.get(table, False) | (calls["label"] == label)
    for table in sorted((each for each in looked_up if len(each) == 2), key=np.prod, reverse=True):
        lookups, sizes = looked_up[table], (list(table), list(table[::-1]))
        is_as_large = _has_a_shape(calls, sizes)
        ids = calls.each(lambda it: it.inputs[1].elements if it.inputs[1:] else 0)[lookups].sum()
        share_read = ids / _updates(calls) / max(table[0], 1)
        is_tied = (is_as_large & calls.is_in(*ARITHMETIC)).any()
        is_dense = calls.is_under(labels.is_in("name", *_DENSE_GRADIENTS))
        rows = (is_as_large & (calls.is_update | calls.is_backward)) | is_dense
        if share_read <= Limit.ROWS_READ and is_dense.any() and not is_tied:
            return _table_flaw(calls, rows & ~lookups, lookups, table, share_read)
    return None


def _has_a_shape(calls: Calls, shapes: tuple[list[int], ...]) -> Mask:
    return calls.each(lambda each: any(tensor.shape in shapes for tensor in each.tensors))


def _updates(calls: Calls) -> int:
    spans = calls.sample.spans
    return (
        calls.steps.size
        if calls.steps.loop.has_steps
        else max(int(calls.sample.labels.means(Call.UPDATE)[spans["label"]].sum()), 1)
    )


def _table_flaw(
    calls: Calls, rows: Mask, lookups: Mask, table: tuple[int, ...], share_read: float
) -> Flaw:
    needed_ns = share_read * calls["time_ns"][rows].sum()
    most_ns = 10 * needed_ns + _SPARSE_NS * _updates(calls)
    optimizer = name if (name := _optimizer(calls)) in _TAKE_SPARSE else "SparseAdam"
    return Flaw(
        kind=OPTIMIZER,
        cause="dense embedding",
        what="A whole embedding table gets a gradient and an update",
        rows=rows,
        changes=changed(calls, rows, most_ns, needed_ns),
        advice=f"Make the table with sparse=True, and give it a torch.optim.{optimizer} of its "
        "own. A sparse gradient takes no weight decay or SGD's momentum, and must be left out of "
        f"clip_grad_norm_. {CHANGES_NUMBERS}",
        location=hottest(calls, rows),
        evidence=(
            placed(
                f"A step reads at most {share_read * table[0]:,.0f} of its {table[0]:,} rows",
                hottest(calls, lookups),
            ),
        ),
    )
