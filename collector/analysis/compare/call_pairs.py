"""Pairs two runs' dumped calls by rank, step, module and order."""

import collections
import difflib
from collections.abc import Iterator, Sequence

import attrs

from collector.analysis.numerics.dumps import Dumped

_CASTS = ("aten::to", "aten::_to_copy", "aten::contiguous", "aten::clone", "aten::type_as", "Cast")


@attrs.frozen
class Pair:
    """One call of each run; or a stretch of each that differs in its operators; or of only one."""

    base: Sequence[Dumped]
    new: Sequence[Dumped]
    is_in_same_code: bool = False  # its module runs the same operators in both runs

    @property
    def is_matched(self) -> bool:
        return len(self.base) == len(self.new) == 1 and self.base[0].name == self.new[0].name


def align(base: Sequence[Dumped], new: Sequence[Dumped]) -> list[Pair]:
    """Within the ranks and steps that both have, in the order of the calls."""
    groups: dict[object, tuple[list[Dumped], list[Dumped]]] = collections.defaultdict(
        lambda: ([], [])
    )
    shared = {(each.rank, each.step) for each in base} & {(each.rank, each.step) for each in new}
    models = set.intersection(
        *({n.name for n in side if n.role == "weights"} for side in (base, new))
    )
    for side, calls in enumerate((base, new)):
        for each in calls:
            if (each.rank, each.step) in shared:
                module = None if each.role in ("weights", "batch") else each.module
                module = each.name if each.role == "weights" and each.name in models else module
                groups[each.rank, each.step, each.role, bool(each.node), module][side].append(each)
    pairs = [pair for sides in groups.values() for pair in _align_group(*sides)]

    # A call that only the new run has goes after the base's call that it follows.
    place = {each: float(at) for at, each in enumerate(base)}
    partner = {pair.new[-1]: pair.base[-1] for pair in pairs if pair.base and pair.new}
    latest: dict[int, float] = {}
    for each in new:
        latest[each.rank] = (
            place[partner[each]] if each in partner else latest.get(each.rank, -1) + 1e-6
        )
        place[each] = latest[each.rank]
    return sorted(pairs, key=lambda pair: place[(pair.base or pair.new)[-1]])


def _key(call: Dumped) -> tuple[object, ...]:
    if call.role in ("weights", "batch"):  # a wrapped model has another class, and so another name
        return tuple(call.tensors)
    return (call.name, *(tuple(row["shape"]) for row in call.side("output").values()))


def _align_group(base: list[Dumped], new: list[Dumped]) -> Iterator[Pair]:
    keys = [list(map(_key, calls)) for calls in (base, new)]
    if keys[0] == keys[1]:
        yield from (Pair([a], [b], True) for a, b in zip(base, new, strict=True))
        return
    # Casts are everywhere and alike, so they would pull the wrong calls together.
    base, new = ([each for each in calls if each.name not in _CASTS] for calls in (base, new))
    matcher = difflib.SequenceMatcher(None, [*map(_key, base)], [*map(_key, new)], autojunk=False)
    for tag, a, a_end, b, b_end in matcher.get_opcodes():
        if tag == "equal" or (tag == "replace" and a_end - a == b_end - b):
            yield from (Pair([x], [y]) for x, y in zip(base[a:a_end], new[b:b_end], strict=True))
        elif tag == "replace":
            yield Pair(base[a:a_end], new[b:b_end])
        else:
            yield from (Pair([each], []) for each in base[a:a_end])
            yield from (Pair([], [each]) for each in new[b:b_end])
