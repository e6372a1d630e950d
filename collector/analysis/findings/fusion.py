"""Finds chains of element-wise operators, each of which reads and writes a whole tensor.

One fused kernel takes about as long as the slowest of them. Casts and operators that torch has
fused already are in any healthy model, and so make no chain.
"""

import collections
import os
import statistics
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from collector.analysis.findings.attention import unfused
from collector.analysis.findings.cause import placed
from collector.analysis.findings.causes.flaw import Flaw, changed, findings_of, hottest
from collector.analysis.findings.finding import FUSION
from collector.analysis.findings.registry import Results, rule
from collector.analysis.findings.thresholds import FusionLimits as Limit
from collector.analysis.model.locations import Location
from collector.analysis.model.model import Model
from collector.analysis.model.roofline.calls import Calls
from collector.analysis.model.roofline.traffic import Family
from collector.intervals import Mask, Times
from collector.vocabulary.frameworks import Call

SHOWN = 4
_LINKS = (Family.POINTWISE, Family.REDUCTION, Family.JOIN)
# What a fused kernel takes, at the most and at the least.
_OF_SLOWEST, _OF_SLOWEST_ON_A_CPU = (1.6, 0.6), (1.25, 0.7)
_HOST_CALL_NS = 30_000  # that a compiled function takes on a CPU besides
_COMPILE = "torch.compile"


class _Known(NamedTuple):
    """A chain with one operator of each of `has` looks like this. Constants are not recorded."""

    name: str
    has: tuple[str, ...]
    fix: str
    is_fused_on_a_cpu: bool = True
    is_along_rows: bool = False  # it reduces the last dimension


_KNOWN = (
    _Known("GELU", ("tanh", "pow", "mul"), 'F.gelu(x, approximate="tanh")'),
    _Known("GELU", ("erf", "mul"), "F.gelu(x)"),
    _Known(
        "LayerNorm", ("mean var_mean", "sub", "rsqrt sqrt std"), "F.layer_norm", is_along_rows=True
    ),
    _Known(
        "RMSNorm",
        ("mean", "rsqrt sqrt", "mul div"),
        "F.rms_norm",
        is_fused_on_a_cpu=False,
        is_along_rows=True,
    ),
    _Known("a rotary embedding", ("neg", "cat", "mul"), _COMPILE),
    _Known("softmax", ("exp", "sum", "div"), "F.softmax", is_along_rows=True),
)


class _Chain(NamedTuple):
    """Its calls, and the time of the slowest in each round of any loop that it is."""

    rows: Times
    slowest_ns: float
    rounds: int
    function: int  # that has most of it


@rule
def unfused_chains(model: Model) -> Results:
    return findings_of(model, _flaws)


def chained(calls: Calls) -> Mask:
    return _mask(calls, list(_chains(calls)))


def _mask(calls: Calls, chains: list[_Chain]) -> Mask:
    rows = np.zeros(len(calls), bool)
    for each in chains:
        rows[each.rows] = True
    return rows


def _chains(calls: Calls) -> Iterator[_Chain]:
    is_elsewhere = calls.is_update | unfused(calls).rows | calls.crosses_the_bus
    is_fusible = calls.is_in(*_LINKS, Family.COPY, Family.FILL) & ~is_elsewhere
    is_break = ~is_fusible & ~_does_no_work(calls)
    is_break[1:] |= np.diff(calls.is_backward)
    runs, elements = np.cumsum(is_break), calls.each(lambda each: each.largest.elements)
    is_link = is_fusible & calls.is_in(*_LINKS) & (elements >= Limit.LEAST_ELEMENTS)
    is_long = np.bincount(runs, is_link)[runs] >= Limit.LEAST_LINKS
    rows = np.flatnonzero((is_fusible | ~is_break) & is_long)
    names, functions = calls.each(lambda each: each.short_name), _functions(calls)
    for own in np.split(rows, np.flatnonzero(np.diff(runs[rows])) + 1) if len(rows) else ():
        links = own[is_link[own]]
        links = links[Limit.SIZE_RATIO * elements[links] >= elements[links].max()]
        rounds = _rounds(list(zip(calls["site"][links], names[links], strict=True)))
        if len(set(calls["outer"][links])) >= Limit.LEAST_LINKS * rounds:
            slowest_ns = float(np.sort(calls.usual_ns[links])[-rounds:].sum())
            most = np.bincount(functions[links], calls["time_ns"][links]).argmax()
            # The copies before and after it are part of it only in the same function.
            is_inside = (own >= links[0]) & (own <= links[-1])
            own = own[is_inside | np.isin(functions[own], functions[links])]
            yield _Chain(own, slowest_ns, rounds, int(most))


def _rounds(operators: list[tuple[int, str]]) -> int:
    """A loop over many tensors repeats each of its operators, and one kernel cannot do them all.

    What comes before or after a loop is not repeated, and so only counts if it is most of them.
    """
    repeats = collections.Counter(operators)
    [(commonest, _)] = repeats.most_common(1)
    inside = operators[
        operators.index(commonest) : len(operators) - operators[::-1].index(commonest)
    ]
    return min(statistics.median_low(repeats.values()), *(repeats[each] for each in inside))


def _functions(calls: Calls) -> Times:
    """For each call, a number for the function that made it."""
    locations, numbers = calls.steps.loop.locations, dict[object, int]()
    sites, places = np.unique(calls["site"], return_inverse=True)
    lines = (locations.of_site(each).line for each in sites.tolist())
    # A trace has only the line of a function's definition, and several may have one name.
    keys = (n and (n.file, n.function, n.number * locations.catalog.is_by_function) for n in lines)
    return np.array([numbers.setdefault(each, len(numbers)) for each in keys])[places]


def _does_no_work(calls: Calls) -> Mask:
    """On a CPU, views and autograd's nodes are calls too."""
    if calls.is_on_a_device:
        return np.zeros(len(calls), bool)
    labels = calls["label"]
    mean_ns = np.bincount(labels, calls["time_ns"])[labels] / np.bincount(labels)[labels]
    is_operator = calls.sample.labels.means(Call.TORCH_OPERATOR)[labels]
    return np.asarray(calls.is_in(Family.OTHER) & (~is_operator | (mean_ns < Limit.VIEW_NS)))


def _flaws(calls: Calls) -> Iterator[Flaw]:
    if not (chains := list(_chains(calls))):
        return
    rows, left = _mask(calls, chains), np.ones((2, len(calls)))
    factors = _OF_SLOWEST if calls.is_on_a_device else _OF_SLOWEST_ON_A_CPU
    for own, slowest_ns, rounds, _ in chains:
        fused_ns = np.multiply(factors, slowest_ns)
        fused_ns[0] += rounds * _HOST_CALL_NS * (not calls.is_on_a_device)
        left[:, own] = fused_ns[:, None] / calls.usual_ns[own].sum()
    places = _by_function(calls, chains)[:SHOWN]
    places = [n for n in places if calls.share_of(n) >= Limit.SHOWN * calls.share_of(places[0])]
    known = [_known(calls, each) for each in places]
    yield Flaw(
        kind=FUSION,
        cause="chains",
        what="Chains of element-wise operators are not fused",
        rows=rows,
        changes=changed(calls, rows, *(left * calls["time_ns"]), host=(0.6, 0.2)),
        advice=_advice(calls, places, known),
        location=hottest(calls, places[0]),
        evidence=tuple(_described(calls, *each) for each in zip(places, known, strict=True)),
    )


def _by_function(calls: Calls, chains: list[_Chain]) -> list[Mask]:
    """The most time first."""
    members = collections.defaultdict(list)
    for each in chains:
        members[each.function].append(each)
    places = (_mask(calls, own) for own in members.values())
    return sorted(places, key=lambda each: -calls.share_of(each))


def _known(calls: Calls, rows: Mask) -> _Known | None:
    names = set(calls.each(lambda each: each.short_name)[rows & ~calls.is_backward])
    shapes = {tuple(n.shape) for at in np.flatnonzero(rows).tolist() for n in calls.at(at).tensors}
    reduces_rows = any(shape[-1] > 1 and (*shape[:-1], 1) in shapes for shape in shapes if shape)
    fitting = (each for each in _KNOWN if reduces_rows or not each.is_along_rows)
    return next((n for n in fitting if all(names & set(part.split()) for part in n.has)), None)


def _described(calls: Calls, rows: Mask, known: _Known | None) -> str:
    is_told = rows & calls.is_in(*_LINKS)
    is_told &= ~calls.is_backward | calls.is_backward[is_told].all()
    names = ", ".join(list(dict.fromkeys(calls.each(lambda each: each.short_name)[is_told]))[:8])
    what = f"looks like {known.name} ({names})" if known else f"is {names}"
    return placed(f"{calls.share_of(rows):.0%} {what}", hottest(calls, rows)._replace(text=None))


def _advice(calls: Calls, places: list[Mask], known: list[_Known | None]) -> str:
    def fix(rows: Mask, its: _Known | None) -> str:
        if its and its.fix != _COMPILE and (calls.is_on_a_device or its.is_fused_on_a_cpu):
            return f"if that is {its.name}, write it as {its.fix}"
        return f"put @torch.compile on {_function(hottest(calls, rows))}"

    if all((at := hottest(calls, each)).line != at.user_line for each in places):
        return "Compile the model, as these lines are a library's: model = torch.compile(model)."
    text = "; ".join(dict.fromkeys(map(fix, places, known)))
    return f"{text[0].upper()}{text[1:]}. Or compile the whole model: torch.compile(model)."


def _function(location: Location) -> str:
    if (line := location.line) is None or line.function == "<module>":
        return "a function with these operators"
    return f"{line.function} ({os.path.basename(line.where)})"
