"""Finds a device that copies for much of its time, and computes nothing meanwhile."""

import collections

from collector.analysis.findings.finding import COPY, Finding
from collector.analysis.findings.host_copies import told_copies
from collector.analysis.findings.registry import Results, rule
from collector.analysis.findings.thresholds import MOST, DeviceLimits
from collector.analysis.model.device_time import BUSY
from collector.analysis.model.model import Model
from collector.analysis.reading.sums import sums
from collector.analysis.reading.totals import totals
from collector.text.units import duration
from collector.vocabulary.activities import Activity
from collector.vocabulary.frameworks import Call

# What the device does, and what to try.
_COPIES = (
    "only copies",
    "Copy less, or on another stream while it computes, which needs pinned memory.",
)
_TOO_LITTLE_WORK = (
    "Copy less: keep the data on the device, or send it in a smaller type. It computes for only "
    "{}, so overlapping the two can save no more than that."
)
_WAITS = {
    Call.ASYNC_COPY: (
        "only waits for copies",
        "Keep the arrays in the device's memory, offload fewer, or give it work to do meanwhile.",
    ),
    Call.INFEED: (
        "only waits for infeed or outfeed",
        "Speed up the host's input pipeline, prefetch, or return fewer results.",
    ),
}


@rule
def exposed_copies(model: Model) -> Results:
    ns, step_ns = model.on_device.get(Activity.COPYING, 0), model.device_step_ns
    if ns >= DeviceLimits.COPYING_SHARE * step_ns and not _is_explained(model, ns):
        of = "each step" if model.has_steps else "the time"
        does, advice = words = _words(model)
        work_ns = sum(model.on_device.get(each, 0) for each in BUSY if each != Activity.COPYING)
        if words == _COPIES and work_ns < DeviceLimits.HIDDEN_COPIES_SHARE * ns:
            advice = _TOO_LITTLE_WORK.format(duration(work_ns))
        yield Finding(
            kind=COPY,
            cause=Activity.COPYING,
            text=f"The device {does} for {ns / step_ns:.0%} of {of}: "
            f"{duration(ns)} of {duration(step_ns)}.",
            advice=advice,
            cost_ns=ns * model.step_count / len(model.judged),
            share=ns / step_ns,
            figures={"time_ns": ns, "step_ns": step_ns},
        )


def _is_explained(model: Model, ns: float) -> bool:
    """Whether most of it is of copies that have a finding of their own."""
    return sum(each.holdup.copying_ns for each in model.once(told_copies)) > MOST * ns


def _words(model: Model) -> tuple[str, str]:
    """A TPU has no streams: its events are the core's waits for transfers."""
    labels = model.dataset.labels
    if not labels.means(*_WAITS).any():
        return _COPIES
    copies = totals(model.dataset, ["duration_ns"], labels.is_kind("memcpy"))
    by_label = collections.Counter(
        {n: ns for (n,), (_, ns) in sums(copies, ["label"], "duration_ns").items()}
    )
    for call, words in _WAITS.items():
        is_its = labels.means(call)
        if sum(ns for label, ns in by_label.items() if is_its[label]) > MOST * by_label.total():
            return words
    return _COPIES
