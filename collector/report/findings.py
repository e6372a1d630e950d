"""What a reader should know first, in plain words. `docs/report.md` gives the thresholds."""

from collections.abc import Iterator

import attrs
import numpy as np

from collector.analysis import step_time
from collector.analysis.cells import duration
from collector.analysis.faults import detail_lines, headline
from collector.analysis.steps import across_ranks, warm_up
from collector.report.content import Content
from collector.report.series import memory_lines

IDLE_SHARE = 0.2
NOTABLE_SHARE = 0.1  # of a step: for a wait, for communication, and for a rank's extra work
OUTLIER_RATIO, OUTLIER_SPREADS = 2.0, 6
MIN_STEPS = 8
GROWTH_BYTES, GROWTH_SHARE = 32 << 20, 0.05
MAX_FAULTS = 5

_HOST_WAITS = {
    step_time.DATA: ("waits for input", "More loader workers, or cheaper loading, would help."),
    step_time.GARBAGE: ("collects garbage", "gc.freeze() after set-up often helps."),
    step_time.COMPILATION: ("compiles", "TORCH_LOGS=recompiles says why."),
}


@attrs.frozen
class Finding:
    level: str  # error, warning or note
    headline: str
    evidence: str
    section: str = ""  # that shows it
    lines: list[str] = attrs.field(factory=list)


def findings(content: Content) -> list[Finding]:
    rules = (_faults, _nans, _state, _device, _slow_rank, _host_waits, _outliers, _memory_growth)
    found = [finding for rule in rules for finding in rule(content)]
    return sorted(found, key=lambda each: ("error", "warning", "note").index(each.level))


def _faults(content: Content) -> Iterator[Finding]:
    for report in content.faults[:MAX_FAULTS]:
        level = "warning" if report.get("recovered") else "error"
        innermost = [each["spans"][-1]["name"] for each in report.get("threads", ())]
        evidence = f"It was in {', '.join(innermost[:3])}." if innermost else ""
        yield Finding(level, _sentence(headline(report)), evidence, "", list(detail_lines(report)))
    if (more := len(content.faults) - MAX_FAULTS) > 0:
        yield Finding("error", f"There were {more:,} more faults.", "`collector faults` has them.")


def _nans(content: Content) -> Iterator[Finding]:
    for first in content.nans[:1]:
        known = {"Module": first.module, "Backward of": first.forward_operator}
        known |= {"Line": first.source, "Its tensors": first.path}
        lines = [f"{title}: {text}" for title, text in known.items() if text]
        yield Finding("error", _sentence(first.headline()), first.detail or "", "", lines)


def _state(content: Content) -> Iterator[Finding]:
    if not content.spans.stored:
        evidence = "Nothing that it recorded passed the capture options."
        usual = "The job must import torch, or mark its work with collector.span."
        yield Finding("warning", "The run is empty.", evidence if content.spans.filtered else usual)
    for text in content.warnings:
        if any(word in text for word in ("dropped", "tail is unknown", "are torn", "are missing")):
            yield Finding("warning", "Data was lost.", _sentence(text))
        else:
            yield Finding("note", _sentence(text), "")
    for name, error in content.failures.items():
        yield Finding("warning", f"The part {name!r} could not be made.", f"{error!r:.300}")


def _device(content: Content) -> Iterator[Finding]:
    if content.breakdown is None or not len(content.breakdown):
        return
    us = {name: each.mean() for name, each in step_time.on_device_us(content.breakdown).items()}
    whole = sum(us.values())

    def of_a_step(part_us: float) -> str:
        each = "" if content.breakdown["Step"].null_count else " in a step"  # type: ignore[index]
        return f"{duration(1000 * part_us)} of {duration(1000 * whole)}{each}"

    if whole and us["idle"] >= IDLE_SHARE * whole:
        evidence = f"It runs no kernel, copy or collective for {of_a_step(us['idle'])}."
        text = f"The device is idle {us['idle'] / whole:.0%} of the time."
        yield Finding("warning", text, evidence, "breakdown")
    if whole and (alone := us["communicating"]) >= NOTABLE_SHARE * whole:
        hidden = us["computing and communicating"] / (us["computing and communicating"] + alone)
        yield Finding(
            "warning",
            f"Communication that is not overlapped takes {alone / whole:.0%} of the time.",
            f"The device only communicates for {of_a_step(alone)}. "
            f"Computing hides {hidden:.0%} of its communication.",
            "breakdown",
        )


def _slow_rank(content: Content) -> Iterator[Finding]:
    if len(work := step_time.work_by_rank(content.times, content.breakdown)) < 2:
        return
    rank = max(work, key=work.__getitem__)
    others = float(np.median([each for key, each in work.items() if key != rank]))
    if work[rank] - others > NOTABLE_SHARE * work[rank]:
        evidence = (
            f"It takes {duration(work[rank])} a step outside communication, against "
            f"{duration(others)} for the others."
        )
        yield Finding("warning", f"Rank {rank} is slower than the others.", evidence, "steps")


def _host_waits(content: Content) -> Iterator[Finding]:
    found, lengths = across_ranks(content.steps)
    early = found[: warm_up(found, lengths)]
    waits = dict(_HOST_WAITS)
    if content.breakdown is None:
        waits[step_time.COMMUNICATION] = ("communicates, with no operator running,", "")
    steady = [(each, ~np.isin(each.steps, early)) for each in content.times]
    whole = sum(int(each.durations_ns[rows].sum()) for each, rows in steady)
    count = sum(int(rows.sum()) for _, rows in steady)
    for activity, (verb, remedy) in waits.items() if whole else ():
        spent = sum(int(each.spent_ns[activity][rows].sum()) for each, rows in steady)
        if spent >= NOTABLE_SHARE * whole:
            evidence = f"That is {duration(spent / count)} of {duration(whole / count)}"
            evidence += f"{' in a step' * bool(len(found))}. {remedy}"
            text = f"The job {verb} {spent / whole:.0%} of the time."
            yield Finding("warning", text, evidence.strip(), "breakdown")


def _outliers(content: Content) -> Iterator[Finding]:
    found, lengths = across_ranks(content.steps)
    skipped = warm_up(found, lengths)
    found, lengths = found[skipped:], lengths[skipped:]
    if len(found) < MIN_STEPS:
        return
    low, median, high = np.quantile(lengths, [0.25, 0.5, 0.75])
    slow = np.flatnonzero(
        lengths > max(OUTLIER_RATIO * median, median + OUTLIER_SPREADS * (high - low))
    )
    if not len(slow):
        return
    slow = slow[np.argsort(-lengths[slow], kind="stable")]
    listed = ", ".join(f"step {found[at]} took {duration(lengths[at])}" for at in slow[:3])
    evidence = f"The median is {duration(median)}, and {listed}."
    extra = {
        (activity, each.rank): float(spent[each.steps == found[slow[0]]].max() - np.median(spent))
        for each in content.times
        if found[slow[0]] in each.steps
        for activity, spent in each.spent_ns.items()
    }
    # The other ranks wait for the one with the cause.
    causes = {key: ns for key, ns in extra.items() if key[0] != step_time.COMMUNICATION}
    if causes and max(causes.values()) > (lengths[slow[0]] - median) / 2:
        activity, rank = max(causes, key=causes.__getitem__)
        where = f", on rank {rank}" if content.ranks > 1 else ""
        evidence += f" What grew most in step {found[slow[0]]}: {activity}{where}."
    text = f"{len(slow):,} of {len(found):,} steps took far longer than the rest."
    yield Finding("warning", text, evidence, "timeline")


def _memory_growth(content: Content) -> Iterator[Finding]:
    """The floor of every fifth must rise, so that start-up, one jump and a sawtooth are no leak."""
    for name, own in memory_lines(content.memory):
        if len(own["size_bytes"]) < 10:
            continue
        pieces = np.array_split(np.arange(len(own["size_bytes"])), 5)[1:]
        rows = [at[own["size_bytes"][at].argmin()] for at in pieces]
        floors = own["size_bytes"][rows]
        growth, seconds = floors[-1] - floors[0], np.ptp(own["time_ns"][rows]) / 1e9
        is_steady = np.diff(floors).min() > growth / 10
        if is_steady and seconds and growth >= max(GROWTH_BYTES, GROWTH_SHARE * floors[0]):
            evidence = (
                f"On {name}, its floor rose from {floors[0] / 2**20:,.0f} MiB to "
                f"{floors[-1] / 2**20:,.0f} MiB in {duration(seconds * 1e9)}."
            )
            yield Finding("warning", "Memory keeps growing.", evidence, "memory")
            return


def _sentence(text: str) -> str:
    is_word = text.partition(" ")[0].isalpha()  # and not a file's name
    return (text[:1].upper() + text[1:] if is_word else text).removesuffix(".") + "."
