"""A finding, and the order of its kinds."""

from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from collector.analysis.findings.cause import Cause
from collector.analysis.model import locations
from collector.analysis.model.locations import Subject
from collector.vocabulary.activities import Activity

FAULT, NAN, LEAK, LOSS = "fault", "nan", "leak", "lost data"
DIVERGENCE, SPIKE = "divergence", "loss spike"
SLOW_STEPS, SLOWDOWN, SLOW_RANK, IDLE = "slow steps", "slowdown", "slow rank", "idle device"
THROTTLING, SHARED_DEVICE, DEVICE_ERROR = "throttling", "shared device", "device error"
COPY, RESTART = "copy", "restart"
PRECISION, ATTENTION, FUSION, ALIGNMENT = "precision", "attention", "fusion", "alignment"
OPTIMIZER, LAYOUT, SLOW_KERNEL = "optimizer", "layout", "slow kernel"
SETTING, PADDING, ALLOCATOR = "setting", "padding", "allocator"

MAX_LISTED = 20  # steps or ranks
# Those that cost time stand between NAN and LEAK, by what their fixes save. The machine's time is
# in their costs too, and is not the job's fault.
_ORDER = {FAULT: -2, DEVICE_ERROR: -2, NAN: -1, DIVERGENCE: -1, SPIKE: -1}
_ORDER |= {LEAK: 1, Activity.MACHINE: 2, LOSS: 3}


def _whole(number: float) -> int:
    return round(float(number))


def _listed(numbers: Iterable[int]) -> tuple[int, ...]:
    return tuple(sorted({int(each) for each in numbers})[:MAX_LISTED])


def _share(share: float | None) -> float | None:
    return None if share is None else round(min(float(share), 1), 4)


def _saving(saving: tuple[float, float] | None) -> tuple[float, float] | None:
    return saving and (round(min(max(saving[0], 0), 1), 4), round(min(max(saving[1], 0), 1), 4))


def _figures(figures: Mapping[str, float]) -> dict[str, float]:
    return {n: _whole(each) if n.endswith("_ns") else float(each) for n, each in figures.items()}


@attrs.frozen(kw_only=True)
class Finding:
    """One thing that is wrong with a run: its cause, location and cost, and what to try.

    `cost_ns` is the time that it cost in all, and `share` that as a share of wall time. They are 0
    and None if its cost is not time. `saving` has the least and the most of that wall time which
    its fix saves, or is None. `where` is `path:line`, or None, and `user_where` the
    innermost line in the user's own files. `steps` and `ranks` are empty if it is about all of
    them. `figures` has the numbers of its text, by name.
    """

    kind: str = attrs.field(converter=str)
    text: str
    cost_ns: int = attrs.field(default=0, converter=_whole)
    where: str | None = None
    cause: str = attrs.field(default=attrs.Factory(lambda own: own.kind, True), converter=str)
    evidence: tuple[str, ...] = ()
    advice: str = ""
    steps: tuple[int, ...] = attrs.field(default=(), converter=_listed)
    ranks: tuple[int, ...] = attrs.field(default=(), converter=_listed)
    share: float | None = attrs.field(default=None, converter=_share)
    saving: tuple[float, float] | None = attrs.field(default=None, converter=_saving)
    user_where: str | None = attrs.Factory(lambda own: locations.user_where(own.where), True)
    figures: dict[str, float] = attrs.field(factory=dict, converter=_figures, hash=False)
    _subject: Subject = attrs.field(default=(), repr=False, eq=False)
    # The kinds, and the causes of an idle device, that are only its effects.
    _replaces: tuple[str, ...] = attrs.field(default=(), repr=False, eq=False)


def caused(kind: str, headline: str, cause: Cause, *evidence: str, **fields: Any) -> Finding:
    """A headline, and then its cause."""
    location = cause.spot.location
    return Finding(
        kind=kind,
        text=f"{headline} {cause.text}".strip(),
        where=location.where,
        user_where=location.user_line and location.user_line.where,
        cause=cause.spot.activity,
        evidence=(*cause.evidence, *filter(None, evidence)),
        advice=cause.advice,
        subject=cause.spot.subject,
        **fields,
    )


def as_dict(finding: Finding) -> dict[str, Any]:
    return attrs.asdict(finding, filter=lambda field, _: not field.name.startswith("_"))


def ranked(findings: list[Finding]) -> list[Finding]:
    """Of two that are about the same thing, the one stays that says when or on which rank."""
    telling = (SLOW_RANK, SLOWDOWN, SLOW_STEPS)

    def is_told_better(each: Finding) -> bool:
        effect = each.cause if each.kind == IDLE else each.kind
        if any(effect in n._replaces and n.cost_ns >= each.cost_ns / 3 for n in findings):
            return True
        # Who gets the GIL is a matter of luck, so steps differ for no reason of their own.
        is_uneven = (each.kind, each.cause) == (SLOW_STEPS, Activity.DATA)
        is_uneven |= each.cause == Activity.UNKNOWN
        if is_uneven and any(other.kind == Activity.GIL for other in findings):
            return True
        better = telling[: telling.index(each.kind)] if each.kind in telling else telling
        same = (n for n in findings if n.kind in better and n._subject == each._subject != ())
        return any(other.cost_ns >= each.cost_ns / 3 for other in same)

    def order(each: Finding) -> tuple[int, float, int]:
        kind = each.cause if each.cause == Activity.MACHINE else each.kind
        return _ORDER.get(kind, 0), -sum(each.saving or ()), -each.cost_ns

    return sorted((each for each in findings if not is_told_better(each)), key=order)


def sentence(text: str) -> str:
    """A message, with a capital letter and a full stop."""
    is_word = text.partition(" ")[0].isalpha()  # and not a file's name
    return (text[:1].upper() + text[1:] if is_word else text).removesuffix(".") + "."
