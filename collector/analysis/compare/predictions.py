"""What the fixes of one run's findings were predicted to save, against what the next run saved."""

import attrs

from collector.analysis.compare.noise import noise
from collector.analysis.findings.answer import answer
from collector.analysis.model.savings import Saving
from collector.analysis.model.step_costs import Costs
from collector.analysis.reading.dataset import Dataset
from collector.vocabulary.activities import Activity


@attrs.frozen(kw_only=True)
class Prediction:
    """A finding of BASE. `saved` is the share of BASE's time that went, with all that changed."""

    kind: str
    cause: str
    where: str | None
    saving: Saving
    is_gone: bool
    now: str | None  # the cause of a finding of the same kind that only NEW has
    saved: float
    noise: float  # by which `saved` may be off


def predictions(base: Dataset, new: Dataset, both: tuple[Costs, Costs]) -> list[Prediction]:
    """What the machine took is nobody's fix."""
    before = [n for n in base.once(answer).findings if n.cause != Activity.MACHINE]
    if not any(each.saving for each in before):
        return []
    left = {(each.kind, each.cause) for each in new.once(answer).findings}
    came = dict(left - {(each.kind, each.cause) for each in before})
    return [
        Prediction(
            kind=each.kind,
            cause=each.cause,
            where=each.user_where or each.where,
            saving=each.saving,
            is_gone=(each.kind, each.cause) not in left,
            now=came.get(each.kind),
            saved=round(_saved(*both), 4),
            noise=round(noise(both[0].step_ns, both[1].step_ns) / both[0].step_ns.mean, 4),
        )
        for each in before
        if each.saving
    ]


def _saved(base: Costs, new: Costs) -> float:
    """For each sample, where those are known. Tokens would count padding as work."""
    ratio = new.step_ns.mean / base.step_ns.mean
    if base.batches and new.batches:
        ratio *= float(base.batches.samples.mean() / new.batches.samples.mean())
    return 1 - ratio
