"""Finds work that is spent on padding: beyond the longest of a batch, or up to it."""

import math
from typing import NamedTuple

import numpy as np

from collector.analysis.findings.cause import placed
from collector.analysis.findings.causes.flaw import changed, its_work
from collector.analysis.findings.causes.setting import finding_at, matters, saving_of
from collector.analysis.findings.finding import PADDING, Finding
from collector.analysis.findings.registry import Results, rule
from collector.analysis.findings.thresholds import PaddingLimits as Limit
from collector.analysis.model.locations import Location
from collector.analysis.model.loop import StepSet
from collector.analysis.model.model import Model
from collector.analysis.model.roofline.calls import Calls
from collector.analysis.model.roofline.replay import Change, Timeline
from collector.analysis.model.roofline.traffic import Family, Tensor, Traffic
from collector.analysis.model.savings import Saving, timelines
from collector.analysis.reading.columns import numbers, pick
from collector.intervals import Mask
from collector.vocabulary.activities import Activity

_COUNTS = ("sequences", "width", "longest", "tokens")
Size = tuple[int, int]  # of a batch: its sequences, and its width


class _Batches(NamedTuple):
    """Those that one loop has counted."""

    sequences: np.ndarray
    width: np.ndarray
    longest: np.ndarray
    tokens: np.ndarray
    weights: np.ndarray  # later ones are counted less often, and so each stands for more
    source: str

    def mean(self, values: np.ndarray) -> float:
        return float(np.average(values, weights=self.weights))

    def left(self, lengths: np.ndarray, power: int = 1) -> float:
        """Of work that goes with that power of the width, if the batches had these widths."""
        new, old = (self.mean(self.sequences * n**power) for n in (lengths, self.width))
        return new / old

    @property
    def mean_length(self) -> np.ndarray:
        return np.asarray(self.tokens / self.sequences)


@rule
def padding(model: Model) -> Results:
    if not len(model.whole.table("padding")) or not model.once(timelines):
        return
    calls = model.once(timelines)[0].calls
    if (batches := _counted(calls.steps)) is None or _has_a_fixed_width(calls):
        return
    if batches.left(batches.longest) <= Limit.TO_THE_LONGEST:
        saving = saving_of(model, lambda each: _changes(each, is_sorted=False))
        if matters(model, saving):
            yield _finding(model, calls, batches, saving, is_sorted=False)
            return
    if batches.left(batches.mean_length) <= Limit.REAL_SHARE:
        saving = saving_of(model, lambda each: _changes(each, is_sorted=True))
        if matters(model, saving):
            yield _finding(model, calls, batches, saving, is_sorted=True)


def _counted(steps: StepSet) -> _Batches | None:
    loop = steps.loop
    table = loop.dataset.table("padding").sort_by("time_ns")
    rows = {name: numbers(table[name], 0) for name in ("process", "time_ns", *_COUNTS)}
    rows["row"] = np.arange(len(table))
    is_kept = (rows["process"] == loop.client) & (np.min([rows[n] for n in _COUNTS], axis=0) > 0)
    rows = pick(rows, is_kept & ~loop.overheads[Activity.EVALUATION].holds(rows["time_ns"]))
    if len(rows["row"]) < Limit.LEAST_BATCHES:
        return None
    step = np.searchsorted(loop.steps.windows.end, rows["time_ns"])
    weights = np.maximum(np.gradient(step), 1)
    source = str(table["source"][int(rows["row"][-1])].as_py())
    sequences, width, longest, tokens = (rows[name].astype(float) for name in _COUNTS)
    return _Batches(sequences, width, longest, tokens, weights, source)


def _powers(calls: Calls, batches: _Batches) -> np.ndarray:
    """For each call, with which power of the batch's width its work grows: 0, 1 or 2."""
    sizes = set(zip(map(int, batches.sequences), map(int, batches.width), strict=True))
    if len({width for _, width in sizes}) > 1:  # the sampled steps have widths of their own
        lookups = (calls.at(int(row)) for row in np.flatnonzero(calls.is_in(Family.LOOKUP)))
        ids = (each.inputs[-1].shape for each in lookups if each.inputs)
        sizes |= {(n[0], n[1]) for n in ids if len(n) == 2 and n[0] in batches.sequences}
    # Labels are shifted by one, and so are the inputs of some jobs.
    sizes |= {(sequences, width - 1) for sequences, width in sizes if width > 2}
    is_its = ~calls.is_update & _is_before_a_decoder(calls)
    return np.asarray(calls.each(lambda each: _power(each, sizes)) * is_its)


def _embedded(calls: Calls) -> dict[int, Tensor]:
    """By call, the embeddings of a batch of sequences."""
    lookups = np.flatnonzero(calls.is_in(Family.LOOKUP) & ~calls.is_backward).tolist()
    outputs = {row: calls.at(row).output for row in lookups}
    return {row: each for row, each in outputs.items() if each and len(each.shape) == 3}


def _has_a_fixed_width(calls: Calls) -> bool:
    """Whether a layer takes each sequence's embeddings as one row, so that it needs that width."""
    flat = [[n.shape[0], math.prod(n.shape[1:])] for n in _embedded(calls).values()]
    takes_one = calls.each(lambda each: bool(each.inputs) and each.inputs[0].shape in flat)
    return bool((takes_one & calls.is_in(Family.PRODUCT) & ~calls.is_backward).any())


def _is_before_a_decoder(calls: Calls) -> Mask:
    """A second sequence, which is embedded after the first layers, has a padding of its own."""
    embedded, everything = _embedded(calls), np.ones(len(calls), bool)
    if not embedded:
        return everything
    first, *others = embedded
    layers = first + np.flatnonzero(calls.is_in(Family.PRODUCT)[first:])
    # The next pass begins with the first lookup's site again.
    again = next((row for row in others if calls["site"][row] == calls["site"][first]), len(calls))
    batch, _, features = embedded[first].shape
    for row in (each for each in others if len(layers) and layers[0] < each < again):
        if embedded[row].shape[::2] == [batch, features]:
            site = calls.steps.loop.locations.catalog.site
            before = {site(each).modules for each in calls["site"][first:row].tolist()}
            sites = [n for n in np.unique(calls["site"]).tolist() if site(n).modules in before]
            return np.isin(calls["site"], sites)
    return everything


def _power(call: Traffic, sizes: set[Size]) -> int:
    power = 0
    for shape in (each.shape for each in call.tensors):
        for sequences, width in sizes:
            others = math.prod(shape) // width
            has_width = len(shape) > 1 and width in shape and others % sequences == 0
            # A matrix of weights may have a side as long as the batch is wide.
            has_width &= len(shape) > 2 or sequences in shape
            is_square = list(shape[-2:]) == [width, width] and others // width > sequences
            if has_width and (is_square or call.family == Family.ATTENTION):
                return 2
            power |= has_width or sequences * width in shape
    return power


def _changes(timeline: Timeline, *, is_sorted: bool) -> tuple[Change, ...]:
    calls = timeline.calls
    if (batches := _counted(calls.steps)) is None:
        return ()
    widths = [batches.longest] * 2
    if is_sorted:
        widths = [Limit.SORTED_RATIO * batches.mean_length, batches.mean_length]
    powers = _powers(calls, batches)
    most_ns, least_ns = (
        np.array([batches.left(width, each) for each in range(3)])[powers] * calls["time_ns"]
        for width in widths
    )
    # Smaller calls are less efficient: weights are read as before, and a launch costs as much.
    most_ns += Limit.STAYS * (calls["time_ns"] - most_ns)
    return changed(calls, powers > 0, most_ns, least_ns)


def _finding(
    model: Model, calls: Calls, batches: _Batches, saving: Saving, *, is_sorted: bool
) -> Finding:
    powers, padded = _powers(calls, batches), 1 - batches.left(batches.mean_length)
    width, longest, length = map(
        batches.mean, (batches.width, batches.longest, batches.mean_length)
    )
    text = f"{padded:.0%} of the tokens are padding: a batch is {width:,.0f} wide, its longest "
    text += f"sequence has {longest:,.0f} tokens, and the mean one {length:,.0f}."
    location = _where_it_enters(calls, powers)
    evidence = [f"That is from `{batches.source}`, in {len(batches.width):,} batches."]
    growth = f"{calls.share_of(powers > 0):.0%} of {its_work(calls)} grows with the width"
    if (square := calls.share_of(powers == 2)) >= 0.01:
        growth += f", {square:.0%} with its square"
    advice = (
        "Pad each batch to its longest sequence: pad_sequence(batch, batch_first=True) in the "
        'collate_fn, or padding="longest" for a tokenizer. Compiled code needs dynamic=True then.'
    )
    if is_sorted:
        advice = (
            "Batch sequences of like length, as transformers' LengthGroupedSampler does, or pack "
            "several into one row. That changes the batches, so check the loss."
        )
    return finding_at(
        model,
        location,
        padded * calls["time_ns"][powers > 0].sum() / calls.sample.time_ns,
        kind=PADDING,
        cause="uneven lengths" if is_sorted else "fixed width",
        text=text + f" {placed('The model gets it', location)}" * bool(location),
        evidence=(*evidence, f"{growth}."),
        advice=advice,
        saving=saving,
        figures={"padding_share": padded, "width": width, "longest": longest},
    )


def _where_it_enters(calls: Calls, powers: np.ndarray) -> Location:
    """The user's line that calls the model with it."""
    locations = calls.steps.loop.locations
    sites = map(locations.catalog.site, calls["site"][powers > 0].tolist())
    stack = next((each.stack for each in sites if each.stack.calls_model), None)
    line = stack and stack.calls_model
    return Location(line, locations.catalog.statement(line)) if line else Location()
