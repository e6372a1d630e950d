"""Compares ranks' collectives by group and sequence number, to say whom the others wait for."""

import collections
import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from collector.nodes import Attributes, Context, Spans

KEPT = 256  # of each group
MAX_GROUPS = 1024
_SAME_SIZE = ("allreduce", "broadcast")  # in the others, ranks may rightly differ


class Collective(NamedTuple):
    """One collective operation, as one rank has made it."""

    name: str
    size_bytes: int

    def __str__(self) -> str:
        return f"{self.name} of {self.size_bytes:,} bytes" if self.size_bytes else self.name


class Collectives:
    """One client's latest collectives. A span and its attributes arrive in either order."""

    def __init__(self, context: Context) -> None:
        self.groups: dict[str, dict[int, Collective]] = {}
        self.sizes: dict[str, int] = {}
        self._labels = context.labels
        self._is_collective = context.labels.derive(
            lambda label: label.kind == "communication" or label.name.startswith("c10d::"), bool
        )
        self._names: collections.OrderedDict[int, str] = collections.OrderedDict()
        self._places: collections.OrderedDict[int, tuple[str, int, int]] = collections.OrderedDict()

    def add_spans(self, spans: Spans) -> None:
        rows = np.flatnonzero(self._is_collective[spans.label])[-KEPT:]
        for span, number in zip(
            spans.column("id")[rows].tolist(), spans.label[rows].tolist(), strict=True
        ):
            label = self._labels[number]
            self._names[span] = (
                (label.op_type or label.name).rpartition(":")[2].replace("_", "").lower()
            )
            self._join(span)

    def add_attributes(self, attributes: Attributes) -> None:
        for span, text in zip(attributes.spans, attributes.values, strict=True):
            if '"seq"' in text:
                with contextlib.suppress(
                    ValueError, TypeError, KeyError, OverflowError, RecursionError
                ):
                    found = json.loads(text)
                    group = str(found["group"])[:200]
                    self._places[span] = group, int(found["seq"]), int(found.get("size_bytes", 0))
                    if len(self.sizes) < MAX_GROUPS:
                        self.sizes[group] = int(found.get("group_size", 0))
                    self._join(span)

    def _join(self, span: int) -> None:
        if span in self._names and span in self._places and self._places[span][0] in self.sizes:
            group, seq, size_bytes = self._places.pop(span)
            known = self.groups.setdefault(group, {})
            known.setdefault(seq, Collective(self._names.pop(span), size_bytes))
            if len(known) > KEPT:
                del known[next(iter(known))]
        for waiting in (self._names, self._places):
            if len(waiting) > 16 * KEPT:
                waiting.popitem(last=False)


def disagreements(by_rank: Mapping[int, Collectives]) -> Iterator[dict[str, object]]:
    """By rank. For each group, the first collective in which its ranks differ."""
    for group in sorted({group for each in by_rank.values() for group in each.groups}):
        sent = {
            rank: each.groups[group]
            for rank, each in sorted(by_rank.items())
            if group in each.groups
        }
        if max(each.sizes.get(group, 0) for each in by_rank.values()) >= len(by_rank):
            sent = {rank: sent.get(rank, {}) for rank in sorted(by_rank)}  # it has them all
        if found := _mismatch(sent) or _lag(sent):
            seq, ranks, text = found
            yield {"group": group, "seq": seq, "ranks": ranks, "text": f"In group {group}, {text}."}


def _mismatch(sent: dict[int, dict[int, Collective]]) -> tuple[int, list[int], str] | None:
    for seq in sorted({seq for each in sent.values() for seq in each}):
        kinds = collections.defaultdict(list)
        for rank, each in sent.items():
            if (own := each.get(seq)) is not None:
                kinds[own if own.name in _SAME_SIZE else Collective(own.name, 0)].append(rank)
        if len(kinds) > 1:
            ordered = sorted(kinds.items(), key=lambda each: -len(each[1]))
            told = ", and ".join(f"{_ranks(ranks)} sent {kind}" for kind, ranks in ordered)
            return (
                seq,
                [rank for _, ranks in ordered[1:] for rank in ranks],
                f"collective {seq} differs: {told}",
            )
    return None


def _lag(sent: dict[int, dict[int, Collective]]) -> tuple[int, list[int], str] | None:
    last = {rank: max(each, default=0) for rank, each in sent.items()}
    behind = [rank for rank in last if last[rank] == min(last.values())]
    if not (ahead := [rank for rank in last if rank not in behind]):
        return None
    seq = min(each for each in sent[ahead[0]] if each > last[behind[0]])
    waits = (
        f"{_ranks(ahead)} wait{'s' * (len(ahead) == 1)} in collective {seq}, {sent[ahead[0]][seq]}"
    )
    return (
        seq,
        behind,
        f"{waits}, and {_ranks(behind)} {'is' if len(behind) == 1 else 'are'} behind",
    )


def _ranks(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"
