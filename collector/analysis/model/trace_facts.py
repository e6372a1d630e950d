"""What an importer has found out about a process's trace as a whole."""

import collections

from collector.analysis.reading.dataset import Dataset
from collector.vocabulary.names import PARTIAL_STEP, THINNED


def partial_steps(dataset: Dataset, client: int) -> list[int]:
    """The numbers of the steps that the trace's end has cut short or drawn out."""
    return _numbers(dataset, client, PARTIAL_STEP)


def is_thinned(dataset: Dataset, client: int) -> bool:
    """Whether most of its events were taken out, so that a time without any tells nothing."""
    return removed_operators(dataset, client) > 0


def removed_operators(dataset: Dataset, client: int) -> int:
    """How many a thinned trace lacks at least. Zero for any other."""
    return sum(_numbers(dataset, client, THINNED))


def _numbers(dataset: Dataset, client: int, name: str) -> list[int]:
    if not dataset.clients[client].imported:
        return []
    values = dataset.once(_facts).get((client, name), [])
    return [int(each) for each in values if each.isdecimal()]


def _facts(dataset: Dataset) -> dict[tuple[int, str], list[str]]:
    by_key = collections.defaultdict(list)
    for fact in dataset.table("facts").to_pylist():
        by_key[fact["process"], fact["name"]].append(fact["value"] or "")
    return by_key
