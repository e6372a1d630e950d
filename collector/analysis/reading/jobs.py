"""Which job each process belongs to, and which attempt of it.

A *start* is what was started as one: the workers of one torchrun in one round, or else a process
with its helpers. Starts that can meet, and whose ranks differ, are one *attempt*. Attempts are one
*job* if they have a torchrun in common, or if Slurm has requeued it. So a rank that is taken a
second time by anything else begins another job. That holds inside a start too, as for a sweep in
forks, or a trainer that runs another training.

torchrun's own count of restarts cannot number the attempts. Each host's torchrun counts only the
failures that it has seen, and none counts a restart for a host that has joined.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import attrs
import msgspec
import numpy as np

from collector.analysis.reading.dataset import Dataset, Job
from collector.errors import InputError
from collector.store.reader import RunFolder
from collector.text.units import counted
from collector.vocabulary import names
from collector.vocabulary.clients import ClientRecord
from collector.vocabulary.invocations import Invocation, parse_invocation

ALL_JOBS = "all"


def invocations(folder: RunFolder) -> dict[int, Invocation]:
    """By client, in the order they joined. A client that did not say is left out."""
    facts = (n for n in folder.table("facts").to_pylist() if n["name"] == names.INVOCATION)
    return {n["client"]: told for n in facts if (told := parse_invocation(n["value"]))}


def invocations_by_client(dataset: Dataset) -> dict[int, Invocation]:
    """By the client's id, for all the run's folders, whatever is chosen."""
    return {client: n for folder in dataset.folders for client, n in invocations(folder).items()}


def jobs(dataset: Dataset) -> list[Job]:
    """All that the run holds, whatever is chosen, in the order they began."""
    return dataset.once_for_run(_jobs)


def attempts_by_client(dataset: Dataset) -> dict[int, int]:
    """By the client's id, for all ranks of the chosen job. Ask through `dataset.once`."""
    chosen = [dataset.job] if dataset.job else jobs(dataset)
    return {client: number for job in chosen for client, number in job.attempts.items()}


def of_one_job(dataset: Dataset, wanted: int | str | None = None, started_by: str = "") -> Dataset:
    """Job number `wanted`. By default the one with the most steps, or in a live run the latest.

    The default is among those of the `collector run` with the id `started_by`, if it has any.
    """
    if wanted == ALL_JOBS:
        return dataset
    every = jobs(dataset)
    if wanted is not None:
        chosen = [each for each in every if each.number == wanted]
        if not chosen:
            held = counted(len(every), "job")
            raise InputError(f"there is no job {wanted}: the run has {held}, numbered from 1.")
    else:
        chosen = [each for each in every if started_by in each.started_by] or every
    if len(every) < 2:
        return dataset
    is_live = any("live" in folder.part_states for folder in dataset.folders)
    return dataset.of_job(max(chosen, key=lambda n: (0 if is_live else n.steps, n.number)))


class _Process(NamedTuple):
    """One client."""

    record: ClientRecord
    told: Invocation
    is_helper: bool  # of a DataLoader, or of `multiprocessing`
    place: int  # its rank, also if only its process group has given it one
    group_size: int  # of its first process group, or 0
    is_data_worker: bool

    def relative(self, pid: int) -> Hashable:
        """What names a process of its host. In containers, pids repeat."""
        return self.record.host, self.told.id, pid

    @property
    def key(self) -> Hashable:
        return self.relative(self.record.pid)


@attrs.define(eq=False)
class _Start:
    """A start, or an attempt made of several. Each of `seats` has whoever holds it."""

    told: Invocation
    members: list[_Process] = attrs.Factory(list)
    seats: dict[Hashable, Hashable] = attrs.Factory(dict)
    agents: set[Hashable] = attrs.Factory(set)
    leads: bool = False  # it has steps or collectives, or is torchrun's
    is_alone: bool = False  # a training that a rank has run on the side, and that meets no other

    def admits(self, other: "_Start") -> bool:
        if self.is_alone or other.is_alone:
            return False
        is_free = all(self.seats.get(seat, who) == who for seat, who in other.seats.items())
        return is_free and self.agents.isdisjoint(other.agents) and self.told.may_meet(other.told)

    def add(self, other: "_Start") -> None:
        self.members += other.members
        self.seats |= other.seats
        self.agents |= other.agents


def _jobs(dataset: Dataset) -> list[Job]:
    processes = _processes(dataset)
    # Reading is spared where no rank has two processes of its own.
    places = {(n.told.agent or n.key, n.place) for n in processes if not n.is_helper}
    is_shared = len({place for _, place in places}) < len(places)
    leaders = set(_span_counts(dataset, "step", "communication")) if is_shared else None

    def leads(process: _Process) -> bool:
        record = process.record
        return not record.imported and (leaders is None or record.client in leaders)

    starts = [*_starts_by_torchrun(processes), *_other_starts(processes, leads)]
    if any(_has_a_rank_twice(_trainers(each.members)) for each in starts):
        stepping = set(_span_counts(dataset, "step"))
        talking = functools.cache(lambda: set(_span_counts(dataset, "communication")))
        starts = [part for each in starts for part in _trainings(each, stepping, talking)]
    order = {each.record.client: at for at, each in enumerate(processes)}

    def began(start: _Start) -> int:
        return order[start.members[0].record.client]

    grouped = _into_jobs(sorted(_into_attempts(sorted(starts, key=began)), key=began))
    steps = _span_counts(dataset, "step") if len(grouped) > 1 else collections.Counter()
    return [
        Job(
            number=number,
            attempts={n.record.client: at for at, each in enumerate(own) for n in each.members},
            first=own[0].members[0].record,
            started_by={n.told.id for each in own for n in each.members} - {""},
            steps=sum(max(steps[n.record.client] for n in each.members) for each in own),
        )
        for number, own in enumerate(grouped, 1)
    ]


def _processes(dataset: Dataset) -> list[_Process]:
    """In the order they began."""
    told = invocations_by_client(dataset)
    helpers, groups = collections.defaultdict(set), dict[int, tuple[int, int]]()
    for fact in dataset.stored("facts").to_pylist():
        if fact["name"] in (names.ROLE, names.STARTED_BY):
            helpers[fact["client"]].add(fact["name"])
        elif fact["name"] == names.GROUPS and fact["client"] not in groups:
            groups[fact["client"]] = _first_group(fact["value"])
    every, latest_ns = [], 0
    for record in dataset.clients:
        own = told.get(record.client, Invocation())
        # One that does not tell its time is taken to follow the one that joined before it.
        latest_ns = own.since_ns + record.clock_offset_ns if own.since_ns else latest_ns
        (size, place), marks = groups.get(record.client, (0, 0)), helpers[record.client]
        own = attrs.evolve(own, since_ns=latest_ns)
        every.append(
            _Process(record, own, bool(marks), record.rank or place, size, names.ROLE in marks)
        )
    return sorted(every, key=lambda each: each.told.since_ns)


def _first_group(text: str) -> tuple[int, int]:
    """The size of a process's first process group, which is of all ranks, and its rank in that."""
    try:
        groups = msgspec.json.decode(text, type=dict[str, tuple[int, int]])
    except (msgspec.DecodeError, TypeError, RecursionError):
        return 0, 0
    return next(iter(groups.values()), (0, 0))


def _span_counts(dataset: Dataset, *kinds: str) -> collections.Counter[int]:
    """By the client's id, for those that have any."""
    counts: collections.Counter[int] = collections.Counter()
    for chunk in dataset.spans([], dataset.labels.is_kind(*kinds)):
        for row, count in zip(*np.unique(chunk["client"], return_counts=True), strict=True):
            counts[dataset.clients[row].client] += int(count)
    return counts


def _starts_by_torchrun(processes: list[_Process]) -> list[_Start]:
    starts: list[_Start] = []
    latest: dict[Hashable, _Start] = {}  # of each torchrun
    of_worker: dict[Hashable, _Start] = {}
    for each in (each for each in processes if each.told.agent):
        agent = each.record.host, each.told.agent
        worker = agent, each.told.worker
        if worker not in of_worker:
            start = latest.get(agent)
            is_same = start and start.told.restarts == each.told.restarts
            if (
                not (start and is_same and start.told.may_meet(each.told))
                or each.place in start.seats
            ):
                starts.append(start := _Start(each.told, agents={agent}, leads=True))
            start.seats[each.place] = worker
            latest[agent] = of_worker[worker] = start
        of_worker[worker].members.append(each)
    return starts


def _other_starts(processes: list[_Process], leads: Callable[[_Process], bool]) -> list[_Start]:
    own = [each for each in processes if not each.told.agent]
    by_key = {each.key: each for each in sorted(own, key=leads)}

    def head(process: _Process) -> Hashable:
        """The process that it works for. A script that runs several trainings is head of none."""
        for pid in process.told.parents:
            if parent := by_key.get(process.relative(pid)):
                is_a_copy = parent.record.command == process.record.command
                if not (process.is_helper or is_a_copy or leads(parent)) and leads(process):
                    return process.key
                process = parent
        has_unseen_parent = process.is_helper and process.told.parents
        return process.relative(process.told.parents[0]) if has_unseen_parent else process.key

    starts: dict[Hashable, _Start] = {}
    for each in own:
        told, record, key = each.told, each.record, head(each)
        start = starts.setdefault((key, told.id, told.requeues, told.restarts), _Start(told))
        start.members.append(each)
        if told.id:
            start.seats[record.host, each.place] = told.id
        if leads(each) and (told.parents or not each.is_helper):
            start.seats[each.place], start.leads = key, True
    return list(starts.values())


def _trainers(processes: list[_Process]) -> list[_Process]:
    """Those whose steps would be a rank's."""
    return [each for each in processes if not (each.is_data_worker or each.record.imported)]


def _has_a_rank_twice(processes: list[_Process]) -> bool:
    return len({(n.key, n.place) for n in processes}) > len({n.place for n in processes})


def _trainings(start: _Start, stepping: set[int], talking: Callable[[], set[int]]) -> list[_Start]:
    """Divides a start, so that no rank of a part has two processes with steps."""
    steppers = [each for each in _trainers(start.members) if each.record.client in stepping]
    if not _has_a_rank_twice(steppers):
        return [start]
    by_key = {each.key: each for each in reversed(steppers)}

    def is_alone(process: _Process) -> bool:
        above = (by_key.get(process.relative(pid)) for pid in process.told.parents)
        is_nested = any(each and each.place == process.place for each in above)
        return is_nested and process.group_size < 2 and process.record.client not in talking()

    alone = {key: each for key, each in by_key.items() if is_alone(each)}
    ranks = [each for each in steppers if by_key[each.key] is each and each.key not in alone]
    leader_of = _leaders(ranks) | alone
    leaders = {each.key: each for each in leader_of.values()}

    def leader(process: _Process) -> _Process:
        relatives = [process.key, *map(process.relative, process.told.parents)]
        for key in relatives[: 1 if process.group_size else None]:
            if key in leader_of:
                return leader_of[key]
        return min(leaders.values(), key=lambda each: _distance(process, each))

    parts: dict[Hashable, _Start] = {}
    for each in start.members:
        first = leader(each)
        # Only the first is what torchrun has started, and starts again.
        told = attrs.evolve(first.told, restarts="0") if start.agents else first.told
        part = parts.setdefault(first.key, _Start(told, leads=True, is_alone=first.key in alone))
        part.members.append(each)
        if each.told.id and not start.agents:
            part.seats[each.record.host, each.place] = each.told.id
        if each.key in by_key:
            part.seats[each.place] = each.key
    main = parts[leader(steppers[0]).key]
    main.told, main.agents = start.told, start.agents
    return list(parts.values())


def _leaders(steppers: list[_Process]) -> dict[Hashable, _Process]:
    """For each, the process that stands for its training: one of the rank that has the most."""
    by_place = collections.defaultdict(list)
    for each in sorted(steppers, key=lambda each: each.place):
        by_place[each.place].append(each)
    leaders = max(by_place.values(), key=len, default=[])
    leader_of = {each.key: each for each in leaders}
    for own in (each for each in by_place.values() if each is not leaders):
        taken = set()
        for each, leader in sorted(itertools.product(own, leaders), key=lambda n: _distance(*n)):
            if each.key not in leader_of and leader.key not in taken:
                leader_of[each.key] = leader
                taken.add(leader.key)
    return leader_of


def _distance(process: _Process, other: _Process) -> tuple[int, ...]:
    """Least for ranks of one process group. Its name does not tell, as every job has a group 0."""
    own, theirs = process.told, other.told
    return (
        not own.may_meet(theirs),
        process.group_size not in (0, other.group_size),
        own.parents[:1] != theirs.parents[:1] and own.parents[:1] != (other.record.pid,),
        abs(own.since_ns - theirs.since_ns),
    )


def _into_attempts(starts: list[_Start]) -> list[_Start]:
    """A start that does not lead, such as a script that prepares data, goes with one that does."""
    attempts: list[_Start] = []
    for start in sorted(starts, key=lambda each: not each.leads):
        fitting = (each for each in _nearest(attempts, start) if each.admits(start))
        if start.told.id and not start.leads:
            same = (n for n in _nearest(attempts, start) if _is_beside(start, n))
            attempt = next(same, None) or next(fitting, None)
        else:
            attempt = next(fitting, None)
        if attempt:
            attempt.add(start)
        else:
            attempts.append(start)
    return attempts


def _nearest(attempts: list[_Start], start: _Start) -> Iterator[_Start]:
    """The latest to begin before it comes first."""
    since_ns = start.told.since_ns
    yield from (n for n in reversed(attempts) if n.told.since_ns <= since_ns)
    yield from (n for n in attempts if n.told.since_ns > since_ns)


def _is_beside(start: _Start, attempt: _Start) -> bool:
    own = start.told.id, start.told.restarts
    return any((each.told.id, each.told.restarts) == own for each in attempt.members)


def _into_jobs(attempts: list[_Start]) -> list[list[_Start]]:
    grouped: list[list[_Start]] = []
    by_agent: dict[Hashable, list[_Start]] = {}
    for attempt in sorted(attempts, key=_counts):
        job = next((by_agent[each] for each in attempt.agents if each in by_agent), None)
        if job is None:
            earlier = [each for each in grouped if _resumes(attempt, each[-1])]
            command = attempt.members[0].record.command
            alike = [each for each in earlier if each[-1].members[0].record.command == command]
            job = next(iter(alike or earlier[::-1]), None)
        if job is None:
            grouped.append(job := [])
        job.append(attempt)
        by_agent |= dict.fromkeys(attempt.agents, job)
    return grouped


def _counts(attempt: _Start) -> tuple[int | str, ...]:
    """Those that put attempts in order. They are digits, of any number."""
    requeues, restarts = attempt.told.requeues, "0" if attempt.agents else attempt.told.restarts
    return len(requeues), requeues, len(restarts), restarts


def _resumes(attempt: _Start, earlier: _Start) -> bool:
    new, old = attempt.told, earlier.told
    is_same_job = new.slurm_step.partition(".")[0] == old.slurm_step.partition(".")[0]
    is_requeued_or_same = new.requeues != old.requeues or new.id == old.id
    return is_same_job and is_requeued_or_same and _counts(attempt) > _counts(earlier)
