"""How far a run is from its hardware's limit, in sentences."""

from collections.abc import Iterator

from collector.analysis.model.hardware.inputs import Missing
from collector.analysis.model.hardware.utilisation import Rate, Uncounted, Utilisation
from collector.analysis.model.span_sample import MAX_SPANS
from collector.text.printable import shortened
from collector.text.units import flop_rate

SHOWN_NAMES = 2  # for each cause
_CAUSES = {
    Missing.SHAPES: "the shapes were not recorded",
    Missing.SETTINGS: "the strides, padding or causal masking were not recorded",
    Missing.SPARSITY: "how many products the sparse tensors need is not known",
    Missing.LENGTHS: "the lengths of the sequences are in tensors, which are not recorded",
    Missing.MASK: "the contents of the block mask are not recorded",
    Missing.FORMULA: "collector has no formula for such an operator",
    Missing.OPERATOR: "a graph or an unknown operator launched these kernels",
}


def hardware_sentences(usage: Utilisation | None) -> Iterator[str]:
    if usage is None:
        return
    if usage.tflops is not None:
        yield _job_rate(usage, usage.tflops)
    # The rates of a small part of the work would be taken for the job's.
    elif (usage.covered_percent or 0) <= _uncounted_percent(usage.uncounted):
        return
    if ((usage.counted or usage).percent_of_peak or 0) > 100:
        yield "The operators exceed the peak, so it is not this hardware's for their dtype."
    is_whole = usage.tflops is not None
    text = "That counts matrix products, convolutions and attention"
    if usage.counted:
        text = f"{text}, which" if is_whole else "The operators whose FLOPs are known"
        text += f" are {_share(usage, usage.covered_percent or 0)}"
        text += f" and reach {_words(usage.counted)}"
    yield f"{text}."
    for what, rates in (("shape", usage.shapes), ("module", usage.modules)):
        for each in rates[:1]:
            yield f"The {what} with the most time in those is {each.name}, at {_words(each)}."


def hardware_not_checked(usage: Utilisation | None) -> Iterator[str]:
    if usage is None:
        yield "FLOP/s: no product, convolution or attention of PyTorch's was timed with its shapes."
        return
    by_cause: dict[Missing, list[Uncounted]] = {}
    for each in usage.uncounted:
        by_cause.setdefault(each.missing, []).append(each)
    what = "FLOP/s and MFU" if usage.tflops is None else "A small part of the FLOPs"
    for missing, group in by_cause.items():
        names = ", ".join(shortened(each.name, 60) for each in group[:SHOWN_NAMES])
        names += f" and {len(group) - SHOWN_NAMES} more" * (len(group) > SHOWN_NAMES)
        if percent := _uncounted_percent(group):
            names += f" ({_share(usage, percent)})"
        yield f"{what}: {names} could not be counted, as {_CAUSES[missing]}."
    if usage.tflops is not None and usage.peak_tflops is None:
        hardware = usage.device or "this hardware"
        yield f"MFU: its maker's peak for {hardware} is not known. Give --peak-tflops."


def _job_rate(usage: Utilisation, tflops: float) -> str:
    one = "device" if usage.is_of_kernels else "process"
    who = f"The job's mean {one}" if usage.is_a_mean else "The job"
    time = "the time that was recorded" if usage.is_of_recorded_steps else "all of its time"
    time = "the step time" if usage.has_steps else time
    text = f"{who} does {flop_rate(tflops)} over {time}"
    if usage.peak_tflops is not None:
        peak = "given peak" if usage.is_peak_given else f"{usage.device}'s dense 16-bit peak"
        mfu = _percent(usage.percent_of_peak or 0)
        text += f": MFU {mfu}, against the {peak} of {flop_rate(usage.peak_tflops)}"
    return f"{text}."


def _uncounted_percent(uncounted: list[Uncounted]) -> float:
    return sum(each.percent or 0 for each in uncounted)


def _share(usage: Utilisation, percent: float) -> str:
    busy = "compute kernels" if usage.is_of_kernels else "operators"
    start = f" in the first {MAX_SPANS:,} spans" * usage.is_of_the_start
    return f"{'under 1' if percent < 1 else round(percent)}% of the time in {busy}{start}"


def _percent(percent: float) -> str:
    return f"{percent:.3g}%" if percent < 100 else f"{percent:,.0f}%"


def _words(rate: Rate) -> str:
    text, percent = flop_rate(rate.tflops), rate.percent_of_peak
    return text if percent is None else f"{text} ({_percent(percent)} of the peak)"
