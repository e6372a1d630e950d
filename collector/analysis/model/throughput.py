"""How many samples and tokens the whole job trains on in a step.

Each backward pass outside evaluation ends one micro-batch. In a job that never trains, the step
does. Only some steps of a long run are read.
"""

import collections
import statistics
from collections.abc import Iterator

import attrs
import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from collector.analysis.model.loop import StepSet
from collector.analysis.model.micro_batches import (
    LAYERS,
    RECURRENT,
    Layer,
    MicroBatch,
    Shape,
    micro_batch,
    shapes_in,
)
from collector.analysis.model.model import Model
from collector.analysis.model.span_sample import MAX_RANKS, spread
from collector.analysis.reading.columns import Columns, grouped, only, pick
from collector.analysis.reading.dataset import Dataset
from collector.intervals import Intervals, Times
from collector.vocabulary.activities import Activity
from collector.vocabulary.allocations import STEP_END
from collector.vocabulary.frameworks import Call
from collector.vocabulary.kinds import NONE

FEW_STEPS, CHEAP_SPANS = 8, 100_000  # so many steps are read, or as many as have so many spans
IF_THEY_VARY = 10  # times as many are read if their batches differ
_SHARES_A_BATCH = r"^_?c10d.*::(all_?reduce|reduce_scatter|all_?to_?all)"  # inside a model's call

Step = list[MicroBatch]


@attrs.frozen(eq=False)
class Batches:
    """The whole job's samples and tokens in each of the steps that were read."""

    numbers: Times
    samples: NDArray[np.float64]
    tokens: NDArray[np.float64] | None
    shapes: collections.Counter[str]  # of the micro-batches
    distinct_share: float = 1  # of the samples, that are surely not passed over a second time
    micro_batches: int = 1  # in a usual step of one rank


def batches(model: Model) -> Batches | None:
    """None where shapes are missing or ambiguous. Ask through `model.once`."""
    labels = model.whole.labels
    if not (model.has_steps and labels.is_in("name", *LAYERS).any()):
        return None
    if model.is_a_pipeline:
        return None
    ranks = np.unique([each.loop.rank for each in model.judged])
    read_ranks = spread(ranks, MAX_RANKS)
    recorded = [each.with_operators for each in model.judged if each.loop.rank in read_ranks]
    stored = sum(each.spans_stored for each in model.whole.clients if each.rank in read_ranks)
    longest = max((len(each.loop.steps) for each in recorded), default=0)
    most = max(CHEAP_SPANS * longest // max(stored, 1), FEW_STEPS)
    steps = _read(model, recorded, most)
    if most < longest and len({tuple(step) for _, step in steps}) > 1:
        steps = _read(model, recorded, IF_THEY_VARY * most)
    if not (every := [each for _, step in steps for each in step]):
        return None
    numbers, place = np.unique([number for number, _ in steps], return_inverse=True)

    def of_the_job(counts: list[int]) -> NDArray[np.float64]:
        return np.asarray(len(ranks) * np.bincount(place, counts) / np.bincount(place))

    tokens = of_the_job([sum(each.tokens or 0 for each in step) for _, step in steps])
    return Batches(
        numbers,
        of_the_job([sum(each.samples for each in step) for _, step in steps]),
        tokens if all(each.tokens for each in every) else None,
        collections.Counter(",".join(map(str, each.shape)) for each in every),
        np.average(
            [not each.may_be_a_repeat for each in every], weights=[n.samples for n in every]
        ),
        statistics.median_low(len(step) for _, step in steps),
    )


def largest_inputs(steps: StepSet) -> dict[int, str]:
    """By step, the shapes of the largest batch that was fetched or given to a model.

    Steps with evaluation are left out, as that batch may be the evaluation's.
    """
    loop = steps.loop
    numbers = steps.numbers[loop.activities[Activity.EVALUATION][steps.rows] == 0]
    rows = loop.dataset.once(_step_ends).get(loop.client, {})
    return {number: rows[number] for number in numbers.tolist() if number in rows}


def _step_ends(dataset: Dataset) -> dict[int, dict[int, str]]:
    by_client: dict[int, dict[int, str]] = collections.defaultdict(dict)
    for chunk in dataset.chunks("memory_moments"):
        ends = chunk.filter(pc.equal(chunk["kind"], STEP_END))
        columns = ends.select(["process", "step", "batch_shapes"]).drop_null().to_pydict()
        for client, step, shapes in zip(*columns.values(), strict=True):
            by_client[client][step] = shapes
    return by_client


def _read(model: Model, recorded: list[StepSet], most: int) -> list[tuple[int, Step]]:
    """Up to `most` steps of each loop, with their numbers. Empty if any is ambiguous."""
    every = [each.only(spread(np.arange(each.size), most)) for each in recorded if each.size]
    if not every:
        return []
    reader, steps = _Reader(model.whole), []
    numbers = np.unique(np.concatenate([each.numbers for each in every]))
    dataset = model.whole.narrowed(steps=only(numbers))
    spans = dataset.all_spans(["device", "thread", "start_ns", "duration_ns"], reader.is_wanted)
    for chosen in every:
        is_its = (spans["client"] == chosen.loop.client) & (spans["device"] == NONE)
        inputs = largest_inputs(chosen)
        read = list(reader.steps(chosen, pick(spans, is_its), inputs))
        known = [(number, step) for number, step in read if step is not None]
        if len(known) < len(read) or not _agree(known, inputs):
            return []
        steps += known
    return steps


def _agree(steps: list[tuple[int, Step]], inputs: dict[int, str]) -> bool:
    """Whether the batch mostly has as many rows. A first layer may get frames, patches or nodes."""
    votes = []
    for number, step in (each for each in steps if each[1] and each[0] in inputs):
        rows = {shape[0] for shape in shapes_in(inputs[number])}
        seen = {sum(each.samples for each in step), *(each.shape[0] for each in step)}
        votes.append(bool(rows & {*seen, step[0].samples}))
    return 2 * sum(votes) >= len(votes)


class _Reader:
    """Finds the micro-batches in a loop's spans."""

    def __init__(self, dataset: Dataset) -> None:
        self._labels = labels = dataset.labels
        self._layers: dict[int, Layer] = {}
        self._masks = {
            "layer": labels.is_in("name", *LAYERS) & labels.is_kind("op"),
            "module": labels.is_kind("module"),
            "any layout": labels.is_in("op_type", "MultiheadAttention", "LSTMCell", "GRUCell"),
            "shares": labels.matching(_SHARES_A_BATCH),
            "backward": labels.means(Activity.BACKWARD),
            "update": labels.means(Call.UPDATE),
            "fetch": labels.means(Call.BATCH_FETCH),
        }
        self.is_wanted = np.any(list(self._masks.values()), axis=0)

    def steps(
        self, chosen: StepSet, spans: Columns, inputs: dict[int, str]
    ) -> Iterator[tuple[int, Step | None]]:
        """Each step's number and micro-batches, or None where those are ambiguous."""
        loop = chosen.loop
        spans = pick(spans, np.lexsort((-spans["duration_ns"], spans["start_ns"])))
        spans = pick(spans, chosen.when.holds(spans["start_ns"]) & loop.is_own(spans["thread"]))
        spans = pick(spans, ~loop.overheads[Activity.EVALUATION].holds(spans["start_ns"]))
        spans["row"] = chosen.when.row_at(spans["start_ns"])
        for (row,), inside in grouped(spans, "row"):
            number = int(chosen.numbers[row])
            yield number, self._step(inside, shapes_in(inputs.get(number)))

    def _step(self, spans: Columns, largest_input: list[Shape]) -> Step | None:
        of = {name: pick(spans, mask[spans["label"]]) for name, mask in self._masks.items()}
        passes, calls = (
            Intervals.of(of[each]["start_ns"], of[each]["duration_ns"])
            for each in ("backward", "module")
        )
        # Activation checkpointing calls layers again in the backward pass.
        layers = pick(of["layer"], ~passes.holds(of["layer"]["start_ns"]))
        layers["pass"] = np.searchsorted(passes.start, layers["start_ns"])
        if calls.without(passes).holds(of["shares"]["start_ns"]).any():
            return None  # ranks work on one batch together
        step, ends = [], []
        starts = passes.start if self._masks["backward"].any() else spans["start_ns"][-1:]
        for (at,), forward in grouped(pick(layers, layers["pass"] < len(starts)), "pass"):
            batch = micro_batch(
                list(map(self._layer, forward["label"].tolist())),
                may_be_sequence_first=len(of["any layout"]["label"]) > 0,
            )
            if batch is None or _is_called_again(of["module"], forward["start_ns"]):
                return None
            step.append(batch)
            ends.append(starts[at])
        # A GAN, and an optimizer with a line search, go over one batch several times.
        if len(step) > 1:
            began = of["update"]["start_ns"]
            is_updated = (began < ends[-2]) | (began + of["update"]["duration_ns"] < ends[-1])
            is_split = (sum(each.samples for each in step),) in (n[:1] for n in largest_input)
            fetches = len(of["fetch"]["label"])
            is_reused = 0 < 2 * fetches <= len(step) and largest_input and not is_split
            is_unfetched = not (fetches or is_split)
            # Truncated backpropagation goes over the same samples, piece by piece.
            is_recurrent = any(self._layer(n).name in RECURRENT for n in layers["label"].tolist())
            if is_updated.any() or is_reused or (is_unfetched and is_recurrent):
                return None
            step[1:] = (each._replace(may_be_a_repeat=is_unfetched) for each in step[1:])
        return step if step or not len(starts) else None

    def _layer(self, label: int) -> Layer:
        if label not in self._layers:
            first, second, *_ = [*shapes_in(self._labels["shapes"][label].as_py()), (), ()]
            self._layers[label] = Layer(self._labels["name"][label].as_py(), first, second)
        return self._layers[label]


def _is_called_again(modules: Columns, layer_starts: Times) -> bool:
    """Whether the model is called twice for one backward pass: with two batches, or two views."""
    start, end = modules["start_ns"], modules["start_ns"] + modules["duration_ns"]
    is_within = (end > layer_starts[0]) & (start <= layer_starts[-1])
    called = modules["label"][is_within]
    return len(called) > 0 and bool((called[1:] == called[0]).any())
