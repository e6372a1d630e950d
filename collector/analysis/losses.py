"""What a reader must be told before trusting a run's numbers."""

from collections.abc import Sequence

from collector.analysis import coverage, launches
from collector.analysis.dataset import Dataset
from collector.protocol.packets import Counts
from collector.store.schema import ClientRecord


def counts(clients: Sequence[ClientRecord], what: str) -> Counts:
    """The sums for `spans` or `dumps`."""
    fates = ("recorded", "stored", "filtered", "dropped")
    return Counts(
        **{fate: sum(getattr(each, f"{what}_{fate}") for each in clients) for fate in fates}
    )


def warnings(dataset: Dataset) -> list[str]:
    """It checks every file. Ask after reading the data, which may find more in an old run."""
    for folder in dataset.folders:
        folder.check()
    clients, found = dataset.clients, []
    for what in ("spans", "dumps"):
        if (sums := counts(clients, what)).dropped:
            found.append(f"{sums.dropped:,} of {sums.recorded:,} {what} were dropped.")
    if dropped := sum(each.attributes_dropped for each in clients):
        found.append(f"the attributes of {dropped:,} spans were dropped.")
    if dropped := sum(each.rows_dropped for each in clients):
        found.append(f"{dropped:,} marks, samples or counters were dropped.")
    if unfinished := sum(each.spans_unfinished for each in clients):
        some = "1 span was" if unfinished == 1 else f"{unfinished:,} spans were"
        found.append(f"{some} still open at a process's end. Unfinished spans are in no statistic.")
    states = [state for folder in dataset.folders for state in folder.part_states]
    if "live" in states:
        found.append("the run is still being recorded; this is what has arrived so far.")
    if cut := [each for each in clients if each.state == "cut"]:
        who = ", ".join(f"rank {each.rank} (pid {each.pid})" for each in cut[:3])
        who += f" and {len(cut) - 3} more" if len(cut) > 3 else ""
        died = " The service was killed." if {"crashed", "recovered"} & set(states) else ""
        found.append(f"the tail is unknown for {who}: the connection ended early.{died}")
    if histories := [each for folder in dataset.folders for each in folder.histories]:
        spans, dumps = (
            sum(getattr(each, what) for each in histories) for what in ("spans", "dumps")
        )
        found.append(
            f"--keep-last has folded {spans:,} older spans"
            + f" and removed {dumps:,} dumps" * bool(dumps)
            + ". Those spans count only in the statistics by name, and only for the whole run."
        )
    found += launches.caveats(dataset)
    found += coverage.caveats(dataset)
    found += dataset.table("warnings")["text"].to_pylist()
    found += [problem for folder in dataset.folders for problem in folder.problems]
    return list(dict.fromkeys(found))


def lasting_warnings(dataset: Dataset) -> list[str]:
    """Those that an export must carry, as its own events do not show them."""
    shown_again = coverage.caveats(dataset)
    return [w for w in warnings(dataset) if w not in shown_again and "still open at" not in w]
