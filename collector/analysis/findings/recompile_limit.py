"""Finds a function that has hit torch.compile's limit of recompilations, and runs uncompiled.

What the recompilations themselves cost is `recompiling.py`'s matter.
"""

import numpy as np

from collector.analysis.findings.cause import placed
from collector.analysis.findings.causes.flaw import changed, its_work
from collector.analysis.findings.causes.setting import finding_at, matters, saving_of
from collector.analysis.findings.finding import FUSION, SETTING
from collector.analysis.findings.registry import Results, rule
from collector.analysis.model.locations import Location
from collector.analysis.model.model import Model
from collector.analysis.model.roofline.calls import Calls
from collector.analysis.model.roofline.replay import Change, Timeline
from collector.analysis.model.roofline.traffic import Family
from collector.analysis.model.savings import timelines
from collector.analysis.model.stacks import Line
from collector.intervals import Mask
from collector.vocabulary.names import RECOMPILE_LIMIT

_FUSIBLE = (Family.POINTWISE, Family.REDUCTION, Family.NORMALIZATION, Family.COPY, Family.FILL)
_LEFT = (0.75, 0.3)  # of their time once they are compiled, at the most and at the least
_HOST_LEFT = (0.8, 0.4)  # of the cost of calling them
_GRAPH = r"^(Torch-Compiled Region|CompiledFunction|## Call CompiledFxGraph)"


@rule
def recompile_limit(model: Model) -> Results:
    hits = [
        n for n in model.whole.table("torch_compiles").to_pylist() if n["event"] == RECOMPILE_LIMIT
    ]
    if not hits or not model.once(timelines):
        return
    calls = model.once(timelines)[0].calls
    functions = {
        (Line(each["file"], each["line"], each["function"]), each["time_ns"]): each["reason"]
        for each in hits
        if each["process"] == calls.steps.loop.client and each["file"] and each["line"]
    }
    uncompiled = {key: _uncompiled(calls, *key) for key in functions}
    if not any(each.any() for each in uncompiled.values()):
        return
    line, since_ns = max(uncompiled, key=lambda each: calls.share_of(uncompiled[each]))

    def changes(timeline: Timeline) -> tuple[Change, ...]:
        own = timeline.calls
        rows = _uncompiled(own, line, since_ns) & own.is_in(*_FUSIBLE)
        return changed(own, rows, *(each * own["time_ns"] for each in _LEFT), host=_HOST_LEFT)

    if not matters(model, saving := saving_of(model, changes)):
        return
    rows, location = uncompiled[line, since_ns], Location(line)
    fusible = calls.share_of(rows & calls.is_in(*_FUSIBLE))
    reason = functions[line, since_ns]
    yield finding_at(
        model,
        location,
        calls["time_ns"][rows].sum() / calls.sample.time_ns,
        kind=SETTING,
        cause=RECOMPILE_LIMIT,
        text=f"A function has hit the limit of recompilations, and runs uncompiled for "
        f"{calls.share_of(rows):.0%} of {its_work(calls)}. {placed('That is', location)}",
        evidence=(
            *[f"Its last recompilation was for: {reason}"] * bool(reason),
            f"Its operators that a compiler can fuse have {fusible:.0%} of {its_work(calls)}.",
        ),
        advice="Compile it with dynamic=True, or keep changing values in tensors. If it has only "
        "a few more cases, raise torch._dynamo.config.recompile_limit.",
        saving=saving,
        replaces=(FUSION,),
    )


def _uncompiled(calls: Calls, function: Line, since_ns: int) -> Mask:
    """The calls that it makes outside any compiled graph, with their backward passes."""
    catalog = calls.steps.loop.locations.catalog
    name = (function.function or "").partition(",")[0]

    def is_under_it(site: int) -> bool:
        frames = catalog.frames(catalog.site(site).stack_number)
        return any((n.file, n.function.rpartition(".")[2]) == (function.file, name) for n in frames)

    sites = [each for each in np.unique(calls["site"]).tolist() if is_under_it(each)]
    is_later = calls.sample.spans["start_ns"][calls["row"]] >= since_ns
    is_compiled = calls.is_under(calls.sample.labels.matching(_GRAPH))
    return np.asarray(np.isin(calls["site"], sites) & is_later & ~is_compiled)
