"""What was different about two runs before any time is compared: shapes, versions and settings."""

import collections

import attrs

from collector.analysis.model.model import Model
from collector.analysis.model.throughput import Batches, batches, largest_inputs
from collector.analysis.reading.dataset import Dataset
from collector.analysis.reading.settings import settings
from collector.analysis.reading.shape_text import elements, readable
from collector.analysis.reading.sums import sums
from collector.analysis.reading.totals import totals
from collector.vocabulary.names import DEVICE_NAME

SHAPES, SETTING, BATCH = "shapes", "setting", "batch"
LEAST_RATIO = 1.1  # of the inputs' mean size, where shapes vary from step to step
_OPERATORS = 5  # the most expensive


@attrs.frozen(kw_only=True)
class Changed:
    """One thing that is not the same in both. A setting that is not set is None."""

    kind: str
    name: str
    base: str | None
    new: str | None
    text: str


def what_changed(base: Dataset, new: Dataset) -> list[Changed]:
    models = [each.once(Model) for each in (base, new)]
    known = [read for each in models if (read := each.once(batches))]
    changed = (_batches(models, known) or _operators(base, new)) + _accumulation(known)
    a, b = (_settings(each) for each in (base, new))
    # A trace knows only its device, and the first release nothing.
    names = a.keys() | b.keys() if "python" in a and "python" in b else a.keys() & b.keys()
    for name in sorted(names, key=lambda each: (each != DEVICE_NAME, each.lower())):
        if a.get(name) != b.get(name):
            text = f"{name} went from {a.get(name, 'none')} to {b.get(name, 'none')}."
            changed.append(
                Changed(kind=SETTING, name=name, base=a.get(name), new=b.get(name), text=text)
            )
    return changed


def _settings(dataset: Dataset) -> dict[str, str]:
    return dataset.once(settings) | {"ranks": str(len({each.rank for each in dataset.clients}))}


class _Shapes(collections.Counter[str]):
    """How often each was seen."""

    @property
    def usual(self) -> str:
        return self.most_common(1)[0][0]

    @property
    def mean_size(self) -> float:
        return sum(count * elements(text) for text, count in self.items()) / self.total()

    def differs_from(self, other: "_Shapes") -> bool:
        low, high = sorted((self.mean_size, other.mean_size))
        is_fixed = all(each[each.usual] > each.total() / 2 for each in (self, other))
        return self.usual != other.usual and (is_fixed or high > LEAST_RATIO * low)


def _accumulation(known: list[Batches]) -> list[Changed]:
    if len({each.micro_batches for each in known}) < 2:
        return []
    before, after = (str(each.micro_batches) for each in known)
    text = f"Gradient accumulation went from {before} to {after} micro-batches a step."
    return [Changed(kind=SHAPES, name="micro-batches", base=before, new=after, text=text)]


def _batches(models: list[Model], known: list[Batches]) -> list[Changed]:
    are_known = len(known) == len(models)
    a, b = (_Shapes(each.shapes) for each in known) if are_known else map(_largest_inputs, models)
    if not (a and b and a.differs_from(b)):
        return []
    before, after = readable(a.usual), readable(b.usual)
    (rows, _, rest), (new_rows, _, new_rest) = (
        n.usual.partition(";")[0].partition(",") for n in (a, b)
    )
    text = f"The batch went from {before} to {after}."
    # The first axis may be the sequence's.
    samples = {each.samples.mean() for each in known}
    if rest == new_rest and rows != new_rows and (len(samples) > 1 or not known):
        text = f"The batch went from {rows} to {new_rows}: {before} to {after}."
    return [Changed(kind=SHAPES, name=BATCH, base=before, new=after, text=text)]


def _largest_inputs(model: Model) -> _Shapes:
    return _Shapes(text for each in model.judged for text in largest_inputs(each).values())


def _operators(base: Dataset, new: Dataset) -> list[Changed]:
    """The most expensive of those whose calls mostly have shapes that the other run lacks."""
    a, b = _operator_shapes(base), _operator_shapes(new)
    for name in [each for each in b if each in a][:_OPERATORS]:
        gone, come = (
            _Shapes({k: n for k, n in x.items() if k not in y})
            for x, y in ((a[name], b[name]), (b[name], a[name]))
        )
        is_most = gone.total() > a[name].total() / 2 and come.total() > b[name].total() / 2
        is_set_up = min(a[name].total(), b[name].total()) < min(_steps(base), _steps(new), 3)
        if is_most and not is_set_up and gone.differs_from(come):
            before, after = readable(gone.usual), readable(come.usual)
            text = f"The inputs of {name} went from {before} to {after}."
            return [Changed(kind=SHAPES, name=name, base=before, new=after, text=text)]
    return []


def _operator_shapes(dataset: Dataset) -> dict[str, _Shapes]:
    """The most expensive operator first."""
    labels = dataset.labels
    wanted = labels.is_kind("op", "kernel") & labels.matching("[0-9]", "shapes")
    names, texts = labels.first_of("origin", "op_type", "name"), labels["shapes"]
    shapes: dict[str, _Shapes] = collections.defaultdict(_Shapes)
    spent: collections.Counter[str] = collections.Counter()
    for (label,), (count, ns) in sums(
        totals(dataset, ["self_ns"], wanted), ["label"], "self_ns"
    ).items():
        shapes[name := names[label].as_py()][texts[label].as_py()] += count
        spent[name] += ns
    return {name: shapes[name] for name, _ in spent.most_common()}


def _steps(dataset: Dataset) -> int:
    return max((each.size for each in dataset.once(Model).chosen_steps), default=0)
