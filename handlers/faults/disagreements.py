"""Compares the ranks' ledgers, to say whom the others wait for.

A rank is blamed only for a call that it has not made, and only if it is not itself kept waiting.
Under NCCL the hosts run ahead of their devices by different amounts, so the one that has enqueued
least need not be the cause. What counts is the first collective that has not finished.
"""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from collector.vocabulary.collectives import plain_name, ranks_text

from .collectives import Collective, Ledger, Message

MAX_TOLD = 32
_SAME_SIZE = ("allreduce", "broadcast")  # in the others, ranks may rightly differ
_ANYONE = -1

ByRank = Mapping[int, Ledger]


class _Verdict(NamedTuple):
    """What is amiss in one group."""

    seq: int | None  # None for a send or a receive
    blamed: list[int]
    text: str
    waiting: Sequence[int] = ()  # the ranks that would go on if the others made their calls


def disagreements(by_rank: ByRank) -> list[dict[str, object]]:
    """For each group, the first collective that is amiss, and then its unmatched messages."""
    by_rank = dict(sorted(by_rank.items()))
    groups = sorted({group for each in by_rank.values() for group in (*each.sizes, *each.progress)})
    groups = [each for each in groups if not _is_of_siblings(each, by_rank)]
    unmatched = {group: list(_unmatched(group, by_rank)) for group in groups}
    excuses = _excuses(by_rank, groups, unmatched)
    found = []
    for group in groups:
        members = _members(group, by_rank)
        first = _mismatch(group, members) or _lag(group, members, excuses)
        verdicts = [first] if first else []
        for waiting, late, text in unmatched[group]:
            is_waited_for = late != waiting and _may_wait(by_rank[waiting])
            blamed, why_not = _blame([late] if is_waited_for else [], excuses, None)
            verdicts.append(_Verdict(None, blamed, text + why_not, [waiting] * is_waited_for))
        found += [(group, verdict) for verdict in verdicts]
    found.sort(key=lambda each: not each[1].blamed)
    return [
        {
            "group": group,
            "seq": seq,
            "ranks": blamed,
            "waiting": list(waiting),
            "text": f"In group {group}, {text}.",
        }
        for group, (seq, blamed, text, waiting) in found[:MAX_TOLD]
    ]


def _is_of_siblings(group: str, by_rank: ByRank) -> bool:
    """An older `split_group` gives several groups one name. Who is in which is then not known."""
    sizes = [each.sizes[group] for each in by_rank.values() if group in each.sizes]
    return len(sizes) > max(sizes, default=0) > 0


def _members(group: str, by_rank: ByRank) -> ByRank:
    if max(each.sizes.get(group, 0) for each in by_rank.values()) >= len(by_rank):
        return by_rank  # also those that have never used it
    return {r: each for r, each in by_rank.items() if group in each.sizes or group in each.progress}


def _first_unfinished(group: str, members: ByRank) -> int | None:
    told = [each.progress[group] for each in members.values() if group in each.progress]
    return min((each.finished + 1 for each in told if each.finished < each.enqueued), default=None)


def _mismatch(group: str, members: ByRank) -> _Verdict | None:
    made = {rank: each.groups.get(group, {}) for rank, each in members.items()}
    told = [each.progress[group] for each in members.values() if group in each.progress]
    finished = min(each.finished for each in told) if len(told) == len(members) > 0 else 0
    for seq in sorted({seq for each in made.values() for seq in each if seq >= finished}):
        kinds = collections.defaultdict(list)
        for rank, each in made.items():
            if (own := each.get(seq)) is not None:
                kinds[own if own.name in _SAME_SIZE else Collective(own.name, 0)].append(rank)
        if len(kinds) > 1:
            ordered = sorted(kinds.items(), key=lambda each: -len(each[1]))
            text = ", and ".join(f"{ranks_text(ranks)} sent {kind}" for kind, ranks in ordered)
            blamed = [rank for _, ranks in ordered[1:] for rank in ranks]
            return _Verdict(seq, blamed, f"collective {seq} differs: {text}")
    return None


def _enqueued(group: str, members: ByRank) -> dict[int, int]:
    """The number of each rank's last collective, where that is known."""
    last = {}
    for rank, each in members.items():
        if group in each.progress:
            last[rank] = each.progress[group].enqueued
        elif each.is_whole:
            last[rank] = max(each.groups.get(group, ()), default=0)
    return last


def _stuck(group: str, members: ByRank) -> tuple[int, list[int], list[int]]:
    """The first collective that has not finished, who waits in it, and who has not made it."""
    last = _enqueued(group, members)
    seq = _first_unfinished(group, members) or min(last.values(), default=0) + 1
    behind = [rank for rank in last if last[rank] < seq]
    told = {rank: each.progress[group] for rank, each in members.items() if group in each.progress}
    waiting = [r for r in last if r not in behind and (r not in told or told[r].finished < seq)]
    return seq, waiting, behind


def _lag(group: str, members: ByRank, excuses: Mapping[int, dict[str, str]]) -> _Verdict | None:
    seq, waiting, behind = _stuck(group, members)
    if not waiting:
        return None
    last = _enqueued(group, members)
    told = {rank: each.progress[group] for rank, each in members.items() if group in each.progress}
    calls = (each.groups.get(group, {}).get(seq) for each in members.values())
    names = (plain_name(told[rank].next) for rank in waiting if rank in told)
    call = next(filter(None, calls), None) or next(filter(None, names), "whose kind is not known")
    text = f"{ranks_text(waiting)} wait{'s' * (len(waiting) == 1)} in collective {seq}, {call}"
    if behind:
        blamed, why_not = _blame(behind, excuses, group)
        verb = "is" if len(behind) == 1 else "are"
        text += f", and {ranks_text(behind)} {verb} behind{why_not}"
        return _Verdict(seq, blamed, text, waiting)
    if unknown := [rank for rank in members if rank not in last]:
        return _Verdict(seq, [], f"{text}. It is not known how far {ranks_text(unknown)} got")
    if len(members) < max(each.sizes.get(group, 0) for each in members.values()):
        return _Verdict(seq, [], f"{text}. Not all of its ranks are known to this service")
    return _Verdict(seq, [], f"{text}. All have enqueued it, so a device or a link is stuck")


def _unmatched(group: str, by_rank: ByRank) -> Iterator[tuple[int, int, str]]:
    """The rank that may wait, the rank that has not made its call, and the text."""
    by_place = {
        each.own_places.get(group, rank): rank
        for rank, each in _members(group, by_rank).items()
        # One that has neither sent nor received has a known place only in a group of all ranks.
        if each.is_whole and (group in each.own_places or _has_all(group, by_rank))
    }
    pairs = set()
    for place, rank in by_place.items():
        pairs |= {(place, peer) for name, peer in by_rank[rank].sent if name == group}
        pairs |= {(peer, place) for name, peer in by_rank[rank].received if name == group}
    for source, target in sorted(pairs):
        if source not in by_place or target not in by_place:
            continue
        sender, receiver = by_place[source], by_place[target]
        sent = by_rank[sender].sent.get((group, target), Message())
        asked = by_rank[receiver].received.get((group, source), Message())
        if asked.number > sent.number:
            text = f"rank {receiver} has asked for message {asked.number} from rank {sender}"
            yield receiver, sender, f"{text}, which has sent {sent.number or 'none'}"
        elif (group, _ANYONE) in by_rank[receiver].received:
            continue
        elif sent.number > asked.number:
            text = f"rank {sender} has sent message {sent.number} to rank {receiver}"
            yield sender, receiver, f"{text}, which has asked for {asked.number or 'none'}"
        elif sent.size_bytes != asked.size_bytes:
            text = f"rank {sender} sent {sent.size_bytes:,} bytes as message {sent.number}"
            yield receiver, receiver, f"{text}, and rank {receiver} expected {asked.size_bytes:,}"


def _has_all(group: str, by_rank: ByRank) -> bool:
    size = max(each.sizes.get(group, 0) for each in by_rank.values())
    return list(by_rank) == list(range(size))


def _may_wait(ledger: Ledger) -> bool:
    """A send or a receive may be posted long before anyone waits for it."""
    return ledger.waits_for_ranks or ledger.waits_for_its_device


def _excuses(
    by_rank: ByRank, groups: list[str], unmatched: Mapping[str, list[tuple[int, int, str]]]
) -> dict[int, dict[str, str]]:
    """What each rank is itself waiting for, by the group in which it does, if any."""
    excuses: dict[int, dict[str, str]] = {rank: {} for rank in by_rank}
    for group in groups:
        seq, in_it, _ = _stuck(group, _members(group, by_rank))
        for rank in in_it:
            excuses[rank][group] = f"for collective {seq} of group {group}"
    for waiting, late, _ in (each for found in unmatched.values() for each in found):
        if late != waiting and _may_wait(by_rank[waiting]):
            excuses[waiting].setdefault("", f"for rank {late}")
    for rank, each in by_rank.items():
        if each.waits_for_its_device:
            excuses[rank].setdefault("", "for its device")
    return excuses


def _blame(
    late: list[int], excuses: Mapping[int, dict[str, str]], group: str | None
) -> tuple[list[int], str]:
    """Those of `late` that wait for nothing outside `group`, and what to say of the others."""
    blamed: list[int] = []
    by_excuse: dict[str, list[int]] = collections.defaultdict(list)
    for rank in late:
        excuse = next((text for name, text in excuses[rank].items() if name != group), None)
        (blamed if excuse is None else by_excuse[excuse]).append(rank)
    return blamed, "".join(
        f". But {ranks_text(ranks)} wait{'s' * (len(ranks) == 1)} in turn, {excuse}"
        for excuse, ranks in by_excuse.items()
    )
