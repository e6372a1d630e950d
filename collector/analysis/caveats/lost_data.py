"""What a reader must be told before trusting a run's numbers."""

from collections.abc import Iterator, Sequence

from collector.analysis.caveats import coverage, jobs, sampling
from collector.analysis.model.coverage import Folding, folding
from collector.analysis.reading.dataset import Dataset
from collector.text.units import duration
from collector.vocabulary.clients import ClientRecord, Counts
from collector.vocabulary.warnings import SAMPLED, Loss, with_kind


def counts(clients: Sequence[ClientRecord], what: str) -> Counts:
    """The sums for `spans` or `dumps`."""
    fates = ("recorded", "stored", "filtered", "dropped")
    return Counts(
        **{fate: sum(getattr(each, f"{what}_{fate}") for each in clients) for fate in fates}
    )


def warnings(dataset: Dataset) -> list[str]:
    """All of a run's warnings, each once. Those that tell of missing data are a `Loss`.

    It checks every file. Ask after reading the data, which may find more in an old run.
    """
    for folder in dataset.folders:
        folder.check()
    sampled = sampling.caveats(dataset)
    # They say more than the stored note does, and an export that was imported has them twice.
    said = (SAMPLED, *sampled) if sampled else ()
    texts = [
        *_drops(dataset.of_job(None).clients),
        *_unfinished(dataset.clients),
        *_missing_ends(dataset),
        *_folding(dataset),
        *jobs.caveats(dataset),
        *sampled,
        *coverage.caveats(dataset),
        *(each for each in _stored_warnings(dataset) if not each.endswith(said)),
        *(problem for folder in dataset.folders for problem in folder.problems),
    ]
    return list(dict.fromkeys(texts))


def lasting_warnings(dataset: Dataset) -> list[str]:
    """Those that an export must carry, as its own events do not show them."""
    shown_again = {*coverage.caveats(dataset), *_unfinished(dataset.clients)}
    return [each for each in warnings(dataset) if each not in shown_again]


def _drops(clients: Sequence[ClientRecord]) -> Iterator[str]:
    for what in ("spans", "dumps"):
        sums = counts(clients, what)
        if sums.dropped:
            yield Loss(f"{sums.dropped:,} of {sums.recorded:,} {what} were dropped.")
    if dropped := sum(each.attributes_dropped for each in clients):
        yield Loss(f"the attributes of {dropped:,} spans were dropped.")
    if dropped := sum(each.rows_dropped for each in clients):
        yield Loss(f"{dropped:,} marks, samples or counters were dropped.")


def _unfinished(clients: Sequence[ClientRecord]) -> Iterator[str]:
    if count := sum(each.spans_unfinished for each in clients):
        some = "1 span was" if count == 1 else f"{count:,} spans were"
        yield f"{some} still open at a process's end. Unfinished spans are in no statistic."


def _missing_ends(dataset: Dataset) -> Iterator[str]:
    states = {state for folder in dataset.folders for state in folder.part_states}
    if "live" in states:
        yield "the run is still being recorded; this is what has arrived so far."
    if cut := [each for each in dataset.clients if each.state == "cut"]:
        who = ", ".join(f"rank {each.rank} (pid {each.pid})" for each in cut[:3])
        if len(cut) > 3:
            who += f" and {len(cut) - 3} more"
        died = " The service was killed." if states & {"crashed", "recovered"} else ""
        yield Loss(f"the tail is unknown for {who}: the connection ended early.{died}")


def folded_by(folded: Folding) -> str:
    """What has folded a run's old spans, as the subject of a sentence."""
    if not folded.for_room:
        return "--keep-last"
    return "--keep-last or the disk limit" if folded.by_age else "the disk limit"


def _folding(dataset: Dataset) -> Iterator[str]:
    if (folded := dataset.once(folding)) is None:
        return
    removed = f" and removed {folded.dumps:,} dumps" if folded.dumps else ""
    yield (
        f"{folded_by(folded)} has folded {folded.spans:,} older spans{removed}"
        f"{f': {folded.for_room[0]}' if folded.for_room else '.'} "
        "Those spans count only in the statistics by name, and only for the whole run. "
        "The samples, marks and attributes of their time are gone. "
        "Means and shares of steps are of the latest ones."
    )
    if cut := folded.cut_step:
        yield (
            f"step {cut[0]:,} took {duration(cut[1])}, longer than any that is kept whole. "
            "Its beginning is folded, so figures of steps leave it out."
        )


def _stored_warnings(dataset: Dataset) -> Iterator[str]:
    for folder in dataset.folders:
        for row in folder.table("warnings").to_pylist():
            yield with_kind(row["text"], row["kind"])
