"""What each attempt of a job did, and what its restarts cost."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from collector.analysis.model.loop import Loop, loops
from collector.analysis.model.model import Model
from collector.analysis.reading.dataset import Dataset
from collector.analysis.reading.jobs import attempts_by_client, invocations_by_client
from collector.vocabulary import names
from collector.vocabulary.activities import Activity


class Attempt(NamedTuple):
    """The figures are those of its `loops`, the longest first. It may have failed without any."""

    number: int
    loops: list[Loop]
    ranks: int
    downtime_ns: int | None = None  # from its last step, or its beginning, to the next attempt's
    redone_steps: int | None = 0  # that a later attempt took again. None if nothing shows that
    redone_ns: int | None = 0
    # Where those are None: the steps after the latest checkpoint that it may have resumed from.
    least_redone_steps: int | None = None
    least_redone_ns: int = 0

    @property
    def steps(self) -> int:
        return len(self.loops[0].steps) if self.loops else 0


def attempts(model: Model) -> list[Attempt]:
    """Of all ranks and steps. Ask through `model.once`."""
    numbers, every = model.whole.once(attempts_by_client), []
    stepping = sorted(
        (n for n in model.whole.once(loops) if n.has_steps), key=lambda n: -len(n.steps)
    )
    for number in range(max(numbers.values(), default=0) + 1):
        own = [each for each in stepping if each.attempt == number]
        ranks = {each.rank for each in model.whole.clients if numbers[each.client] == number}
        every.append(Attempt(number, own, len(ranks)))
    for ended, resumed in itertools.pairwise([each for each in every if each.loops]):
        every[ended.number] = _with_redone(ended, resumed, _resume_points(model, resumed, every))
    extents = [_extent(model, each) for each in every] if len(every) > 1 else []
    known = [(number, extent) for number, extent in enumerate(extents) if extent]
    for (number, (_, end_ns)), (_, (next_ns, _)) in itertools.pairwise(known):
        every[number] = every[number]._replace(downtime_ns=max(next_ns - end_ns, 0))
    return every


def _extent(model: Model, attempt: Attempt) -> tuple[int, int] | None:
    """Of its steps. One that has none is only its beginning, as all of its time is downtime."""
    if attempt.loops:
        return attempt.loops[0].steps.windows.extent
    numbers, clients = model.whole.once(attempts_by_client), model.whole.clients
    told = invocations_by_client(model.whole)
    own = (n for n in clients if numbers[n.client] == attempt.number and n.client in told)
    times = [ns + n.clock_offset_ns for n in own if (ns := told[n.client].since_ns)]
    return (min(times), min(times)) if times else None


def _with_redone(ended: Attempt, resumed: Attempt, points: set[tuple[int, int]]) -> Attempt:
    """By the job's own numbers if those go on, and else by the checkpoint that was loaded."""
    table = ended.loops[0].steps
    if first := resumed.loops[0].steps.numbers[0] * resumed.loops[0].has_all_steps:
        firsts = {int(first)}
    else:
        firsts = {step if attempt == ended.number else 0 for attempt, step in points}
    unknown = ended._replace(redone_steps=None, redone_ns=None)
    saves = ((n, end) for n in ended.loops for end in n.overheads[Activity.CHECKPOINT].end[-1:])
    if not (candidates := firsts or {_first_step_after(*each) for each in saves}):
        return unknown
    is_lost = table.numbers >= max(candidates)
    steps, ns = int(is_lost.sum()), int(table.time_ns[is_lost].sum())
    if len(firsts) == 1:
        return ended._replace(redone_steps=steps, redone_ns=ns)
    return unknown._replace(least_redone_steps=steps, least_redone_ns=ns)


def _first_step_after(loop: Loop, ns: int) -> int:
    """The number of the first that had not ended by then."""
    later = loop.steps.numbers[loop.steps.windows.end > ns]
    return int(later[0] if len(later) else loop.steps.numbers[-1] + 1)


def _resume_points(model: Model, resumed: Attempt, every: list[Attempt]) -> set[tuple[int, int]]:
    """For each file that it loaded as it began: the attempt that saved it, and its next step."""
    files, saved = model.whole.once(_files), dict[str, tuple[int, int]]()
    for loop in (loop for each in every[: resumed.number] for loop in each.loops):
        for file, ns in _files_of(files, loop, names.SAVED):
            if ns >= loop.steps.windows.end[0]:  # an earlier one is no checkpoint: a cache, say
                point = loop.attempt, _first_step_after(loop, ns)
                saved[file] = max(point, saved.get(file, point))
    return {
        saved[file]
        for loop in resumed.loops
        for file, ns in _files_of(files, loop, names.LOADED)
        if file in saved and ns < loop.steps.windows.end[0]
    }


class _File(msgspec.Struct):
    """The value of the facts SAVED and LOADED."""

    file: str
    ns: int


_Files = dict[tuple[int, str], list[_File]]  # by the client's id and the fact's name


def _files(dataset: Dataset) -> _Files:
    files: _Files = {}
    for fact in dataset.stored("facts").to_pylist():
        if fact["name"] in (names.SAVED, names.LOADED):
            with contextlib.suppress(msgspec.DecodeError, TypeError, RecursionError):
                file = msgspec.json.decode(fact["value"], type=_File)
                files.setdefault((fact["client"], fact["name"]), []).append(file)
    return files


def _files_of(files: _Files, loop: Loop, name: str) -> Iterator[tuple[str, int]]:
    record = loop.dataset.clients[loop.client]
    return ((n.file, n.ns + record.clock_offset_ns) for n in files.get((record.client, name), ()))


def lost_ns(every: list[Attempt]) -> int:
    """What restarts are known to have cost."""
    return sum((each.downtime_ns or 0) + (each.redone_ns or each.least_redone_ns) for each in every)
