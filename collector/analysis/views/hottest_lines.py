"""The lines that lead the summary, as the mean of all ranks."""

import collections
import os
from typing import NamedTuple

import pyarrow as pa

from collector.analysis.model import line_time
from collector.analysis.model.line_time import LineTime, LineTimes, Owner, Period
from collector.analysis.model.locations import Location
from collector.analysis.model.model import Model
from collector.analysis.model.processes import MAIN
from collector.analysis.model.stacks import FIRST_LINE, Line
from collector.analysis.reading.cells import REAL, TEXT, from_rows
from collector.analysis.tables.lines import NO_LINE
from collector.vocabulary.activities import Activity

LINE_ROWS, OTHER_ROWS = 8, 2
PACKAGE_ROWS = 4  # so that a model's lines leave room for those that the user can edit
LEAST_SHARE, NOTABLE_SHARE = 0.005, 0.05  # for a line, and for time that has none
BACKWARD_SHARE = 0.8  # two thirds is usual
WAITING_SHARE = 0.05  # from this on, it matters what those who are waited for do
UNSEEN_RATIO = 2  # of a wait for others to all the work that was seen
AFTER_SHARE, AFTER_NS = 0.2, 1_000_000_000  # from these on, so does the time after the last step


class HotLine(NamedTuple):
    """One row. `remark` says whose time it is, if it is not the loop's in its steps."""

    location: Location
    ns: int
    share: float
    mostly: str
    note: str | None
    remark: str

    @property
    def name(self) -> str:
        line = self.location.line
        name = f"{_short(line)} {line.function}" if line else NO_LINE
        return f"{name} ({self.remark})" if self.remark else name


def hottest_lines(model: Model, *, only_the_users: bool = False) -> list[HotLine]:
    """With steps, those of the thread that steps. Without, those of any that is not idle."""
    by_rank = model.dataset.once(line_time.line_times)
    times = line_time.over_ranks(by_rank)
    if only_the_users:
        times = _by_users_line(times)
    if not model.has_steps:
        counts_idle = _waits_for_unseen_work(times)
        return _rows(times, LINE_ROWS, counts_idle=counts_idle)
    own = {owner: time for owner, time in times.items() if owner.thread == MAIN}
    loops_ns = sum(
        n for (_, role), n in line_time.judged_ns(model, by_rank).items() if role == MAIN
    )
    wall_ns = loops_ns // max(len({owner.rank for owner in by_rank}), 1)
    rows = _rows(own, LINE_ROWS, whole_ns=wall_ns, counts_idle=True)
    idle_ns = sum(each.spent_ns[Period.JUDGED, Activity.IDLE] for each in own.values())
    data_share = model.activities.get(Activity.DATA, 0) / model.step_ns
    if max(data_share, idle_ns / max(wall_ns, 1)) >= WAITING_SHARE:
        rows += _rows({owner: times[owner] for owner in times if owner not in own}, OTHER_ROWS)
    after_ns = sum(each.during(Period.AFTER).total() for each in own.values())
    if after_ns >= max(AFTER_NS, AFTER_SHARE * wall_ns):
        after = _rows(own, OTHER_ROWS, period=Period.AFTER, counts_idle=True)
        rows += [each._replace(remark="after the last step") for each in after]
    return rows


def _waits_for_unseen_work(times: LineTimes) -> bool:
    """Whether the main thread mostly waits for what has no lines here, such as another program."""
    spent = [(owner, time.during(Period.JUDGED)) for owner, time in times.items()]
    waited_ns = sum(each[Activity.IDLE] for owner, each in spent if owner.thread == MAIN)
    worked_ns = sum(each.total() - each[Activity.IDLE] for _, each in spent)
    return waited_ns > UNSEEN_RATIO * worked_ns or not worked_ns


def lines_table(lines: list[HotLine]) -> pa.Table:
    columns = {"Line": TEXT, "Time(us)": REAL, "Share(%)": REAL}
    columns |= dict.fromkeys(["Mostly", "Text", "From"], TEXT)
    rows = (
        (
            *(each.name, each.ns / 1000, round(100 * each.share, 3), each.mostly),
            each.location.text or (each.note and f"({each.note})"),
            _short(each.location.called_from),
        )
        for each in lines
    )
    table = from_rows(columns, rows)
    return table.drop_columns("From") if table["From"].null_count == len(table) else table


def _by_users_line(times: LineTimes) -> LineTimes:
    """A package's lines count for the user's line that called them."""
    merged: LineTimes = {}
    for owner, time in times.items():
        location = owner.location.of_the_user
        whole = merged.setdefault(owner._replace(location=location), LineTime(time.note))
        whole.spent_ns.update(time.spent_ns)
    return merged


def _rows(
    times: LineTimes,
    count: int,
    *,
    period: Period = Period.JUDGED,
    whole_ns: int = 0,
    counts_idle: bool = False,
) -> list[HotLine]:
    """Shares are of `whole_ns`, or else of all these lines together."""
    spent = {owner: time.during(period) for owner, time in times.items()}
    for each in () if counts_idle else spent.values():
        del each[Activity.IDLE]
    totals = collections.Counter({owner: each.total() for owner, each in spent.items()})
    whole_ns = whole_ns or totals.total()
    return [
        HotLine(
            location=owner.location,
            ns=ns,
            share=ns / whole_ns,
            mostly=mostly(spent[owner], times[owner].note),
            note=times[owner].note,
            remark="" if owner.thread == MAIN else owner.thread,
        )
        for owner, ns in _chosen(totals, count)
        if ns > 0 and ns >= (LEAST_SHARE if owner.location else NOTABLE_SHARE) * whole_ns
    ]


def mostly(spent: collections.Counter[Activity], note: str | None) -> str:
    """What the largest part of a line's time is."""
    operators_ns = sum(spent[each] for each in line_time.IN_OPERATORS)
    # A trace does not show every call that waits.
    running = "Python or waiting" if note == FIRST_LINE else "Python"
    parts = {"operators": operators_ns, running: spent[Activity.PYTHON]}
    parts["waiting"] = sum(spent[each] for each in line_time.WAITS)
    if unsplit_ns := spent[Activity.UNSPLIT]:  # it is like the time that was recorded, if any was
        is_known = operators_ns > spent[Activity.PYTHON]
        parts["operators" if is_known else Activity.UNSPLIT] = unsplit_ns + operators_ns
    largest = max(parts, key=parts.__getitem__)
    # The line of a forward call is also charged with its backward pass, which few would guess.
    is_backward = (
        largest == "operators" and spent[Activity.BACKWARD] > BACKWARD_SHARE * parts[largest]
    )
    return "backward operators" if is_backward else str(largest)


def _chosen(spent: collections.Counter[Owner], count: int) -> list[tuple[Owner, int]]:
    """The hottest, but for a package's lines that would crowd out notable ones of the user's."""
    ordered, least_ns = spent.most_common(), NOTABLE_SHARE / 2 * spent.total()
    in_packages = [each for each in ordered if each[0].location.called_from][:PACKAGE_ROWS]
    own = [each for each in ordered if not each[0].location.called_from and each[1] >= least_ns]
    first = sorted(in_packages + own, key=lambda each: -each[1])
    return sorted(list(dict.fromkeys(first + ordered))[:count], key=lambda each: -each[1])


def _short(line: Line | None) -> str | None:
    return line and os.path.basename(line.where)
