"""The calls that do the work of a few steps, each with its time and the least that it could take.

Operators call each other, so one level is chosen: the outermost whose FLOPs or bytes are known,
and else the innermost. On a device a call's time is that of the kernels that it launched.
"""

import enum
import functools
from collections.abc import Callable

import attrs
import numpy as np

from collector.analysis.model.hardware.calls import costs_of, working_calls
from collector.analysis.model.hardware.inputs import Inputs
from collector.analysis.model.hardware.peaks import TF32, Limits, limits_of
from collector.analysis.model.locations import Location
from collector.analysis.model.loop import StepSet
from collector.analysis.model.model import Model
from collector.analysis.model.roofline.sample import Sample, sample_of
from collector.analysis.model.roofline.traffic import ARITHMETIC, Family, Traffic, traffic
from collector.analysis.model.span_sample import nearest_above
from collector.analysis.model.stacks import Module
from collector.analysis.reading.columns import Columns, numbers, pick
from collector.analysis.reading.labels import Labels
from collector.intervals import Mask, Times
from collector.vocabulary.activities import Activity
from collector.vocabulary.frameworks import Call
from collector.vocabulary.kinds import NONE
from collector.vocabulary.torch_operators import ON_META, TF32_KERNELS

LEAST_NS = 2000  # that a kernel, or a call on the host, takes however little it does


class Bound(enum.StrEnum):
    """What limits a call."""

    COMPUTE = "compute"
    MEMORY = "memory"
    LAUNCHES = "launches"


BOUNDS = tuple(Bound)


@attrs.frozen(eq=False, slots=False)
class Calls:
    """In the order in which the host made them. `calls["time_ns"]` is a column, and these are:

    row, outer   in `sample.spans`: its own span, and that of the outermost operator around it
    label, site  as its span has them
    time_ns      of its kernels, or of the call in a job without a device
    """

    sample: Sample
    columns: Columns
    task_calls: Times  # for each of `sample.tasks`, the call that launched it, or NONE
    traffic: dict[int, Traffic]  # by label
    limits: Limits | None

    def __getitem__(self, column: str) -> Times:
        return self.columns[column]

    def __len__(self) -> int:
        return len(self["row"])

    @property
    def steps(self) -> StepSet:
        return self.sample.steps

    @property
    def is_on_a_device(self) -> bool:
        return self.sample.is_on_a_device

    @functools.cached_property
    def _distinct(self) -> tuple[list[Traffic], Times]:
        labels, places = np.unique(self["label"], return_inverse=True)
        return [self.traffic[each] for each in labels.tolist()], places

    def each(self, measure: Callable[[Traffic], object]) -> np.ndarray:
        """For each call. It is asked once for each label."""
        distinct, places = self._distinct
        return np.array([measure(each) for each in distinct])[places]

    def at(self, row: int) -> Traffic:
        return self.traffic[int(self["label"][row])]

    def is_in(self, *families: Family) -> Mask:
        return self.each(lambda each: each.family in families)

    def is_named(self, *short_names: str) -> Mask:
        return self.each(lambda each: each.short_name in short_names)

    def is_under(self, labels: Mask) -> Mask:
        """Whether a span with one of these labels is the call, or is around it."""
        spans = self.sample.spans
        is_wanted = labels[spans["label"]]
        return np.asarray(
            (is_wanted | (nearest_above(spans["up"], is_wanted) != NONE))[self["row"]]
        )

    def launches(self, labels: Mask) -> Mask:
        """Whether it launched a kernel or a copy with one of these labels."""
        return np.isin(np.arange(len(self)), self.task_calls[labels[self.sample.tasks["label"]]])

    @functools.cached_property
    def is_backward(self) -> Mask:
        return self.is_under(self.sample.labels.means(Activity.BACKWARD))

    @functools.cached_property
    def is_update(self) -> Mask:
        return self.is_under(self.sample.labels.means(Call.UPDATE))

    @functools.cached_property
    def flops(self) -> np.ndarray:
        return self.each(lambda each: float(each.flops))

    @functools.cached_property
    def bytes(self) -> np.ndarray:
        return self.each(lambda each: float(each.bytes))

    @functools.cached_property
    def dtypes(self) -> np.ndarray:
        """What each computes in. TF32 shows in a kernel's name, or in a rate beyond float32's."""
        dtypes = self.each(lambda each: each.dtype).astype(object)
        if self.limits and TF32 in self.limits.tflops:
            is_beyond = self.flops > 1000 * self.limits.tflops["float32"] * self["time_ns"]
            is_tf32 = self.launches(self.sample.labels.matching(TF32_KERNELS)) | is_beyond
            dtypes[is_tf32 & (dtypes == "float32") & self.is_in(*ARITHMETIC)] = TF32
        return dtypes

    @functools.cached_property
    def least_ns(self) -> np.ndarray:
        """A row for each of BOUNDS: the time that this alone takes. All 0 where it is not known."""
        if (limits := self.limits) is None:
            return np.zeros((len(BOUNDS), len(self)))
        is_arithmetic = self.is_in(*ARITHMETIC)
        compute_ns = self.flops / np.vectorize(limits.tflops_for, [float])(self.dtypes) / 1000
        memory_ns = self.each(lambda each: each.bytes / limits.gbps_for(each.bytes))
        is_known = (self.bytes > 0) & ((self.flops > 0) | ~is_arithmetic)
        rows = [compute_ns * is_arithmetic, memory_ns, np.full(len(self), LEAST_NS)]
        # A copy between the host and a device goes over a bus whose speed is not known.
        return np.asarray(np.array(rows) * (is_known & ~self.crosses_the_bus))

    @functools.cached_property
    def crosses_the_bus(self) -> Mask:
        labels = self.sample.labels
        return self.launches(labels.is_kind("memcpy") & ~labels.matching("DtoD"))

    @functools.cached_property
    def bound_ns(self) -> np.ndarray:
        """The least time of each, or 0. A device's caches can beat its memory, so it is capped."""
        return np.asarray(np.minimum(self.least_ns.max(axis=0), self["time_ns"]))

    def bound_of(self, rows: Mask | Times) -> Bound | None:
        """What limits most of these calls' time."""
        least_ns, time_ns = self.least_ns[:, rows], self["time_ns"][rows]
        known_ns = np.bincount(least_ns.argmax(axis=0), time_ns * least_ns.any(axis=0), len(BOUNDS))
        return BOUNDS[known_ns.argmax()] if 2 * known_ns.sum() > time_ns.sum() else None

    @functools.cached_property
    def usual_ns(self) -> np.ndarray:
        """The median time of the calls with its label, which a busy machine hardly moves."""
        _, places = self._distinct
        order = np.lexsort((self["time_ns"], places))
        counts = np.bincount(places)
        return np.asarray(self["time_ns"][order][np.cumsum(counts) - counts // 2 - 1][places])

    def usual_tflops(self, rows: Mask) -> float:
        """The rate at which half of these calls' FLOPs are done, or more."""
        rates, flops = (self.flops / self.usual_ns)[rows] / 1000, self.flops[rows]
        order = np.argsort(rates)
        return float(rates[order][np.searchsorted(np.cumsum(flops[order]), flops.sum() / 2)])

    def share_of(self, rows: Mask | Times) -> float:
        """Of the time in all operators, or in all of a device's kernels and copies."""
        return float(self["time_ns"][rows].sum() / self.sample.busy_ns)

    def has_a_module(self, matches: Callable[[Module], bool]) -> Mask:
        """Whether the call is in such a module, or is of the backward pass of one."""
        site = self.steps.loop.locations.catalog.site
        sites = np.unique(self["site"]).tolist()
        return np.isin(self["site"], [n for n in sites if any(map(matches, site(n).modules))])

    def location(self, row: int) -> Location:
        return self.steps.loop.locations.of_site(int(self["site"][row]))


def sampled_calls(model: Model) -> list[Calls]:
    """Of the rank that waits least for others, and of the one that waits most.

    Empty if no operator of torch's was timed with its shapes. Ask through `model.once`.
    """
    labels = model.whole.labels
    if not (labels.means(Call.TORCH_OPERATOR) & labels.matching(".", "shapes")).any():
        return []
    return calls_of(model)


def calls_of(model: Model) -> list[Calls]:
    """As `sampled_calls`, whether or not they have shapes."""
    by_waiting = sorted(model.judged, key=lambda each: _waited_ns(model, each))
    ends = {each.loop: each for each in by_waiting[:1] + by_waiting[-1:]}
    samples = filter(None, (sample_of(model, each) for each in ends.values()))
    every = (_calls(each, model.whole.once(limits_of)) for each in samples)
    return [each for each in every if len(each)]


def _waited_ns(model: Model, steps: StepSet) -> float:
    waits = (Activity.RANK_WAIT, Activity.COMMUNICATION)
    if devices := model.devices_of(steps):
        return min(each.spent_ns(*waits) / each.total_ns for each in devices)
    return float(sum(steps.loop.activities[each][steps.rows].mean() for each in waits))


def _calls(sample: Sample, limits: Limits | None) -> Calls:
    spans, tasks, labels = sample.spans, sample.tasks, sample.labels
    label, up = spans["label"], spans["up"]
    is_operator = (labels.is_kind("op") & ~labels.matching(ON_META, "details"))[label]
    is_operator &= ~labels.means(Activity.COMMUNICATION)[label]
    costs = costs_of(labels)
    known = _traffic(labels, np.unique(label[is_operator]), costs.flops)
    is_whole = _is_whole(sample, known, working_calls(labels, costs, spans))
    is_inside = nearest_above(up, is_whole) != NONE
    # One that only hands its work on, as for a DTensor or under autocast, would count it again.
    is_unknown = np.isin(label, [n for n, each in known.items() if each.family == Family.OTHER])
    is_call = is_operator & ~is_inside & sample.is_of_the_loop
    is_call &= is_whole | (is_unknown & ~costs.is_arithmetic[label])
    call_above = nearest_above(up, is_call)[tasks["row"]]
    # A kernel of a collective waits for other ranks, whichever operator has launched it.
    call_above[labels.is_kind("communication")[tasks["label"]]] = NONE
    if sample.is_on_a_device:
        time_ns = _time_of_tasks(sample, call_above, known)
    else:
        time_ns = np.where(is_whole, spans["duration_ns"], spans["self_ns"]) * is_call
    rows = np.flatnonzero(time_ns > 0)
    rows = rows[np.argsort(spans["start_ns"][rows], kind="stable")]
    places = np.full(len(up) + 1, NONE)
    places[rows] = np.arange(len(rows))
    outer = nearest_above(up, is_operator & (nearest_above(up, is_operator) == NONE))[rows]
    columns = pick({name: spans[name] for name in ("label", "site")} | {"time_ns": time_ns}, rows)
    columns |= {"row": rows, "outer": np.where(outer == NONE, rows, outer)}
    return Calls(sample, columns, places[call_above], known, limits)


def _traffic(labels: Labels, used: Times, flops: np.ndarray) -> dict[int, Traffic]:
    known = {}
    for row, label in zip(used.tolist(), labels.table.take(used).to_pylist(), strict=True):
        inputs = Inputs.parse(*(label[each] or "" for each in ("shapes", "dtypes", "details")))
        known[row] = traffic(label["name"], inputs, float(flops[row]))
    return known


def _is_whole(sample: Sample, known: dict[int, Traffic], is_arithmetic: Mask) -> Mask:
    """For each span, whether it stands for all that is inside it."""
    label, up = sample.spans["label"], sample.spans["up"]
    is_simple = np.zeros(len(sample.labels), bool)
    is_simple[
        [n for n, each in known.items() if each.family not in (*ARITHMETIC, Family.OTHER)]
    ] = 1
    is_whole = is_simple[label] | is_arithmetic
    # Autocast calls the same operator again, with the dtypes that are really used.
    names = numbers(sample.labels["name"].dictionary_encode().indices)[label]
    above = nearest_above(up, is_whole)
    is_again = is_whole & (above != NONE) & (names == names[above]) & (label != label[above])
    is_again &= _has_other_dtypes(known, label, label[above], is_again)
    is_whole[above[is_again]] = False
    return np.asarray(is_whole & (nearest_above(up, is_whole) == NONE))


def _has_other_dtypes(known: dict[int, Traffic], own: Times, other: Times, asked: Mask) -> Mask:
    differs = np.zeros(len(own), bool)
    pairs = zip(own[asked].tolist(), other[asked].tolist(), strict=True)
    differs[asked] = [known[a].dtype != known[b].dtype and bool(known[a].inputs) for a, b in pairs]
    return differs


def _time_of_tasks(sample: Sample, call_above: Times, known: dict[int, Traffic]) -> Times:
    """For each span. A product's is that of its kernels alone, as its FLOP/s have it elsewhere."""
    tasks, label = sample.tasks, sample.spans["label"]
    is_arithmetic = np.isin(label, [n for n, each in known.items() if each.family in ARITHMETIC])
    counts = sample.labels.is_kind("kernel")[tasks["label"]] | ~is_arithmetic[call_above]
    time_ns = np.bincount(call_above + 1, tasks["duration_ns"] * counts, len(label) + 1)
    return time_ns[1:].astype(np.int64)
