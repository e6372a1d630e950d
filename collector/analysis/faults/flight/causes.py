"""Follows the ranks' waits through every group, to the ranks that wait for nobody.

A host enqueues ahead of its device, so a rank can be in many unfinished calls. The earliest is the
one that holds it. That call is held by the ranks that have not made it, or else by those that have
it queued behind an earlier one.
"""

import collections
import enum
from collections.abc import Iterable, Iterator, Mapping

import attrs

from collector.analysis.faults.flight.groups import DEFAULT, Job
from collector.analysis.faults.flight.waits import Wait, find_waits
from collector.formats.flight_dump import State

IN_FLIGHT_NS = 10**9

Node = int | Wait  # a rank, or a call that ranks wait in


class Reason(enum.StrEnum):
    """What a chain of waits ends in."""

    MISMATCH = "mismatch"  # ranks made different calls as one
    ABSENT = "absent"  # ranks have not made a call, and wait in none
    DEADLOCK = "deadlock"  # ranks wait for each other
    DEVICE = "device"  # some ranks' devices have not got as far in a call as the others'
    NO_DUMP = "no dump"  # ranks of which nothing is known
    UNLISTED = "unlisted"  # a group whose members are not all known
    LINK = "link"  # all have made a call, and none is seen to hold it up


@attrs.frozen
class Cause:
    """One cause of a hang."""

    reason: Reason
    ranks: list[int]  # that hold up the others. Empty if the dumps do not tell
    levels: list[list[Wait]]  # the calls that it holds up, then those that wait for their ranks, …
    waiting: list[int]  # the other ranks in those calls
    suspects: list[int] = attrs.Factory(list)  # that may be a cause, for all that the dumps tell
    loose: list["LooseEnd"] = attrs.Factory(list)


@attrs.frozen
class LooseEnd:
    """A call that waits in a group whose ranks are not recorded."""

    wait: Wait
    candidates: list[int]  # the ranks that it may wait for
    circular: list[int]  # those of them with which that may be a deadlock


def find_causes(job: Job) -> list[Cause]:
    """The surest first."""
    graph = _Graph(job)
    causes = [*_mismatches(graph), *_absent(graph), *_deadlocks(graph), *_devices(graph)]
    undumped = graph.undumped()
    if causes:
        # A rank with no dump may well wait in turn for those that are known.
        causes = [attrs.evolve(each, suspects=undumped) for each in causes]
    elif undumped:
        causes = [graph.cause(Reason.NO_DUMP, undumped, undumped)]
    loose = _loose_ends(graph)
    # One that may wait for a cause's ranks is told with that cause, and any other by itself.
    for at, cause in enumerate(causes):
        if own := [each for each in loose if set(cause.ranks).intersection(each.candidates)]:
            loose = [each for each in loose if each not in own]
            causes[at] = attrs.evolve(cause, loose=own)
    return _merged([*causes, *_unlisted(graph, loose, is_alone=not causes), *_links(graph)])


class _Graph:
    """Who waits for whom. A rank leads to its earliest calls, and a call to those that hold it."""

    def __init__(self, job: Job) -> None:
        self.job, self.waits = job, find_waits(job)
        self.waits += list(_lone_calls(job, self.waits))
        orders: dict[int, dict[Wait, int]] = collections.defaultdict(dict)
        for wait in self.waits:
            for rank, call in wait.calls.items():
                if call.state != State.FINISHED:
                    orders[rank][wait] = call.order
        self.earliest: dict[int, list[Wait]] = {}
        for rank, by_wait in orders.items():
            first = min(by_wait.values())
            self.earliest[rank] = [wait for wait, order in by_wait.items() if order == first]
        self.idle = job.dumps.keys() - self.earliest.keys()
        heads = {wait for waits in self.earliest.values() for wait in waits}
        self.heads = [wait for wait in self.waits if wait in heads]
        self.leads_to: dict[Node, list[Node]] = {n: list(w) for n, w in self.earliest.items()}
        self.leads_to |= {wait: list(self._holders(wait)) for wait in self.heads}
        self.comes_from: dict[Node, list[Node]] = collections.defaultdict(list)
        for node, targets in self.leads_to.items():
            for target in targets:
                self.comes_from[target].append(node)

    def _holders(self, wait: Wait) -> list[int]:
        if wait.sides:
            return []
        queued = [rank for rank in wait.calls if wait not in self.earliest[rank]]
        return wait.absent or queued or ([] if wait.finished else wait.unknown)

    def ends(self) -> list[Wait]:
        """The calls that no rank holds up."""
        return [wait for wait in self.heads if not self.leads_to[wait] and not wait.sides]

    def undumped(self) -> list[int]:
        """The ranks with no dump that others may wait for."""
        return [rank for rank in self.job.missing if self.comes_from.get(rank)]

    def cause(self, reason: Reason, ranks: Iterable[int], ends: Iterable[Node]) -> Cause:
        """With all that waits for `ends`."""
        ranks, levels = sorted(set(ranks)), collections.defaultdict(list)
        reached = _distances(ends, self.comes_from)
        for node, distance in reached.items():
            if isinstance(node, Wait):
                levels[distance // 2].append(node)
        calls = (n for level in levels.values() for wait in level for n in wait.calls.items())
        waiting = {rank for rank, call in calls if call.state != State.FINISHED}
        return Cause(reason, ranks, list(levels.values()), sorted(waiting - set(ranks)))


def _distances(starts: Iterable[Node], edges: Mapping[Node, list[Node]]) -> dict[Node, int]:
    """Of all that can be reached, the nearest first."""
    distances = dict.fromkeys(starts, 0)
    queue = collections.deque(distances)
    while queue:
        node = queue.popleft()
        for target in edges.get(node, ()):
            if target not in distances:
                distances[target] = distances[node] + 1
                queue.append(target)
    return distances


def _lone_calls(job: Job, waits: list[Wait]) -> Iterator[Wait]:
    """The last calls of late ranks, in groups that nobody else was seen to use.

    Under gloo such a call may have timed out, so its rank is not known to have been free.
    """
    late = {rank for wait in waits for rank in wait.absent}
    for group in job.groups:
        if len(group.members) == 1 and not group.is_listed and group.description != DEFAULT:
            [rank] = group.members
            call = job.dumps[rank].calls[-1] if rank in late else None
            if call and (call.group, call.state, call.seq) == (group.name, State.RETIRED, 1):
                yield Wait(group, {rank: call}, may_lack_members=True)


def _minority(sides: list[list[int]]) -> list[int]:
    """All ranks but those of the largest side. In a tie, any side may be the wrong one."""
    sides = sorted(sides, key=len, reverse=True)
    is_tied = len(sides) == 1 or len(sides[0]) == len(sides[1])
    return [rank for side in sides[0 if is_tied else 1 :] for rank in side]


def _mismatches(graph: _Graph) -> Iterator[Cause]:
    differing = (wait for wait in graph.waits if wait.sides)
    for wait in sorted(differing, key=lambda each: each.call.time_ns):
        yield graph.cause(Reason.MISMATCH, _minority(wait.sides), [wait])


def _absent(graph: _Graph) -> Iterator[Cause]:
    # A message that is queued behind another call may have been sent already, into a buffer.
    waits = [*graph.heads, *(wait for wait in graph.waits if wait.call.peer is None)]
    ranks = {rank for wait in waits for rank in wait.absent if rank in graph.idle}
    if ranks:
        held = [rank for rank in sorted(ranks) if graph.comes_from.get(rank)]
        only_later = ranks - set(held)
        later = [wait for wait in graph.waits if only_later.intersection(wait.absent)]
        yield graph.cause(Reason.ABSENT, ranks, [*held, *later])


def _deadlocks(graph: _Graph) -> Iterator[Cause]:
    """The circles of waits from which none leads out."""
    ends = [node for node in graph.comes_from if not graph.leads_to.get(node)]
    explained = set(_distances(ends, graph.comes_from))
    for start in graph.earliest:
        while start not in explained:
            node: Node = start
            while True:
                ahead, behind = (_distances([node], n) for n in (graph.leads_to, graph.comes_from))
                if not (beyond := [each for each in ahead if each not in behind]):
                    break
                node = beyond[-1]
            circle = [wait for wait in graph.heads if wait in ahead]
            sides = [[n for n in wait.calls if wait in graph.earliest[n]] for wait in circle]
            ranks = [rank for rank in _minority(sides) if rank in ahead]
            yield graph.cause(Reason.DEADLOCK, ranks, circle)
            explained.update(behind)


def _devices(graph: _Graph) -> Iterator[Cause]:
    late: dict[Wait, list[int]] = {}
    for wait in graph.ends():
        unstarted = [rank for rank, call in wait.calls.items() if call.state == State.ENQUEUED]
        if wait.finished:
            # Some ranks always finish first. That matters only if others wait for the rest.
            if any(graph.comes_from.get(rank) for rank in wait.calls):
                late[wait] = list(wait.calls)
        elif unstarted and any(call.state == State.STARTED for call in wait.calls.values()):
            late[wait] = unstarted
    if late:
        yield graph.cause(Reason.DEVICE, (n for ranks in late.values() for n in ranks), late)


def _stuck_ends(graph: _Graph) -> list[Wait]:
    return [n for n in graph.ends() if not n.finished and not _is_in_flight(n, graph.job)]


def _loose_ends(graph: _Graph) -> list[LooseEnd]:
    waits = [wait for wait in _stuck_ends(graph) if wait.may_lack_members]
    # Whoever waits for one of these calls may, through another, be waited for by it.
    held = _distances(waits, graph.comes_from)
    ends = []
    for wait in waits:
        candidates = [rank for rank in range(graph.job.size) if rank not in wait.calls]
        ends.append(LooseEnd(wait, candidates, [rank for rank in candidates if rank in held]))
    return ends


def _unlisted(graph: _Graph, loose: list[LooseEnd], *, is_alone: bool) -> Iterator[Cause]:
    if not loose:
        return
    members = {rank for each in loose for rank in each.wait.calls}
    # A chain of waits that is no circle ends at a rank that waits in nothing.
    suspects = sorted((graph.idle | set(graph.job.missing)) - members)
    ranks = suspects if len(suspects) == 1 and is_alone else []
    cause = graph.cause(Reason.UNLISTED, ranks, [each.wait for each in loose])
    yield attrs.evolve(cause, suspects=suspects, loose=loose)


def _links(graph: _Graph) -> Iterator[Cause]:
    listed = (wait for wait in _stuck_ends(graph) if not wait.may_lack_members)
    if alike := [n for n in listed if {State.ENQUEUED, State.STARTED} - _states(n)]:
        yield graph.cause(Reason.LINK, [], alike)


def _is_in_flight(wait: Wait, job: Job) -> bool:
    """Whether every rank wrote its dump just after it made the call, as a job that runs does."""
    ages = (job.dumps[rank].written_ns - call.time_ns for rank, call in wait.calls.items())
    return len(wait.calls) > 1 and not job.missing and all(abs(n) < IN_FLIGHT_NS for n in ages)


def _states(wait: Wait) -> set[State]:
    return {call.state for call in wait.calls.values()}


def _merged(causes: list[Cause]) -> list[Cause]:
    """A rank that has left the common path once differs in other groups too, or is behind there."""
    kept: list[Cause] = []
    for cause in causes:
        for at, first in enumerate(kept):
            if first.reason == Reason.MISMATCH and set() < set(cause.ranks) <= set(first.ranks):
                waiting = sorted({*first.waiting, *cause.waiting} - set(first.ranks))
                levels, loose = first.levels + cause.levels, first.loose + cause.loose
                kept[at] = attrs.evolve(first, levels=levels, waiting=waiting, loose=loose)
                break
        else:
            kept.append(cause)
    return kept
