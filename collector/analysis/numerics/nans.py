"""What a run says of NaNs: each rank's first, the footnotes, and what was and was not checked."""

import json
from typing import Any

import attrs
import numpy as np

from collector.analysis.numerics import history
from collector.analysis.numerics.first_nan import FirstNan, in_order
from collector.analysis.numerics.history import History, Trouble
from collector.analysis.numerics.nans_in_dumps import found_in_dumps
from collector.analysis.numerics.saved_calls import reason_in
from collector.analysis.reading.dataset import Dataset
from collector.text.units import counted
from collector.vocabulary import nans
from collector.vocabulary.names import (
    DATA_WORKER,
    NAN_CHECKED,
    NAN_SEARCH,
    NAN_UNCHECKED,
    ROLE,
    SKIPPED_STEP,
)

Row = dict[str, Any]

WEIGHT_GROWTH = 10  # from which it is worth a word
_SHOWN_CHECKS = {nans.OPERATORS: "operators", nans.MODULES: "modules' outputs"}
_SHOWN_CHECKS |= {each: f"the {each}" for each in nans.SINKS}


@attrs.frozen(kw_only=True)
class Search:
    """The result of a search. With no `checked`, nothing was, and `remedy` says what to do."""

    found: list[FirstNan] = attrs.field(factory=list)  # the cause first
    footnotes: list[FirstNan] = attrs.field(factory=list)
    troubles: list[Trouble] = attrs.field(factory=list)  # where nothing was found
    checked: str = ""
    unchecked: list[str] = attrs.field(factory=list)
    remedy: str = ""
    was_asked: bool = True  # the job was recorded with --find-nan, or with dumps


def search_of(dataset: Dataset) -> Search:
    facts: dict[str, dict[str, None]] = {}
    for fact in dataset.table("facts").to_pylist():
        facts.setdefault(fact["name"], {})[fact["value"]] = None
    options = [json.loads(each.capture or "{}") for each in dataset.clients]
    if NAN_SEARCH not in facts:
        return _search_dumps(dataset, was_asked=any(each.get("find_nan") for each in options))
    levels, checks = sorted(facts[NAN_SEARCH]), facts.get(NAN_CHECKED, {})
    stored = _Stored(dataset)
    found = stored.found(levels)
    if list(checks) == [nans.BEGUN] and not found:
        what = "operator" if "op" in levels else "module, loss or gradient"
        more = "" if "op" in levels else " --level op checks each operator."
        return Search(remedy=f"the job ran no {what} with floating-point values.{more}")
    listed = ", ".join(words for each, words in _SHOWN_CHECKS.items() if each in checks)
    chosen = sorted({str(each["steps"]) for each in options if each.get("steps")})
    unchecked = [*facts.get(NAN_UNCHECKED, ()), *(f"steps other than {each}" for each in chosen)]
    if skipped := sorted(map(int, facts.get(SKIPPED_STEP, ()))):
        which = f"{counted(len(skipped), 'step')} that a scaler skipped, up to step {skipped[-1]:,}"
        unchecked.append(f"the gradients of {which}")
    if not checks:
        unchecked.append("buffers and the optimizer's state, which this run's release left out")
    elif "op" not in levels and DATA_WORKER in facts.get(ROLE, ()):
        unchecked.append("what data workers do, apart from their batches")
    return Search(
        found=found,
        footnotes=stored.footnotes(found),
        troubles=[] if found else _troubles(dataset),
        checked=f"the job was checked at level {', '.join(levels)}" + (listed and f" ({listed})"),
        unchecked=unchecked,
    )


def _search_dumps(dataset: Dataset, *, was_asked: bool) -> Search:
    nans, count = found_in_dumps(dataset)
    if count:
        unchecked = ["values outside the dumps" + ("" if was_asked else ". Record with --find-nan")]
        return Search(found=nans, checked=f"{count:,} dumps were checked", unchecked=unchecked)
    if was_asked:
        return Search(remedy="no PyTorch code was recorded, and only that can be searched.")
    return Search(
        remedy="record a PyTorch job with --find-nan, or with --dump stats.", was_asked=False
    )


def _troubles(dataset: Dataset) -> list[Trouble]:
    """Those of the first process that has any: the ranks of one job share their gradients."""
    for each in history.histories(dataset):
        known = each.until(None)
        lasting, spike = history.divergence(known, ends_in_a_nan=False), history.spikes(known)
        if lasting and spike and spike.steps[0] >= lasting.steps[0]:
            spike = None
        if lasting or spike:
            return list(filter(None, (lasting, spike)))
    return []


class _Stored:
    """The rows that the jobs' searches have stored."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._findings = dataset.table("findings").to_pylist()
        self._origins = dataset.table("nan_origins").to_pylist()
        self._dumps: dict[tuple[int, int], Row] = {}
        for folder in dataset.folders if self._findings else ():
            dumps = folder.table("dumps").select(["client", "call", "path", "role", "arguments"])
            for row in dumps.to_pylist():
                if row["role"] == "finding" and row["path"]:
                    path = str(folder.path / row["path"])
                    self._dumps[row["client"], row["call"]] = row | {"path": path}

    def found(self, levels: list[str]) -> list[FirstNan]:
        reported = {row["client"]: row for row in self._origins if row["fate"] == nans.REPORTED}
        rows = [reported.get(row["client"], {}) | row for row in self._findings]
        rows = [self._followed_into_a_worker(row) for row in rows]
        by_finding = {_first_nan(row, self._saved(row).get("path")): row for row in rows}
        found = in_order(by_finding)
        return [self._explained(each, by_finding[each], levels) for each in found[:1]] + found[1:]

    def _followed_into_a_worker(self, row: Row) -> Row:
        """If a worker of that rank has sent the very tensor, its origin is the finding's."""
        if not row.get("batch") or row["cause"] != nans.DATA:
            return row
        sent = (
            each
            for each in self._dataset.narrowed(steps=None).table("nan_origins").to_pylist()
            if each["fate"] == nans.IN_BATCH and each["batch"] == row["batch"]
        )
        origin = next(sent, None)
        if origin is None:
            return row
        if origin["cause"] != nans.MADE:
            first = f"A data worker first saw it in {origin['operator']}, at {origin['source']}"
            return row | {"detail": f"{row['detail']} {first}"} if origin["source"] else row
        own = ("cause", "operator", "module", "node", "source", "own_source", "reason", "value")
        detail = f"It was made while the data was loaded. {row['detail']}"
        saved = {"saved": (origin["client"], origin["call"]), "detail": detail}
        return row | {name: origin[name] for name in own} | saved

    def _saved(self, row: Row) -> Row:
        return self._dumps.get(row.get("saved", (row["client"], row["call"])), {})

    def _explained(self, first: FirstNan, row: Row, levels: list[str]) -> FirstNan:
        arguments = self._saved(row).get("arguments")
        told = reason_in(first.path, first.operator, arguments, first.cause, first.tensor)
        detail = first.detail
        if first.cause == nans.COLLECTIVE:
            detail = f"{detail or ''} No rank was seen to make it: the sum over the ranks may have "
            detail = f"{detail.lstrip()}overflowed, or that rank was not checked."
        if first.cause in (nans.UNSEEN, nans.OWN_CODE):
            detail = (
                f"A file, numpy or an extension's kernel has written it. {detail or ''}".strip()
            )
        known = history.histories(self._dataset.narrowed(steps=None), row["client"])[:1]
        return attrs.evolve(
            first,
            reason=" ".join(filter(None, (told, first.reason))) or None,
            detail=detail,
            history=_way_there(known[0].until(first.step), row) if known else None,
            command=None if "op" in levels else _command(first, row.get("command")),
        )

    def footnotes(self, found: list[FirstNan]) -> list[FirstNan]:
        """What was made before a process's finding, in another place."""
        reported = {(each.operator, each.source) for each in found}
        ends = {row["client"]: row["time_ns"] for row in self._findings}
        by_place: dict[tuple[object, ...], FirstNan] = {}
        for row in self._origins:
            place = row["operator"], row["source"]
            is_earlier = row["time_ns"] < ends.get(row["client"], np.inf)
            if row["fate"] == nans.NOTED and is_earlier and place not in reported:
                by_place.setdefault(place, _first_nan(row))
        return list(by_place.values())


def _first_nan(row: Row, path: str | None = None) -> FirstNan:
    names = attrs.fields_dict(FirstNan).keys() & row.keys() - {"command"}
    return FirstNan(path=path, **{name: row[name] for name in names})


def _way_there(known: History, row: Row) -> str | None:
    trouble = history.divergence(known, ends_in_a_nan=True) or history.spikes(known)
    sentences = [trouble.text] if trouble else []
    growth, rates = row.get("weight_growth") or 0, known.rates[np.isfinite(known.rates)]
    # Weights grow in healthy jobs too, but slowly.
    if growth >= WEIGHT_GROWTH and (trouble or len(known.steps) < 2 * growth):
        much = history.fold(growth)
        rate = f" It was {rates[-1]:g}." if len(rates) else ""
        if rate and rates[-1] > 2 * rates[0]:
            rate += f" It began at {rates[0]:g}."
        sentences.append(
            f"The weights grew {much}, as they do under a learning rate that is too high.{rate}"
        )
    return " ".join(sentences) or None


def _command(first: FirstNan, job: str | None) -> str | None:
    """One that searches at `--level op`. Data is often loaded before the step that uses it."""
    if first.cause == nans.WEIGHTS:
        return None
    is_in_one_step = first.step is not None and first.cause == nans.MADE
    if job:
        steps = f" --steps {first.step}" if is_in_one_step else ""
        return f"collector run --find-nan --level op{steps} -- {job}"
    return 'collector.profile(find_nan=True, level="op")'
