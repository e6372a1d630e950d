"""A few usual steps of one loop, with all of their spans."""

import functools

import attrs
import numpy as np

from collector.analysis.model.loop import StepSet
from collector.analysis.model.model import Model
from collector.analysis.model.observed import between_windows
from collector.analysis.model.recording.overhead import recorded
from collector.analysis.model.span_sample import spread, take_sample
from collector.analysis.reading.columns import Columns, numbers, only, pick
from collector.analysis.reading.labels import Labels
from collector.intervals import Intervals, Mask, Times
from collector.vocabulary.activities import INTERLUDES
from collector.vocabulary.kinds import NONE

MAX_STEPS, ENOUGH_SPANS = 12, 150_000
USUAL_RATIO = 3  # of the median step. A longer one has a stall, and says nothing of the others


@attrs.frozen(eq=False, slots=False)
class Sample:
    """`steps` has the one row of a job without steps, and `when` is then the part that was read."""

    steps: StepSet
    when: Intervals  # on the host
    spans: Columns  # with `up`, the row of each one's parent
    is_on_a_device: bool

    @property
    def labels(self) -> Labels:
        return self.steps.loop.dataset.labels

    @functools.cached_property
    def is_of_the_loop(self) -> Mask:
        """For each span, whether it is the host's work for these steps."""
        spans, loop = self.spans, self.steps.loop
        is_its = (spans["device"] == NONE) & loop.is_own(spans["thread"])
        return np.asarray(is_its & self.when.holds(spans["start_ns"]))

    @functools.cached_property
    def tasks(self) -> Columns:
        """The busiest device's kernels and copies, in order, with their `row` and `launch_ns`."""
        spans, up = self.spans, self.spans["up"]
        parent_end_ns = (spans["start_ns"] + spans["duration_ns"])[up]
        is_launched = (up != NONE) & self.when.holds(spans["start_ns"][up])
        is_task = (spans["device"] != NONE) & is_launched
        if is_task.any():
            busy_ns = np.bincount(spans["device"][is_task], spans["duration_ns"][is_task])
            is_task &= spans["device"] == busy_ns.argmax()
        columns = {name: spans[name] for name in ("label", "start_ns", "duration_ns", "up")}
        columns |= {
            "row": np.arange(len(up)),
            "launch_ns": np.minimum(parent_end_ns, spans["start_ns"]),
        }
        tasks = pick(columns, is_task)
        return pick(tasks, np.argsort(tasks["start_ns"], kind="stable"))

    @functools.cached_property
    def busy_ns(self) -> int:
        """In operators, or on a device in all but collectives."""
        if self.is_on_a_device:
            is_work = ~self.labels.is_kind("communication")[self.tasks["label"]]
            return max(int(self.tasks["duration_ns"][is_work].sum()), 1)
        is_operator = self.labels.is_kind("op")[self.spans["label"]] & self.is_of_the_loop
        return max(int(self.spans["self_ns"][is_operator].sum()), 1)

    def time_of(self, rows: Mask | Times) -> Intervals:
        """That some of its spans cover."""
        return Intervals.of(self.spans["start_ns"][rows], self.spans["duration_ns"][rows])

    @property
    def time_ns(self) -> int:
        """How long these steps took, without what collector added."""
        has_steps = self.steps.loop.has_steps
        whole_ns = int(self.steps.time_ns.sum())
        return max(whole_ns if has_steps else min(whole_ns, self.when.total), 1)


def sample_of(model: Model, judged: StepSet) -> Sample | None:
    """None if no step has operators, or on a device none has kernels."""
    loop = judged.loop
    steps = judged.with_operators
    if model.uses_a_device and loop.has_steps:
        steps = steps.only(loop.steps.has_kernels[steps.rows])
    if not (steps.size and loop.steps.is_on_the_host):
        return None
    steps = _usual(steps)
    dataset = model.dataset.narrowed(ranks=only([loop.rank]))
    chosen = steps.numbers[steps.numbers != NONE]
    read = take_sample(dataset, chosen, len(loop.steps), len(chosen))
    record = loop.dataset.clients[loop.client]
    is_own = np.array([dataset.clients[each].client == record.client for each in read.clients])
    spans = _only(read.spans, is_own[read.spans["client"]])
    if loop.has_steps:
        steps = steps.only(np.isin(steps.numbers, read.steps))
    if not len(spans["id"]):
        return None
    when = steps.when if loop.has_steps else _recorded_time(model, steps, spans)
    sample = Sample(steps, when, spans, model.uses_a_device)
    has_work = len(sample.tasks["row"]) or not model.uses_a_device
    return sample if when.total and has_work else None


def _usual(steps: StepSet) -> StepSet:
    loop = steps.loop
    is_plain = np.sum([loop.activities[each] for each in INTERLUDES], 0) <= loop.steps.time_ns / 10
    steps = steps.preferring(is_plain)
    steps = steps.only(steps.time_ns <= USUAL_RATIO * np.median(steps.time_ns))
    spans_a_step = loop.dataset.clients[loop.client].spans_stored / max(
        loop.steps.has_operators.sum(), 1
    )
    most = int(np.clip(ENOUGH_SPANS // max(spans_a_step, 1), 1, MAX_STEPS))
    return steps.only(spread(np.arange(steps.size), most))


def _only(spans: Columns, is_kept: Mask) -> Columns:
    """With each `up` still the row of its parent."""
    new_rows = np.append(np.where(is_kept, np.cumsum(is_kept) - 1, NONE), NONE)
    return pick(spans | {"up": new_rows[spans["up"]]}, is_kept)


def _recorded_time(model: Model, steps: StepSet, spans: Columns) -> Intervals:
    """Of a job without steps: as far as its spans were read, and where they have all detail."""
    loop = steps.loop
    last_ns = (spans["start_ns"] + spans["duration_ns"])[spans["device"] == NONE].max(initial=0)
    when = steps.when.between(0, int(last_ns)).without(between_windows(loop.dataset, loop.client))
    if sampled := loop.dataset.once(recorded).get(loop.client):
        when = when.within(sampled.when)
    windows = loop.dataset.table("windows")
    if model.uses_a_device and len(windows):
        is_its = numbers(windows["process"]) == loop.client
        start_ns, length_ns = (
            numbers(windows[each])[is_its] for each in ("time_ns", "duration_ns")
        )
        when = when.within(Intervals.of(start_ns, length_ns))
    return when.without(Intervals.union(*(loop.overheads[each] for each in INTERLUDES[:1])))
