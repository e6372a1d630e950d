"""Finds cuDNN's tuner at work all through a run, as the convolutions' shapes keep changing."""

from typing import NamedTuple

import numpy as np

from collector.analysis.findings.cause import placed
from collector.analysis.findings.causes.setting import finding_at, matters
from collector.analysis.findings.finding import SETTING
from collector.analysis.findings.registry import Results, rule
from collector.analysis.findings.thresholds import TunerLimits as Limit
from collector.analysis.model.loop import Loop
from collector.analysis.model.model import Model
from collector.analysis.model.setting_lines import line_of
from collector.analysis.reading.columns import Columns, joined, pick
from collector.analysis.reading.settings import settings
from collector.text.units import counted, duration
from collector.vocabulary.activities import Activity
from collector.vocabulary.kinds import NONE
from collector.vocabulary.names import CUDNN_BENCHMARK

# Their shapes are what the tuner keeps its results by. None of them calls another.
_TUNED = r"^aten::((cudnn|miopen)_convolution(_transpose)?|convolution_backward)$"
_COLUMNS = ("device", "site", "start_ns", "duration_ns")


class _FirstCalls(NamedTuple):
    """On the host."""

    spans: Columns  # of each convolution's first call with some shapes
    usual_ns: float  # of the quickest calls, which have not been tuned


@rule
def cudnn_tuner(model: Model) -> Results:
    is_on = model.whole.once(settings).get(CUDNN_BENCHMARK) == "True"
    if not (is_on and model.uses_a_device and model.has_steps and model.judged):
        return
    steps = model.judged[0].with_operators
    if steps.size < Limit.LEAST_STEPS or (first := _first_calls(steps.loop)) is None:
        return
    least_ns = max(Limit.LEAST_NS, Limit.RATIO * first.usual_ns)
    tuned = pick(first.spans, steps.when.holds(first.spans["start_ns"]))
    tuned = pick(tuned, tuned["duration_ns"] >= least_ns)
    rows = np.unique(steps.when.row_at(tuned["start_ns"]))
    # A few shapes are soon all tuned, and then the tuner pays for itself.
    if len(rows) < Limit.LEAST_STEPS or rows[-1] < Limit.STILL_AT * steps.size:
        return
    tuning_ns = float((tuned["duration_ns"] - first.usual_ns).sum())
    share = min(tuning_ns / steps.time_ns.sum(), 1)
    # The tuner first waits for the kernels that are queued, and its choices are a little quicker.
    if not matters(model, saving := (Limit.LEAST_REMOVED * share, share)):
        return
    count, loop = len(tuned["site"]), steps.loop
    slowest = loop.locations.of_site(int(tuned["site"][tuned["duration_ns"].argmax()]))
    location = line_of(model.whole, CUDNN_BENCHMARK, loop.client)
    evidence = f"{counted(count, 'convolution')} with new shapes, in {len(rows):,} of "
    evidence += f"{steps.size:,} steps, took {duration(tuning_ns / count)} each on the host"
    text = f"cuDNN's tuner runs again for each new shape, and takes {share:.0%} of the time."
    yield finding_at(
        model,
        location or slowest,
        share,
        kind=SETTING,
        cause="cudnn benchmark",
        text=text + f" {placed('It is turned on', location)}" * bool(location),
        evidence=(placed(evidence + ", the slowest" * bool(slowest), slowest),),
        advice="Set torch.backends.cudnn.benchmark = False, or pad the inputs to a few sizes.",
        saving=saving,
        steps=steps.numbers[rows],
        figures={"tuning_ns": tuning_ns},
        replaces=(Activity.HOST_OPERATOR,),
    )


def _first_calls(loop: Loop) -> _FirstCalls | None:
    dataset, names = loop.dataset, ["label", "client", *_COLUMNS]
    firsts, quickest_ns = joined([], names), np.inf
    for chunk in dataset.spans(_COLUMNS, dataset.labels.matching(_TUNED)):
        own = pick(chunk, (chunk["client"] == loop.client) & (chunk["device"] == NONE))
        quickest_ns = min(quickest_ns, own["duration_ns"].min(initial=1 << 62))
        both = joined([firsts, own], names)
        both = pick(both, np.argsort(both["start_ns"], kind="stable"))
        firsts = pick(both, np.unique(both["label"], return_index=True)[1])
    if not len(firsts["label"]):
        return None
    # Where no shape ever comes again, no call shows what one takes without the tuner.
    return _FirstCalls(firsts, min(float(quickest_ns), Limit.LEAST_NS / Limit.RATIO))
