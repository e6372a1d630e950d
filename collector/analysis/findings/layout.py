"""Finds time that goes to moving a tensor's elements into another order."""

from collections.abc import Iterator

import numpy as np

from collector.analysis.findings.attention import unfused
from collector.analysis.findings.causes.flaw import Flaw, changed, findings_of, hottest, slowest
from collector.analysis.findings.finding import LAYOUT
from collector.analysis.findings.registry import Results, rule
from collector.analysis.model.model import Model
from collector.analysis.model.roofline.calls import Calls
from collector.analysis.model.roofline.replay import Change
from collector.analysis.model.roofline.traffic import HALF, Family
from collector.intervals import Mask
from collector.vocabulary.torch_operators import CHANNELS_FIRST, LAYOUT_KERNELS

_ADVICE = (
    "Convert the model once, with model.to(memory_format=torch.channels_last), and each batch of "
    "images with .contiguous(memory_format=torch.channels_last). For volumes it is "
    "channels_last_3d."
)
# What is left with channels last, at the most and at the least.
_OF_NORMS, _OF_HOST_LAYERS = (0.9, 0.3), (0.87, 0.67)
_VIEWS = ("aten::view", "aten::view_as", "aten::reshape", "aten::flatten")
_OF_COPIES = (0.3, 0)


@rule
def layout_changes(model: Model) -> Results:
    return findings_of(model, _flaws)


def _flaws(calls: Calls) -> Iterator[Flaw]:
    yield from _on_a_device(calls) if calls.is_on_a_device else _on_the_host(calls)
    yield from _copies(calls)


def _norms_and_pools(calls: Calls) -> Mask:
    return calls.each(lambda each: "batch_norm" in each.name or "pool" in each.name)


def _on_a_device(calls: Calls) -> Iterator[Flaw]:
    """Tensor cores take channels last, so libraries convert before and after each convolution."""
    tasks, labels = calls.sample.tasks, calls.sample.labels
    is_converting = labels.matching(LAYOUT_KERNELS)
    if not (rows := calls.launches(is_converting) & calls.is_in(Family.CONVOLUTION)).any():
        return
    is_gone = is_converting[tasks["label"]] & np.append(rows, False)[calls.task_calls]
    norms, time_ns = _norms_and_pools(calls), calls["time_ns"]
    task_ns = tasks["duration_ns"] * ~is_gone
    changes = (Change(time_ns=time_ns * np.where(norms, n, 1), task_ns=task_ns) for n in _OF_NORMS)
    yield Flaw(
        kind=LAYOUT,
        cause=CHANNELS_FIRST,
        what="Images are converted to channels_last and back around each convolution",
        rows=rows,
        time_ns=float(tasks["duration_ns"][is_gone].sum()),
        changes=tuple(changes),
        advice=_ADVICE,
        location=hottest(calls, rows),
        evidence=(
            f"Batch norms and pooling take {calls.share_of(norms):.0%} more, and are quicker with "
            "channels last too." * bool(norms.any()),
        ),
    )


def _on_the_host(calls: Calls) -> Iterator[Flaw]:
    """oneDNN converts inside its call. What that costs in float32 varies too much to be told."""
    is_first = calls.sample.labels.matching(
        f'"layouts": "{CHANNELS_FIRST};{CHANNELS_FIRST}', "details"
    )
    is_convolution = calls.is_in(Family.CONVOLUTION) & np.isin(calls.dtypes, HALF)
    forward = is_convolution & ~calls.is_backward
    if 2 * calls.share_of(forward & is_first[calls["label"]]) <= calls.share_of(forward):
        return
    rows = is_convolution | _norms_and_pools(calls)
    yield Flaw(
        kind=LAYOUT,
        cause=CHANNELS_FIRST,
        what="Convolutions get images with channels first, and convert them in each call",
        rows=rows,
        changes=changed(calls, rows, *(each * calls["time_ns"] for each in _OF_HOST_LAYERS)),
        advice=_ADVICE,
        location=hottest(calls, forward),
        evidence=("That time includes their own work, and that of batch norms and pooling.",),
    )


def reordering(calls: Calls) -> Mask:
    """The copies of the job's own calls of `contiguous`. One that a view follows is needed."""
    spans, labels = calls.sample.spans, calls.sample.labels
    outer = calls["outer"]
    is_wanted = labels.is_in("name", "aten::contiguous")[spans["label"][outer]]
    if not (is_wanted := is_wanted & calls.is_in(Family.COPY) & ~calls.is_backward).any():
        return is_wanted
    operators = np.flatnonzero(labels.is_kind("op")[spans["label"]] & calls.sample.is_of_the_loop)
    operators = operators[np.argsort(spans["start_ns"][operators], kind="stable")]
    ends = spans["start_ns"][outer] + spans["duration_ns"][outer]
    following = operators[
        np.searchsorted(spans["start_ns"][operators], ends).clip(max=len(operators) - 1)
    ]
    is_needed = labels.is_in("name", *_VIEWS)[spans["label"][following]]
    return np.asarray(is_wanted & ~is_needed & ~unfused(calls).rows)


def _copies(calls: Calls) -> Iterator[Flaw]:
    if not (rows := reordering(calls)).any():
        return
    tensor = calls.at(slowest(calls, rows)).largest
    yield Flaw(
        kind=LAYOUT,
        cause="reordering",
        what="Transposed or sliced tensors are copied to make them contiguous",
        rows=rows,
        changes=changed(calls, rows, *(n * calls["time_ns"] for n in _OF_COPIES), host=_OF_COPIES),
        advice="Leave out .contiguous(), as products and attention take strided tensors. Or keep "
        "the tensor in the order in which it is used, or convert it once, outside the loop.",
        location=hottest(calls, rows),
        evidence=(f"The slowest copy is of {tensor.shape} {tensor.dtype}.",),
    )
