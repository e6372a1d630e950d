"""What an importer has found out about a process's trace as a whole."""

from collector.analysis.reading.dataset import Dataset
from collector.vocabulary.names import PARTIAL_STEP, THINNED


def partial_steps(dataset: Dataset, client: int) -> list[int]:
    """The numbers of the steps that the trace's end has cut short or drawn out."""
    return [int(each) for each in _values(dataset, client, PARTIAL_STEP) if each.isdecimal()]


def is_thinned(dataset: Dataset, client: int) -> bool:
    """Whether most of its events were taken out, so that a time without any tells nothing."""
    return bool(_values(dataset, client, THINNED))


def _values(dataset: Dataset, client: int, name: str) -> list[str]:
    if not dataset.clients[client].imported:
        return []
    facts = dataset.table("facts").to_pylist()
    return [n["value"] or "" for n in facts if (n["process"], n["name"]) == (client, name)]
