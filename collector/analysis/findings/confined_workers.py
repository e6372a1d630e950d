"""Finds a loop that waits for data because its workers all have the same one core."""

from collector.analysis.findings.cause import placed
from collector.analysis.findings.causes.describe import describe
from collector.analysis.findings.causes.loading import FREE_THE_WORKERS, confinement
from collector.analysis.findings.causes.setting import each_step, finding_at, matters
from collector.analysis.findings.finding import SETTING
from collector.analysis.findings.registry import Results, rule
from collector.analysis.model.busy_lines import helpers_of
from collector.analysis.model.locations import Hotspot
from collector.analysis.model.model import Model
from collector.analysis.model.savings import partly
from collector.analysis.model.setting_lines import line_of
from collector.vocabulary.activities import Activity
from collector.vocabulary.names import AFFINITY

_SPOT = Hotspot(Activity.DATA)


@rule
def confined_workers(model: Model) -> Results:
    steps = max(model.judged, key=lambda each: each.series(_SPOT.subject).mean(), default=None)
    if steps is None or not (share := float(steps.series(_SPOT.subject).mean() / steps.mean_ns)):
        return
    if (confined := confinement(steps.loop, steps.when)) is None:
        return
    # The loop's own work stays, and the workers' is spread over as many cores as they can fill.
    gained = min(share, 1 - 1 / confined.speed_up)
    if model.devices:
        gained = min(gained, model.idle_parts.get(Activity.DATA, 0) / model.device_step_ns)
    if not matters(model, saving := partly(gained)):
        return
    location = line_of(model.whole, AFFINITY, *helpers_of(steps.loop))
    loading = describe(steps.loop, _SPOT, steps.when)
    text = f"The loader's workers are confined to one core of {confined.cores}, and {share:.0%} of "
    text += f"{each_step(model)} is a wait for data."
    evidence = f"They could keep {confined.wanted:.1f} cores busy, and more of them cannot help."
    yield finding_at(
        model,
        location or loading.spot.location,
        share,
        kind=SETTING,
        cause="affinity",
        text=text + f" {placed('Their affinity is set', location)}" * bool(location),
        evidence=tuple(filter(None, (evidence, loading.text))),
        advice=FREE_THE_WORKERS,
        saving=saving,
        replaces=(Activity.DATA,),
    )
