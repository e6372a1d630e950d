"""Finds copies from pageable memory, and tensors that each step makes on the host and uploads."""

from collections.abc import Iterator

import numpy as np

from collector.analysis.findings.cause import placed
from collector.analysis.findings.causes.holdup import (
    MAX_PLACES,
    Holdup,
    Told,
    by_place,
    how_many,
    told,
)
from collector.analysis.findings.finding import COPY
from collector.analysis.findings.registry import Results, rule
from collector.analysis.findings.thresholds import CopyLimits as Limit
from collector.analysis.model.locations import Location
from collector.analysis.model.model import Model
from collector.analysis.model.roofline.replay import Change, Timeline
from collector.analysis.model.roofline.transfers import Transfers
from collector.intervals import Intervals, Mask
from collector.text.units import duration, rate, size
from collector.vocabulary.kinds import NONE

PINNED_GBPS = (12, 55)  # over PCIe 3, and over PCIe 5
PINNED_SHARES = (0.7, 0.2)  # of a pageable copy's time, where its size is not known
_PIN = (
    "Pin the memory, with `DataLoader(..., pin_memory=True)` or once with `x = x.pin_memory()`, "
    "and copy with `x.to(device, non_blocking=True)`."
)
_MAKE_ONCE = (
    "Make it once, before the loop or with `register_buffer`. If its values change, use "
    "`torch.tensor(values, pin_memory=True).to(device, non_blocking=True)`."
)
_PIN_RESULTS = (
    'Copy into a buffer that you keep: `out = torch.empty_like(x, device="cpu", pin_memory=True)`'
    " once, then `out.copy_(x, non_blocking=True)`, and synchronize before you read it."
)


@rule
def host_copies(model: Model) -> Results:
    return (each.finding for each in model.once(told_copies))


def told_copies(model: Model) -> list[Told]:
    """Ask through `model.once`."""
    labels = model.whole.labels
    has_any = (labels.is_kind("memcpy") & labels.matching("HtoD|Pageable")).any()
    return told(model, _holdups) if has_any else []


def _holdups(timeline: Timeline) -> Iterator[Holdup]:
    transfers, tasks = Transfers(timeline.waits), timeline.calls.sample.tasks
    is_made, is_upload = transfers.makers != NONE, transfers.is_upload
    # A small download is slow for its wait, which pinned memory does not spare whoever reads it.
    is_large = tasks["duration_ns"] >= Limit.LEAST_DOWNLOAD_NS
    for rows, describe in (
        (is_made, _made_on_the_host),
        (transfers.is_pageable & is_upload & ~is_made, _uploads),
        (transfers.is_pageable & ~is_upload & is_large, _downloads),
    ):
        if timeline.waits.recurs(tasks["launch_ns"][rows]):
            yield describe(timeline, transfers, rows)


def _uploads(timeline: Timeline, transfers: Transfers, rows: Mask) -> Holdup:
    calls = _calls(timeline, rows)
    text = f"Copies from pageable memory hold the device up: {_amount(timeline, transfers, rows)}."
    waited = f"The host spends {duration(calls.total / timeline.calls.steps.size)} in them, as such"
    waited += " a copy first waits for the device's earlier work, and nothing is queued behind it."
    changes = [Change(task_ns=each, no_waits=calls) for each in _pinned_ns(transfers, rows)]
    return _holdup(timeline, transfers, rows, "pageable", (text, waited, _PIN), changes)


def _downloads(timeline: Timeline, transfers: Transfers, rows: Mask) -> Holdup:
    text = f"Results are copied to pageable memory: {_amount(timeline, transfers, rows)}."
    changes = [Change(task_ns=each) for each in _pinned_ns(transfers, rows)]
    return _holdup(
        timeline, transfers, rows, "pageable download", (text, "", _PIN_RESULTS), changes
    )


def _made_on_the_host(timeline: Timeline, transfers: Transfers, rows: Mask) -> Holdup:
    sample, makers = timeline.calls.sample, transfers.makers[rows]
    slowest = makers[sample.spans["duration_ns"][makers].argmax()]
    name = sample.labels["name"][sample.spans["label"][slowest]].as_py().removeprefix("aten::")
    making, calls = timeline.waits.sample.time_of(makers), _calls(timeline, rows)
    text = f"Tensors are made on the host and then copied: {_amount(timeline, transfers, rows)}."
    if name == "empty":
        name, advice = "tensor", _MAKE_ONCE
    else:
        advice = f"Make it on the device, with `torch.{name}(..., device=device)`, or only once."
        advice += " A device draws other random numbers than the host." * ("rand" in name)
    place = sample.steps.loop.locations.of_site(int(sample.spans["site"][slowest]))
    evidence = f"Making them takes {duration(making.total / sample.steps.size)}, and each copy "
    evidence += placed(f"waits for the device. The slowest is made by torch.{name}", place)
    time_ns = sample.tasks["duration_ns"]
    # The device must then fill each tensor, which is quicker than any copy.
    changes = [
        Change(task_ns=np.where(rows, left * time_ns, time_ns), no_waits=calls, host_cut=making)
        for left in (PINNED_SHARES[0] if name == "tensor" else PINNED_SHARES[1], 0)
    ]
    return _holdup(timeline, transfers, rows, "made on the host", (text, evidence, advice), changes)


def _calls(timeline: Timeline, rows: Mask) -> Intervals:
    return timeline.waits.sample.time_of(timeline.waits.copy_calls[rows])


def _pinned_ns(transfers: Transfers, rows: Mask) -> Iterator[np.ndarray]:
    """Each task's time if these copies used pinned memory, at the most and at the least."""
    time_ns = transfers.waits.sample.tasks["duration_ns"]
    for gbps, share in zip(PINNED_GBPS, PINNED_SHARES, strict=True):
        new_ns = np.where(transfers.bytes > 0, transfers.bytes / gbps, share * time_ns)
        yield np.where(rows, np.minimum(new_ns, time_ns), time_ns)


def _amount(timeline: Timeline, transfers: Transfers, rows: Mask) -> str:
    sample = timeline.calls.sample
    time_ns, sizes = sample.tasks["duration_ns"][rows], transfers.bytes[rows]
    text = f"{how_many(timeline, len(sizes), 'transfer')}, in "
    text += duration(time_ns.sum() / sample.steps.size)
    if 2 * time_ns[sizes > 0].sum() > time_ns.sum():
        text += f" for {size(sizes.sum() / sample.steps.size)}"
        gbps = sizes.sum() / time_ns[sizes > 0].sum()
        text += f" at {rate(gbps)} GB/s" * bool(sizes.max() >= Limit.RATED_BYTES)
    return text


def _holdup(
    timeline: Timeline,
    transfers: Transfers,
    rows: Mask,
    cause: str,
    words: tuple[str, str, str],  # its text, its evidence and its advice
    changes: list[Change],
) -> Holdup:
    sample, places = timeline.calls.sample, by_place(timeline, _calls(timeline, rows))
    time_ns = sample.tasks["duration_ns"][rows].sum() / sample.steps.size
    others = [placed("Another is", each) for each in list(places)[1:MAX_PLACES] if each.line]
    size_bytes = transfers.bytes[rows].sum() / sample.steps.size
    return Holdup(
        kind=COPY,
        cause=cause,
        text=words[0],
        advice=words[2],
        location=next(iter(places), Location()),
        changes=tuple(changes),
        evidence=(words[1], *others),
        figures={"time_ns": time_ns} | ({"size_bytes": size_bytes} if size_bytes else {}),
        copying_ns=time_ns,
    )
