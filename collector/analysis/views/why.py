"""What `collector why` shows: the answer, where the time goes, and the hardware's limit."""

import textwrap
from collections.abc import Iterator
from typing import Any

import attrs

from collector.analysis.faults.flight.words import Diagnosis
from collector.analysis.findings.answer import Answer, answer
from collector.analysis.findings.faults import dump_finding
from collector.analysis.findings.finding import Finding
from collector.analysis.metrics import Metrics, metrics
from collector.analysis.model.coverage import OwnCost, own_cost, sampled_clients
from collector.analysis.model.hardware.utilisation import Utilisation, utilisation
from collector.analysis.model.model import Model
from collector.analysis.model.range_time import has_only_ranges, range_shares
from collector.analysis.model.roofline.nearness import Nearness, nearness
from collector.analysis.reading.dataset import Dataset, Selection
from collector.analysis.tables import pooled
from collector.analysis.views import scope
from collector.analysis.views.breakdowns import phase_shares
from collector.analysis.views.hardware import hardware_not_checked, hardware_sentences
from collector.analysis.views.hottest_lines import hottest_lines
from collector.analysis.views.idle import IdleView, idle_lines, idle_view
from collector.analysis.views.savings import is_near, nearness_sentences, saving_text
from collector.analysis.views.table_text import wrapped
from collector.text.printable import printable, shortened_apart
from collector.vocabulary.activities import Activity

SHOWN_EVIDENCE, SHOWN_RANGES = 9, 5
LEAST_SHARE, WAITING_SHARE = 0.005, 0.2


@attrs.frozen(kw_only=True)
class Explanation:
    """All that `why` says, before it is made text."""

    answer: Answer
    verdict: str  # what to say where there are no findings
    metrics: Metrics = attrs.Factory(Metrics)
    headline: str = ""
    scope: str = ""  # empty if no time was looked at
    time: list[str] = attrs.Factory(list)  # sentences on where it goes
    idle: IdleView = attrs.Factory(IdleView)
    hardware: Utilisation | None = None
    roofline: Nearness | None = None
    own_cost: OwnCost | None = None  # if collector has traced kernels
    own_cost_sentences: list[str] = attrs.Factory(list)
    has_timeline: bool = True

    @property
    def not_checked(self) -> list[str]:
        is_timed = self.hardware or (self.scope and self.has_timeline)
        return [
            *self.answer.not_checked,
            *(hardware_not_checked(self.hardware) if is_timed else ()),
        ]


def explain(dataset: Dataset) -> Explanation:
    """Ask through `dataset.once`."""
    return dataset.apply(_explain)


def _explain(dataset: Dataset) -> Explanation:
    answered, model = dataset.once(answer), dataset.once(Model)
    if answered.failures:
        return Explanation(answer=answered, verdict="Nothing can be told of why this run is slow.")
    return Explanation(
        answer=answered,
        verdict=_verdict(model),
        metrics=dataset.once(metrics),
        headline=scope.headline(dataset.once(metrics), model) if model.judged else "",
        scope=scope.scope(model),
        time=[*_time_sentences(model), *scope.gpu_sentences(model)] if model.judged else [],
        idle=idle_view(model),
        hardware=dataset.once(utilisation) if model.judged else None,
        roofline=model.once(nearness),
        own_cost=model.whole.once(own_cost),
        own_cost_sentences=scope.own_cost_sentences(model),
    )


def explain_dumps(diagnosis: Diagnosis) -> Explanation:
    """For flight-recorder dumps, which tell of hangs and of no time."""
    findings = list(map(dump_finding, diagnosis.reports))
    answered = Answer(findings=findings, not_checked=diagnosis.not_checked, failures={})
    return Explanation(
        answer=answered, verdict=diagnosis.verdict, scope=diagnosis.scope, has_timeline=False
    )


def _verdict(model: Model) -> str:
    if model.is_outside_the_run:
        return "No finished step or other work lies within what was chosen."
    if not model.judged:
        return "Nothing can be told of why this run is slow."
    if model.other_work or model.lacks_kernels:
        where = " in the steps that differ from the traced ones" * bool(model.devices)
        return f"The host's time shows no cause, and the device was not checked{where}."
    if has_only_ranges(model):
        return "This trace has no kernels or operators: it shows where the time goes, and not why."
    near = " The job is near its hardware's limit." * is_near(model.once(nearness))
    return f"Nothing stands out in what was checked.{near}"


def _time_sentences(model: Model) -> Iterator[str]:
    dataset = model.dataset
    is_narrowed = attrs.evolve(model.chosen, ranks=None) != Selection()
    if phases := phase_shares(model):
        yield f"The host's time goes to: {phases}."
        waiting = model.activities.get(Activity.DEVICE_WAIT, 0) / model.step_ns
        if dataset.is_imported and waiting >= WAITING_SHARE:
            yield f"Within those, it waits for the device for {waiting:.0%} of its time."
    for line in [each for each in hottest_lines(model) if each.location][:1]:
        of = "" if model.has_steps or is_narrowed or dataset.is_imported else " of all but imports"
        start = f"The hottest line has {line.share:.0%}{of} (mostly {line.mostly}), at {line.name}"
        yield f"{start}: {line.location.text}" if line.location.text else f"{start}."
    if _is_mostly_in_ranges(model) and (ranges := range_shares(model)[:SHOWN_RANGES]):
        whose = "The stepping thread's" if model.has_steps else "The busiest thread's"
        yield f"{whose} time goes to these ranges, without those inside them: {_shares(ranges)}."
    yield from _operator_sentences(model, is_narrowed)


def _is_mostly_in_ranges(model: Model) -> bool:
    """Whether a trace's operators and lines would leave most of its time untold."""
    if not model.whole.is_imported or model.whole.has_device_tasks or hottest_lines(model):
        return False
    outside_ns = model.activities.get(Activity.OUTSIDE_OPERATORS, 0)
    return has_only_ranges(model) or outside_ns > model.step_ns / 2


def _operator_sentences(model: Model, is_narrowed: bool) -> Iterator[str]:
    dataset, has_kernels = model.dataset, model.dataset.has_device_tasks
    when = "" if is_narrowed or dataset.is_imported else ", set-up included"
    if dataset.is_imported and has_kernels and model.has_steps and not is_narrowed:
        # Kernels that were launched before the trace have neither a step nor an operator.
        first = min(int(each.numbers.min()) for each in model.judged)
        last = max(int(each.numbers.max()) for each in model.judged)
        if (in_steps := dataset.narrowed(steps=((first, last),))).has_device_tasks and all(
            each.has_steps for each in model.devices
        ):
            dataset = in_steps
    shares = [
        (n["Operator"], n["Share(%)"] / 100) for n in pooled.operators(dataset, 3).to_pylist()
    ]
    if not shares:
        return
    whose = "the recorded operators'" if sampled_clients(dataset) else "operators'"
    whose = "the device's computing" if has_kernels else whose
    yield f"Of {whose} time{when}: {_shares(shares)}."
    types = set(dataset.labels["op_type"].filter(dataset.labels.is_kind("kernel")).to_pylist())
    if dataset.is_imported and len({name in types for name, _ in shares}) > 1:
        yield "A kernel goes by its own name where the trace does not tie it to an operator."


def _shares(shares: list[tuple[str, float]]) -> str:
    shares = shares[:1] + [each for each in shares[1:] if each[1] >= LEAST_SHARE]
    names = shortened_apart([name for name, _ in shares], 60)
    return ", ".join(f"{name} {share:.0%}" for name, (_, share) in zip(names, shares, strict=True))


def finding_lines(findings: list[Finding], width: int, *, is_brief: bool = False) -> Iterator[str]:
    """Numbered. Users' lines are long, and are never broken in a word."""

    def paragraph(text: str, start: str) -> list[str]:
        options: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
        options["subsequent_indent"] = " " * (5 if start.isspace() else 3)
        return textwrap.wrap(printable(text), width, initial_indent=start, **options)

    for number, finding in enumerate(findings, 1):
        yield from paragraph(finding.text, f"{number}. ")
        if not is_brief:
            for each in finding.evidence[:SHOWN_EVIDENCE]:
                yield from paragraph(each, "   ")
            yield from paragraph(f"Try: {finding.advice}", "   ") if finding.advice else ()
            yield from paragraph(saving_text(finding.saving), "   ") if finding.saving else ()


def explanation_lines(view: Explanation, width: int) -> Iterator[str]:
    findings = view.answer.findings
    yield from [*wrapped(width, view.headline), ""] if view.headline else ()
    yield from finding_lines(findings, width) if findings else [view.verdict]
    yield from ["Each saving is for that fix alone."] * (sum(bool(n.saving) for n in findings) > 1)
    yield from idle_lines(view.idle, width)
    if view.time or view.hardware:
        yield ""
        yield from wrapped(width, *view.time, *hardware_sentences(view.hardware))
        yield from wrapped(width, *nearness_sentences(view.roofline))
    yield ""
    yield from wrapped(width, view.scope, *view.own_cost_sentences)
    for each in view.not_checked:
        is_a_name = any(map(str.isupper, each.split()[0][1:]))  # such as NaNs or MFU
        yield from wrapped(
            width, f"Not checked: {each if is_a_name else each[0].lower() + each[1:]}"
        )
