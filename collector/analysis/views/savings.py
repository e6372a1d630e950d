"""What a fix saves, and how near a job is to its bound, in sentences."""

import os
from collections.abc import Iterator

from collector.analysis.compare.predictions import Prediction
from collector.analysis.findings.thresholds import FlawLimits
from collector.analysis.model.roofline.calls import Bound
from collector.analysis.model.roofline.nearness import Nearness
from collector.analysis.model.savings import Saving
from collector.text.units import percent_range

MOSTLY_FLOAT32 = 50  # percent of the time, from which a CPU's bfloat16 is pointed out


def saving_text(saving: Saving) -> str:
    return f"Saves {percent_range(*saving)} of the time."


def is_near(near: Nearness | None) -> bool:
    return near is not None and near.percent >= 100 * FlawLimits.NEAR_THE_BOUND


def nearness_sentences(near: Nearness | None) -> Iterator[str]:
    if near is None or near.percent < 1:
        return
    parts = ((near.by_bound[each], each) for each in Bound)
    told = ", ".join(f"{share:.0f}% for {bound}" for share, bound in parts if share >= 0.5)
    yield (
        "At the hardware's peaks, its operators as they are written would need "
        f"{near.percent:.0f}% of the time: {told}."
    )
    if (near.float32_percent or 0) >= MOSTLY_FLOAT32:
        yield (
            f"Products in float32 take {near.float32_percent:.0f}% of the time, and this CPU is "
            'quicker at bfloat16. torch.autocast("cpu") would use that, and changes the numbers.'
        )


def prediction_sentences(predictions: list[Prediction]) -> Iterator[str]:
    if not (gone := [each for each in predictions if each.is_gone]):
        return
    for each in gone:
        what = each.kind + f" ({each.cause})" * (each.cause != each.kind)
        at = f" at {os.path.basename(each.where)}" if each.where else ""
        predicted = percent_range(*each.saving)
        fate = f"has become `{each.kind} ({each.now})`" if each.now else "is gone"
        yield f"BASE's finding `{what}`{at} {fate}. Its fix was predicted to save {predicted}."
    saved = gone[0].saved
    if saved < 0:
        yield f"NEW saves nothing: it takes {-saved:.0%} longer."
        return
    text = f"NEW saves {saved:.0%}"
    if len(gone) > 1:
        yield f"{text} with all of them. Savings do not add up."
        return
    low, high = (round(100 * each) for each in gone[0].saving)
    came, noise = round(100 * saved), 100 * gone[0].noise
    verdict = "less than" if came < low else "more than" if came > high else "as"
    is_near_it = verdict != "as" and low - noise <= came <= high + noise
    yield f"{text}, {verdict} predicted{' but within noise of that' * is_near_it}."
