"""The first NaN or Inf of each rank: as the job found it, or else as its dumps show it."""

import re
from collections.abc import Iterable
from typing import Any

import attrs

from collector.analysis.data.dataset import Dataset
from collector.analysis.numerics.dumps import CONTEXT_ROLES, Dumped, dumped_calls
from collector.vocabulary.names import NAN_SEARCH, SKIPPED_STEP
from collector.vocabulary.torch_operators import LITERAL, SPREADING

_CAUSES = {
    "made": "{operator} made {value}",
    "data": "{value} came in with the data, and was given to {operator}",
    "collective": "{value} came from another rank, through {operator}",
    "uninitialized": "{value} from memory that was never written was given to {operator}",
    "constant": "{value} that the job wrote itself, in {operator}, was not masked out",
    "earlier": "{value} was given to {operator}, by the data or by a call that was not dumped",
}
_MASK_MAKER = re.compile(r"aten::log")  # log(0) is a common way to write a mask


@attrs.frozen(kw_only=True)
class FirstNan:
    """The first NaN or Inf of one process: what made it, and where."""

    rank: int
    step: int | None
    value: str
    cause: str
    operator: str
    module: str | None
    node: str | None
    forward_operator: str | None = None
    source: str | None = None
    detail: str | None = None
    path: str | None
    time_ns: int

    def headline(self) -> str:
        value = {"NaN": "a NaN", "Inf": "an Inf"}.get(self.value, self.value)
        what = _CAUSES.get(self.cause, _CAUSES["made"])
        if self.operator == "backward":
            what = "{value} first showed in the backward pass"
        elif self.operator in ("loss", "gradients", "model's output"):
            what = "{value} first showed in the {operator}"
        step = "" if self.step is None else f", step {self.step}"
        return f"rank {self.rank}{step}: {what.format(value=value, operator=self.operator)}"


def found_by_jobs(dataset: Dataset) -> list[FirstNan]:
    rows = dataset.table("findings").to_pylist()
    paths: dict[tuple[int, int], str] = {}
    for folder in dataset.folders if rows else ():
        dumps = folder.table("dumps").select(["client", "call", "path", "role"]).to_pylist()
        paths |= {
            (d["client"], d["call"]): str(folder.path / d["path"])
            for d in dumps
            if d["role"] == "finding"
        }
    fields = attrs.fields_dict(FirstNan).keys() - {"path"}
    return _in_order(
        FirstNan(
            path=paths.get((row["client"], row["call"])), **{name: row[name] for name in fields}
        )
        for row in rows
    )


def first_nans(dataset: Dataset) -> tuple[list[FirstNan], str]:
    """The cause first, and what was looked at: nothing, if the text is empty."""
    facts = dataset.table("facts").to_pylist()
    if levels := {fact["value"] for fact in facts if fact["name"] == NAN_SEARCH}:
        return found_by_jobs(dataset), f"the job was checked at level {', '.join(sorted(levels))}"
    skipped = {(f["client"], int(f["value"])) for f in facts if f["name"] == SKIPPED_STEP}
    by_client: dict[int, list[Dumped]] = {}
    for each in dumped_calls(dataset):
        if each.role not in CONTEXT_ROLES:
            by_client.setdefault(each.client, []).append(each)
    found = [_first_in(calls, skipped) for calls in by_client.values()]
    count = sum(map(len, by_client.values()))
    return _in_order(filter(None, found)), f"{count:,} dumps were checked" if count else ""


def _in_order(found: Iterable[FirstNan]) -> list[FirstNan]:
    """Clocks differ between hosts, so steps and causes come before times."""
    return sorted(
        found, key=lambda f: (f.step or 0, f.cause in ("collective", "earlier"), f.time_ns)
    )


def _first_in(calls: list[Dumped], skipped: set[tuple[int, int]]) -> FirstNan | None:
    mask, unscaled_step = None, None
    for each in calls:
        if each.node and (each.client, each.step) in skipped:
            unscaled_step = each.step  # from its backward pass on, such a step is meant to overflow
        if unscaled_step is not None and each.step == unscaled_step:
            continue
        nan_in, inf_in = (_has(each.side("input"), count) for count in ("nan_count", "inf_count"))
        nan_out, inf_out = (
            _has(each.side("output"), count) for count in ("nan_count", "inf_count")
        )
        is_meant = LITERAL.match(each.name) or re.search("NaN|Infinity", each.arguments or "")
        if nan_in and (each.role != "op" or (nan_out and SPREADING.match(each.name))):
            return _finding(each, "NaN", "earlier")
        if nan_out and not nan_in and not is_meant:
            is_from_mask = inf_in and mask is not None and mask.step == each.step
            return (
                _finding(mask, "Inf", "made")
                if mask and is_from_mask
                else _finding(each, "NaN", "made")
            )
        if inf_out and not (inf_in or nan_in or is_meant):
            if not _MASK_MAKER.match(each.name):
                return _finding(each, "Inf", "made")
            mask = each
    return None


def _has(tensors: dict[str, dict[str, Any]], count: str) -> bool:
    return any(row[count] for row in tensors.values())


def _finding(call: Dumped, value: str, cause: str) -> FirstNan:
    fields = {
        name: getattr(call, name) for name in ("rank", "step", "module", "node", "path", "time_ns")
    }
    return FirstNan(value=value, cause=cause, operator=call.name, **fields)
