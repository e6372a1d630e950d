"""Says whether two runs' tensors agree."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from collector.analysis.compare import tensor_errors
from collector.analysis.compare.rounding import exact_output
from collector.analysis.compare.tensor_errors import TOLERANCES, Error, from_data, from_statistics
from collector.analysis.numerics.dumps import CONTEXT_ROLES, Dumped
from collector.analysis.numerics.saved_calls import numbers_in
from collector.errors import InputError


class Verdict(NamedTuple):
    """Of one tensor."""

    tensor: str
    error: Error
    is_allowed: bool
    is_transposed: bool = False  # the error is that in another layout


class Judge:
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

    def verdicts(self, base: Dumped, new: Dumped, prefix: str) -> Iterator[Verdict]:
        """For each tensor that both have."""
        is_same_call = base.name == new.name or base.role in CONTEXT_ROLES
        for name in base.tensors:
            is_shared = name.startswith(prefix) and name in new.tensors
            if is_shared and (is_same_call or same_size(base, name, new, name)):
                yield self.verdict(base, name, new, name)

    def verdict(self, base: Dumped, name: str, new: Dumped, its_name: str) -> Verdict:
        rows = base.tensors[name], new.tensors[its_name]
        error = from_statistics(*rows)
        allowed = self._allowed(rows, error.largest)
        if not error.is_exact and (first := self._load(base)) and (second := self._load(new)):
            # A transpose leaves the statistics as they are.
            may_be_transposed, arrays = error.absolute <= allowed, (first[name], second[its_name])
            error = from_data(*arrays)
            # With other shapes, the error that counts is that in the layout which fits.
            limit = (
                allowed
                if rows[0]["shape"] == rows[1]["shape"]
                else max(allowed, error.absolute / 4)
            )
            is_worth_trying = error.absolute > allowed and (may_be_transposed or limit > allowed)
            if is_worth_trying and (other := tensor_errors.from_other_layout(*arrays, limit)):
                return Verdict(name, other, other.absolute <= allowed, is_transposed=True)
        self.unsure += error.absolute <= allowed and not error.is_exact
        return Verdict(name, error, error.absolute <= allowed)

    def are_both_right(self, base: Dumped, new: Dumped, name: str) -> bool | None:
        """Whether each has the output that its own inputs give. None if that cannot be told."""
        rows = base.tensors[name], new.tensors[name]
        for call in (base, new):
            saved = self._load(call) or {}
            exact = exact_output(call.name, saved, numbers_in(call.arguments))
            if exact is None or name not in saved or exact.shape != saved[name].shape:
                return None
            error = from_data(exact, saved[name])
            if error.absolute > self._allowed(rows, error.largest):
                return False
        return True

    def _allowed(self, rows: Sequence[dict[str, Any]], largest: float) -> float:
        rtol = self._rtol
        if rtol is None:
            rtol = max(TOLERANCES.get(row["dtype"], 0) for row in rows)
            rtol = rtol and max(rtol, self._least_rtol)
        return self._atol + rtol * largest

    def _load_now(self, call: Dumped) -> dict[str, Any] | None:
        try:
            return call.load() if call.path else None
        except InputError as error:
            self.problems[f"{error} Its statistics were compared instead."] = None
            return None


def same_size(base: Dumped, name: str, new: Dumped, its_name: str) -> bool:
    return math.prod(base.tensors[name]["shape"]) == math.prod(new.tensors[its_name]["shape"])
