"""The sentences that lead every answer: a run's metrics, and what they cover."""

import statistics
from collections.abc import Callable, Iterator

import numpy as np

from collector.analysis.caveats import own_cost as own_cost_text
from collector.analysis.metrics import Metrics
from collector.analysis.model.coverage import own_cost
from collector.analysis.model.gpus.usage import usage
from collector.analysis.model.loop import StepSet
from collector.analysis.model.model import Model
from collector.analysis.reading.jobs import attempts_by_client
from collector.intervals import Times
from collector.text.units import counted, duration, rate, size

NOTABLE_DIFFERENCE = 0.01  # between a step and a device's window of it
NOTABLE_LEAD = 1.25  # a step at the device's pace over the same on the host


def headline(metrics: Metrics, model: Model) -> str:
    """Such as `Step time 312 ms, MFU 17%. Steps 3-2,000 of 8 ranks.` Empty if none is known."""
    parts = [
        metrics.step_time_ms is not None and f"step time {duration(1e6 * metrics.step_time_ms)}",
        metrics.samples_per_second and f"{rate(metrics.samples_per_second)} samples/s",
        metrics.tokens_per_second and f"{rate(metrics.tokens_per_second)} tokens/s",
        metrics.mfu_percent and f"MFU {rate(metrics.mfu_percent)}%",
        metrics.device_idle_percent is not None
        and f"device idle {metrics.device_idle_percent:.0f}%",
        metrics.data_wait_percent is not None and f"data wait {metrics.data_wait_percent:.0f}%",
        metrics.peak_memory_bytes and f"peak memory {size(metrics.peak_memory_bytes)}",
    ]
    if not (text := ", ".join(each for each in parts if isinstance(each, str))):
        return ""
    text = f"{text[0].upper()}{text[1:]}."
    if metrics.step_time_ms is None:
        return text
    first, last = _numbers(model.judged)[[0, -1]]
    which = f"Step {first:,}" if first == last else f"Steps {first:,}-{last:,}"
    return f"{text} {which}{_whose(model)}."


def _numbers(steps: list[StepSet]) -> Times:
    return np.unique(np.concatenate([each.numbers for each in steps]))


def _whose(model: Model) -> str:
    ranks = {each.loop.rank for each in model.judged}
    whose = f" of {counted(len(ranks), 'rank')}" if len(ranks) > 1 else f" of rank {min(ranks)}"
    has_attempts = any(model.whole.once(attempts_by_client).values())
    text = whose * model.has_ranks + f" in attempt {model.judged[0].loop.attempt}" * has_attempts
    return f"{text} of job {job.number}" if (job := model.dataset.job) else text


def scope(model: Model) -> str:
    """Which time was judged. Empty if none was."""
    if not model.judged:
        return ""
    if not model.has_steps:
        length = duration(max(each.mean_ns for each in model.judged))
        return f"This covers {length}{_whose(model)}, with no steps.{_on_the_device(model)}"
    numbers, first, chosen = _numbers(model.judged), model.judged[0], model.chosen_steps[0]
    which = (
        f"step {numbers[0]:,}" if len(numbers) == 1 else f"steps {numbers[0]:,} to {numbers[-1]:,}"
    )
    if model.whole.is_imported and len(numbers) <= numbers[-1] - numbers[0]:
        which = f"{len(numbers):,} of {which}"
    text = f"This covers {which}{_whose(model)}"
    text += "" if first.loop.steps.is_on_the_host else ", as the device's kernels have them"
    left_out = chosen.only(~np.isin(chosen.rows, model.past_warm_up[0].rows))
    is_partial = chosen.loop.steps.is_partial[left_out.rows]
    # Ranks warm up at their own pace, and a step that any of them has judged is covered.
    warm_up = left_out.only(~is_partial & ~np.isin(left_out.numbers, numbers))
    if earlier := len(_numbers(model.past_warm_up)) - len(numbers):
        text += (
            f", the latest. Slow steps were also looked for in {counted(earlier, 'earlier step')}"
        )
    elif warm_up.size:
        text += f", after {counted(warm_up.size, 'step')} of warm-up"
        text += f" that took {duration(warm_up.time_ns.sum())}" * (warm_up.size > 1)
    if first.with_operators.size < first.size:
        text += f". Operators were recorded in {first.with_operators.size:,} of them"
    for number in left_out.numbers[is_partial]:
        text += (
            f". Step {number:,} is left out, as it ends with the trace, and not as the others do"
        )
    return f"{text}.{_on_the_device(model)}"


def _on_the_device(model: Model) -> str:
    """Sentences where the device's figures, or the host's own clock, differ from the step time."""
    if not model.devices:
        return ""
    text, device_ns = "", model.device_step_ns
    if abs(device_ns - model.step_ns) > NOTABLE_DIFFERENCE * model.step_ns:
        whose = "The mean device's" if len(model.devices) > 1 else "The device's"
        text += f" {whose} figures are of {duration(device_ns)}"
        if not model.has_steps:
            text += "."
        elif any(each.time.is_along_the_hosts_steps for each in model.devices):
            text += ", in the steps that have kernels, without earlier or unrecorded work."
        elif all(each.steps.loop.steps.is_undisturbed.all() for each in model.devices):
            text += ", from a step's first kernel to the next step's."
        else:
            text += ", in the steps that have kernels."
    clock_ns = float(np.mean([each.when.lengths.mean() for each in model.judged]))
    if model.step_ns > NOTABLE_LEAD * clock_ns:
        text += f" The host took {duration(clock_ns)}, and is taken to have run ahead."
    return text


def own_cost_sentences(model: Model) -> list[str]:
    """One on what collector cost the run, or none."""
    cost = model.whole.once(own_cost)
    return [text] if cost and (text := own_cost_text.sentence(cost)) else []


def gpu_sentences(model: Model) -> Iterator[str]:
    """One on all GPUs' own counters, or none."""
    usages = [usage(gpu) for gpu, _ in model.gpus if gpu.count]

    def pooled(name: str, pool: Callable[[list[float]], float] = statistics.fmean) -> float | None:
        values = [getattr(each, name) for each in usages if getattr(each, name) is not None]
        return pool(values) if values else None

    parts = [
        _part("utilisation", "{:.0f}%".format, pooled("utilisation_percent")),
        _part("clock", "{:,.0f} MHz".format, pooled("clock_mhz"), pooled("max_clock_mhz")),
        _part("power", "{:,.0f} W".format, pooled("power_watts"), pooled("limit_watts")),
        _part("peak memory", size, pooled("peak_bytes", max), pooled("total_bytes", max)),
    ]
    if any(parts):
        whose = "GPU counters" if len(usages) == 1 else f"Counters of {len(usages):,} GPUs"
        yield f"{whose}: {', '.join(filter(None, parts))}."


def _part(
    name: str, text: Callable[[float], str], value: float | None, limit: float | None = None
) -> str:
    if value is None:
        return ""
    return f"{name} {text(value)} of {text(limit)}" if limit else f"{name} {text(value)}"
