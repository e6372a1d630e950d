"""Finds a device that is idle, or that only communicates, for much of its time."""

from collections.abc import Iterator

from collector.analysis.findings.evidence import Evidence
from collector.analysis.findings.registry import (
    NOTABLE_SHARE,
    WARNING,
    Finding,
    rule,
)
from collector.analysis.timing import step_time
from collector.text.units import duration

IDLE_SHARE = 0.2


@rule(order=40)
def idle_device(run: Evidence) -> Iterator[Finding]:
    if run.breakdown is None or not len(run.breakdown):
        return
    us = {name: each.mean() for name, each in step_time.on_device_us(run.breakdown).items()}
    whole = sum(us.values())

    def of_a_step(part_us: float) -> str:
        each = "" if run.breakdown["Step"].null_count else " in a step"  # type: ignore[index]
        return f"{duration(1000 * part_us)} of {duration(1000 * whole)}{each}"

    if whole and us["idle"] >= IDLE_SHARE * whole:
        evidence = f"It runs no kernel, copy or collective for {of_a_step(us['idle'])}."
        text = f"The device is idle {us['idle'] / whole:.0%} of the time."
        yield Finding(WARNING, text, evidence, "breakdown")
    if whole and (alone := us["communicating"]) >= NOTABLE_SHARE * whole:
        hidden = us["computing and communicating"] / (us["computing and communicating"] + alone)
        yield Finding(
            WARNING,
            f"Communication that is not overlapped takes {alone / whole:.0%} of the time.",
            f"The device only communicates for {of_a_step(alone)}. "
            f"Computing hides {hidden:.0%} of its communication.",
            "breakdown",
        )
