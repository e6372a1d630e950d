"""Where two runs' numbers part."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from collector.analysis.compare.call_pairs import Pair, align
from collector.analysis.compare.tensor_errors import TOLERANCES, Error, from_data, from_statistics
from collector.analysis.data.dataset import Dataset
from collector.analysis.numerics.dumps import CONTEXT_ROLES, Dumped, dumped_calls
from collector.errors import InputError


@attrs.frozen(kw_only=True)
class Difference:
    """A call's worst output. `inputs_agree` is None where it has no inputs to compare."""

    rank: int
    step: int | None
    name: str
    module: str | None
    node: str | None
    tensor: str
    max_abs_error: float
    max_rel_error: float
    cosine: float | None
    inputs_agree: bool | None
    basis: str


@attrs.frozen(kw_only=True)
class Comparison:
    """The result of comparing two runs' dumps."""

    compared: int
    unmatched: tuple[int, int]
    checked: list[str]  # of weights and batch
    context: list[Difference]
    first: Difference | None
    others: list[Difference]
    unsure: int  # tensors whose statistics agree and whose bytes do not
    warnings: list[str]

    @property
    def differs(self) -> bool:
        return bool(self.context or self.first)


def compare_runs(base: Dataset, *, new: Dataset, rtol: float | None, atol: float) -> Comparison:
    return compare(dumped_calls(base), dumped_calls(new), rtol=rtol, atol=atol)


def compare(
    base: Sequence[Dumped], new: Sequence[Dumped], *, rtol: float | None, atol: float
) -> Comparison:
    """Raises InputError if the runs have no call in common."""
    judge = _Judge(base, new, rtol, atol)
    pairs = align(base, new)
    found: list[Difference] = []
    context, checked, compared = [], set(), 0
    extra: dict[int, list[Pair]] = {}  # by rank: what only one run has, since the last agreement
    for pair in pairs:
        some = (pair.base or pair.new)[0]
        if some.role in CONTEXT_ROLES:
            if pair.base and pair.new:
                checked.add(some.role)
                errors = judge.errors(pair.base[-1], pair.new[-1], "")
                context += [
                    _difference(pair, *each, None, some.role) for each in errors if not each[2]
                ]
        elif not (pair.base and pair.new):
            extra.setdefault(some.rank, []).append(pair)
        elif outputs := list(judge.errors(pair.base[-1], pair.new[-1], "output.")):
            compared += 1
            inputs = list(
                judge.errors(pair.base[0], pair.new[0], "input." if pair.is_matched else "input.0")
            )
            agree = all(each[2] for each in inputs) if inputs else None
            if agree is False and not found:
                found += judge.changing(extra.pop(some.rank, []))
            if wrong := [each for each in outputs if not each[2]]:
                found.append(
                    _difference(pair, *max(wrong, key=lambda each: each[1].relative), agree)
                )
        elif some.role == "call" and (given := list(judge.errors(some, pair.new[0], "input."))):
            compared += 1  # `dump(name, [x])` has no outputs, and is there to have x looked at
            found += [_difference(pair, *each, None) for each in given if not each[2]][:1]
    if not compared:
        raise InputError(
            f"the runs have no dumped call in common, so nothing was compared. {_why(base, new)}"
        )
    # The first difference is the cause; with several ranks, one whose inputs agree is.
    in_first_step = [each for each in found if each.step == found[0].step]
    firsts = list({each.rank: each for each in reversed(in_first_step)}.values())[::-1]
    first = next(
        (each for each in firsts if each.inputs_agree is not False), next(iter(found), None)
    )
    calls = [[each for each in side if each.role not in CONTEXT_ROLES] for side in (base, new)]
    paired = {each for pair in pairs if pair.base and pair.new for each in (*pair.base, *pair.new)}
    return Comparison(
        compared=compared,
        unmatched=(sum(c not in paired for c in calls[0]), sum(c not in paired for c in calls[1])),
        checked=[role for role in CONTEXT_ROLES if role in checked],
        context=context,
        first=first,
        others=sorted(
            (each for each in found if each is not first), key=lambda d: -d.max_rel_error
        ),
        unsure=judge.unsure,
        warnings=list(judge.problems),
    )


class _Judge:
    """Measures the error between two tensors, and says whether it is allowed."""

    def __init__(
        self, base: Sequence[Dumped], new: Sequence[Dumped], rtol: float | None, atol: float
    ) -> None:
        self.unsure = 0
        self.problems: dict[str, None] = {}
        self._rtol, self._atol = rtol, atol
        dtypes = [
            {t["dtype"] for each in side for t in each.tensors.values()} for side in (base, new)
        ]
        # A coarser type in one run leaves its error in all that follows, whatever that one's type.
        self._least_rtol = max(
            (TOLERANCES.get(each, 0) for each in dtypes[0] ^ dtypes[1]), default=0
        )
        self._load = functools.lru_cache(maxsize=4)(self._load_now)

    def errors(self, base: Dumped, new: Dumped, prefix: str) -> Iterator[tuple[str, Error, bool]]:
        """For each tensor that both have: its name, its error, and whether that is allowed."""
        for name in base.tensors:
            if not name.startswith(prefix) or name not in new.tensors:
                continue
            if (
                base.name == new.name
                or base.role in CONTEXT_ROLES
                or _same_size(base, name, new, name)
            ):
                yield (name, *self._judge(base, name, new, name))

    def changing(self, pairs: list[Pair]) -> list[Difference]:
        """The last of the calls that only one run has, among those that change their input."""
        for pair in reversed(pairs):
            [call] = pair.base or pair.new
            if {"input.0", "output.0"} <= call.tensors.keys() and _same_size(
                call, "input.0", call, "output.0"
            ):
                error, is_allowed = self._judge(call, "input.0", call, "output.0")
                if not is_allowed:
                    return [_difference(pair, "output.0", error, False, True)]
        return []

    def _judge(self, base: Dumped, name: str, new: Dumped, its_name: str) -> tuple[Error, bool]:
        rows = base.tensors[name], new.tensors[its_name]
        error = from_statistics(*rows)
        if not error.is_exact and (first := self._load(base)) and (second := self._load(new)):
            error = from_data(first[name], second[its_name])
        rtol = self._rtol
        if rtol is None:
            rtol = max(TOLERANCES.get(row["dtype"], 0) for row in rows)
            rtol = rtol and max(rtol, self._least_rtol)
        is_allowed = error.absolute <= self._atol + rtol * error.largest
        self.unsure += is_allowed and not error.is_exact
        return error, is_allowed

    def _load_now(self, call: Dumped) -> dict[str, Any] | None:
        try:
            return call.load() if call.path else None
        except InputError as error:
            self.problems[f"{error} Its statistics were compared instead."] = None
            return None


def _same_size(base: Dumped, name: str, new: Dumped, its_name: str) -> bool:
    return math.prod(base.tensors[name]["shape"]) == math.prod(new.tensors[its_name]["shape"])


def _difference(
    pair: Pair, tensor: str, error: Error, _: bool, agree: bool | None, name: str = ""
) -> Difference:
    call = (pair.base or pair.new)[-1]
    sides = [" + ".join(each.name for each in calls[:3]) for calls in (pair.base, pair.new)]
    if not all(sides):
        name = f"{call.name} (only in {'BASE' if pair.base else 'NEW'})"
    return Difference(
        rank=call.rank,
        step=call.step,
        name=name or (call.name if pair.is_matched else " against ".join(sides)),
        module=call.module,
        node=call.node,
        tensor=tensor,
        max_abs_error=error.absolute,
        max_rel_error=error.relative,
        cosine=error.cosine,
        inputs_agree=agree,
        basis="data" if error.is_exact else "statistics",
    )


def _why(base: Sequence[Dumped], new: Sequence[Dumped]) -> str:
    for name, calls in (("BASE", base), ("NEW", new)):
        if not calls:
            return f"{name} has no dumps: record it with --dump stats or --dump tensors."
    for field in ("rank", "step", "role"):
        own, its = (
            {getattr(c, field) for c in calls if c.role not in CONTEXT_ROLES}
            for calls in (base, new)
        )
        if own.isdisjoint(its):
            return f"They share no {'--level' if field == 'role' else field}."
    return "Their modules or operators differ. Dump both with the same options."
