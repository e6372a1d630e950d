"""Work that a known fix makes cheaper, as the rules for a busy device or CPU find it."""

from collections.abc import Callable, Iterable, Iterator

import attrs
import numpy as np

from collector.analysis.findings.cause import placed
from collector.analysis.findings.finding import Finding
from collector.analysis.findings.thresholds import LEAST_COST_NS
from collector.analysis.findings.thresholds import FlawLimits as Limit
from collector.analysis.model.locations import Location
from collector.analysis.model.model import Model
from collector.analysis.model.roofline.calls import Bound, Calls
from collector.analysis.model.roofline.replay import Change
from collector.analysis.model.savings import Saving, replayed_saving, timelines
from collector.intervals import Mask
from collector.text.units import duration, flop_rate

CHANGES_NUMBERS = "That changes the numbers, so check the loss."
_BOUNDS = {Bound.COMPUTE: "compute", Bound.MEMORY: "memory", Bound.LAUNCHES: "launch"}


@attrs.frozen(eq=False, kw_only=True)
class Flaw:
    """`what` is a clause such as "Attention is written by hand". Its share and its line follow."""

    kind: str
    cause: str
    what: str
    rows: Mask  # of the calls
    changes: tuple[Change, ...]  # what the fix does at the least, and at the most
    advice: str
    location: Location
    evidence: tuple[str, ...] = ()
    time_ns: float | None = None  # if it is not that of `rows`
    is_told_anyway: bool = False  # however little its fix is sure to save
    is_worse_on_a_gpu: bool = False  # so a job that is only tried out on a CPU is told of it
    is_a_default: bool = False  # torch does it on a CPU unless it is told otherwise


def changed(
    calls: Calls, rows: Mask, *times_ns: np.ndarray | float, host: tuple[float, ...] = (1, 1)
) -> tuple[Change, ...]:
    """A change for each of some new times, which are for all calls or for these in all.

    `host` has, for each, what is left of the cost of making them. No call gets slower.
    """
    old_ns = calls["time_ns"]

    def change(new_ns: np.ndarray | float, host_share: float) -> Change:
        if not isinstance(new_ns, np.ndarray):
            new_ns = old_ns * (new_ns / max(old_ns[rows].sum(), 1))
        time_ns = np.where(rows, np.minimum(new_ns, old_ns), old_ns)
        return Change(time_ns=time_ns, host_share=np.where(rows, host_share, 1))

    return tuple(map(change, times_ns, host))


def hottest(calls: Calls, rows: Mask) -> Location:
    """The place with the most of these calls' time."""
    sites, places = np.unique(calls["site"][rows], return_inverse=True)
    spent: dict[Location, float] = {}
    for site, ns in zip(sites.tolist(), np.bincount(places, calls["time_ns"][rows]), strict=True):
        location = calls.steps.loop.locations.of_site(site)
        spent[location] = spent.get(location, 0) + ns * bool(location)
    return max(spent, key=spent.__getitem__, default=Location())


def slowest(calls: Calls, rows: Mask) -> int:
    return int(np.argmax(calls["time_ns"] * rows))


def its_work(calls: Calls) -> str:
    """Words for the whole that a share of these calls is measured against."""
    return "the device's work" if calls.is_on_a_device else "the time in operators"


def flop_rate_of(calls: Calls, rows: Mask) -> str:
    return flop_rate(calls.flops[rows].sum() / calls["time_ns"][rows].sum() / 1000)


def findings_of(model: Model, measure: Callable[[Calls], Iterable[Flaw]]) -> Iterator[Finding]:
    """For the flaws of the rank that the others wait for, if mending them saves enough."""
    every = [{n.cause: n for n in measure(each.calls)} for each in model.once(timelines)]
    for cause, flaw in every[0].items() if every else ():
        changes = [own[cause].changes if cause in own else () for own in every]
        saving, calls = replayed_saving(model, changes), model.once(timelines)[0].calls
        if _matters(model, calls, flaw, saving):
            yield _finding(model, calls, flaw, saving)


def _matters(model: Model, calls: Calls, flaw: Flaw, saving: Saving) -> bool:
    share = saving[1] if flaw.is_told_anyway else sum(saving) / 2
    if calls.is_on_a_device:
        return share >= Limit.ON_DEVICE_SAVING
    is_steady = model.has_steps and calls.steps.size >= Limit.LEAST_STEPS
    if not is_steady and calls.share_of(flaw.rows) * model.wall_ns < LEAST_COST_NS:
        return False
    if flaw.is_worse_on_a_gpu:
        return True
    least = Limit.DEFAULTS_SAVING if flaw.is_a_default else Limit.ON_HOST_SAVING
    # In a shorter step, much of an operator's time is the cost of recording it.
    return share >= least and share * model.step_ns >= Limit.LEAST_A_STEP_NS


def _finding(model: Model, calls: Calls, flaw: Flaw, saving: Saving) -> Finding:
    spent_ns = calls["time_ns"][flaw.rows].sum() if flaw.time_ns is None else flaw.time_ns
    text = f"{flaw.what}: {spent_ns / calls.sample.busy_ns:.0%} of {its_work(calls)}"
    step_ns = spent_ns / calls.steps.size
    text += f", {duration(step_ns)} a step" if model.has_steps else ""
    bound = calls.bound_of(flaw.rows) if flaw.time_ns is None else None
    text += f", {_BOUNDS[bound]}-bound." if bound else "."
    if location := flaw.location:
        text += f" {placed('It is', location)}"
    share = step_ns / model.step_ns if model.has_steps else spent_ns / calls.sample.time_ns
    return Finding(
        kind=flaw.kind,
        cause=flaw.cause,
        text=text,
        where=location.where,
        user_where=location.user_line and location.user_line.where,
        evidence=tuple(filter(None, flaw.evidence)),
        advice=flaw.advice,
        cost_ns=share * model.wall_ns,
        share=share,
        saving=saving,
        figures={"time_ns": step_ns, "step_ns": model.step_ns},
    )
