"""How far a run is from its hardware's limit."""

from typing import Any

import attrs
import numpy as np

from collector.analysis.model.hardware.flops import present_tensors
from collector.analysis.model.hardware.inputs import Missing
from collector.analysis.model.hardware.peaks import Peak, peak_of
from collector.analysis.model.hardware.rates import Arithmetic, Work, arithmetic
from collector.analysis.model.loop import StepSet
from collector.analysis.model.model import Model
from collector.analysis.model.recording.overhead import recorded
from collector.analysis.model.stacks import Module
from collector.analysis.model.trace_facts import is_thinned
from collector.analysis.reading.dataset import Dataset
from collector.analysis.reading.shape_text import readable

ROWS = 5
NEGLIGIBLE = 0.01  # uncounted work's time, over counted work's, that still leaves the job a rate


@attrs.frozen
class Rate:
    """Of one operator with its shapes, or of one module."""

    name: str
    tflops: float
    percent_of_peak: float | None
    time_ns: int


@attrs.frozen
class Uncounted:
    """A product, a convolution or attention whose FLOPs are not known."""

    name: str  # of an operator or a kernel
    missing: Missing
    percent: float | None  # of the busy time. None if it was not timed


@attrs.frozen(kw_only=True)
class Utilisation:
    """For one device, or for the host. `covered_percent` of its busy time has counted FLOPs."""

    device: str | None
    peak_tflops: float | None
    is_peak_given: bool
    tflops: float | None  # a judged step's FLOPs over the step time. None if some are not known
    percent_of_peak: float | None
    counted: Rate | None  # while the counted operators run. None on a device without its kernels
    covered_percent: float | None
    shapes: list[Rate]  # the most time in counted operators first
    modules: list[Rate]
    uncounted: list[Uncounted]  # the most time first
    is_of_recorded_steps: bool = False  # `--overhead` has left others out
    is_of_the_start: bool = False  # `counted` is, in a run without steps that has too many spans
    is_a_mean: bool = False  # over several devices or processes
    has_steps: bool = True
    is_of_kernels: bool = False  # else the busy time is that in the host's operators


def utilisation(dataset: Dataset) -> Utilisation | None:
    """Of the judged steps. None if no arithmetic has its shapes. Ask through `dataset.once`."""
    model, peak, labels = dataset.once(Model), dataset.once(peak_of), dataset.labels
    rows = {each.client: at for at, each in enumerate(dataset.clients)}
    with_operators = (each for each in model.judged if each.with_operators.size)
    judged = {rows[model.whole.clients[each.loop.client].client]: each for each in with_operators}
    if not judged:
        return None
    steps = {client: each.with_operators for client, each in judged.items()}
    sample_from = [each.preferring(each.loop.steps.has_kernels).numbers for each in steps.values()]
    numbers = {client: each.numbers for client, each in steps.items()} if model.has_steps else None
    measured = arithmetic(dataset, numbers, np.concatenate(sample_from))
    by_client = measured.by(lambda calls: [calls.client] * (calls.client in judged))
    if not (by_client or measured.uncounted_ns):
        return None
    devices = {client: max(len(model.devices_of(judged[client])), 1) for client in by_client}
    step_flops = sum(work.flops / _steps_counted(steps[n]) for n, work in by_client.items())
    counted = next(iter(_rates(measured.by(lambda _: ["all"]), peak)), None)
    covered = min(counted.time_ns / max(measured.busy_ns, 1), 1) if counted else 0
    uncounted_ns = measured.uncounted_ns.values()
    limit_ns = NEGLIGIBLE * counted.time_ns if counted else 0
    is_known = all(uncounted_ns) and sum(uncounted_ns) <= limit_ns
    if any(is_thinned(dataset, client) for client in by_client):  # most of its FLOPs are gone
        return None
    # Without steps, a device may work on after the host's last span.
    time_ns = model.step_ns if model.has_steps else max(model.step_ns, model.device_step_ns)
    tflops = step_flops / sum(devices.values()) / time_ns / 1000 if is_known else None

    def shape_of(label: int) -> str:
        name, shapes = (labels[field][label].as_py() for field in ("name", "shapes"))
        return f"{name} {readable(present_tensors(shapes))}"

    return Utilisation(
        device=peak.device,
        peak_tflops=peak.tflops,
        is_peak_given=peak.is_given,
        tflops=tflops,
        percent_of_peak=peak.percent(tflops),
        counted=counted,
        covered_percent=round(100 * covered, 3) if counted else None,
        shapes=_rates(measured.by(lambda calls: [shape_of(calls.label)]), peak),
        modules=_rates(measured.by(lambda calls: list(map(_named, calls.modules[-1:]))), peak),
        uncounted=_uncounted(measured),
        has_steps=model.has_steps,
        is_a_mean=sum(devices.values()) > 1,
        is_of_the_start=measured.is_of_the_start,
        is_of_kernels=dataset.has_device_tasks,
        is_of_recorded_steps=bool(dataset.once(recorded)),
    )


def _uncounted(measured: Arithmetic) -> list[Uncounted]:
    most = sorted(measured.uncounted_ns.items(), key=lambda each: (-each[1], each[0]))
    return [
        Uncounted(name, missing, min(100 * ns / max(measured.busy_ns, 1), 100) if ns else None)
        for (name, missing), ns in most
    ]


def _steps_counted(steps: StepSet) -> float:
    """How many steps' operators carry these numbers, which may start again with each epoch.

    Without steps, it is the share of the time in which operators were recorded.
    """
    loop, table = steps.loop, steps.loop.steps
    if not loop.has_steps and (sampled := loop.dataset.once(recorded).get(loop.client)):
        return max(int(sampled.when.covered(*table.windows)[0]), 1) / max(table.windows.total, 1)
    return int((np.isin(table.numbers, steps.numbers) & table.has_operators).sum())


def _named(module: Module) -> str:
    """A member of a bare `Sequential` has only a number for its path."""
    return f"{module.path} ({module.type})" if module.path.isdecimal() else module.path


def _rates(work: dict[Any, Work], peak: Peak) -> list[Rate]:
    most = sorted(work.items(), key=lambda each: -each[1].timed_ns)[:ROWS]
    timed = ((name, each.tflops, each.timed_ns) for name, each in most)
    return [Rate(name, rate, peak.percent(rate), ns) for name, rate, ns in timed if rate]
