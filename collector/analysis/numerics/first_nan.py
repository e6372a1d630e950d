"""The first NaN or Inf of one process, and its headline."""

from collections.abc import Iterable

import attrs

from collector.vocabulary import nans

EARLIER = "earlier"  # a cause that only dumps give
_CAUSES = {
    nans.MADE: "{operator} made {value}",
    nans.DATA: "{value} came in with the data, and was given to {operator}",
    nans.WEIGHTS: "{value} was in the weights from the start, and was given to {operator}",
    nans.COLLECTIVE: "{value} came from another rank, through {operator}",
    nans.UNWRITTEN: "{value} from memory that was never written was given to {operator}",
    nans.CONSTANT: "{value} was given to {operator} as a Python number",
    nans.UNSEEN: "{value} from outside torch's operators was given to {operator}",
    nans.OWN_CODE: "module {operator} wrote {value} in its own code, outside torch's operators",
    EARLIER: "{value} was given to {operator}, by the data or by a call that was not dumped",
}
_PLACES = {nans.IN_BACKWARD: "backward pass", nans.IN_INPUT: "input of a module"}
_PLACES |= {each: each for each in nans.SINKS}


@attrs.frozen(kw_only=True)
class FirstNan:
    """The first NaN or Inf of one process: what made it, where, and why.

    `own_source` is the user's line, if `source` is a library's. `tensor` is the parameter, buffer
    or output that it reached. `history` is the way there, and `command` names the operator.
    """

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
    own_source: str | None = None
    reason: str | None = None
    reached: str | None = None
    tensor: str | None = None
    optimizer: str | None = None
    history: str | None = None
    command: str | None = None

    @property
    def has_only_shown(self) -> bool:
        """Whether `operator` is only the place in which it was first seen."""
        return self.operator in _PLACES

    def headline(self) -> str:
        value = {"NaN": "a NaN", "Inf": "an Inf"}.get(self.value, self.value)
        words = _CAUSES.get(self.cause, _CAUSES[nans.MADE])
        what = words.format(value=value, operator=self.operator)
        if self.has_only_shown:
            is_named = self.tensor and self.operator in (nans.BUFFERS, nans.PARAMETERS, nans.STATE)
            place = self.tensor if is_named else f"the {_PLACES[self.operator]}"
            what = f"{value} first showed in {place}"
        if self.operator == nans.LOADER:
            what = f"{value} came in with the data"
        if self.optimizer:
            what += f", in {self.optimizer}'s update"
            what += f" of {self.tensor}" if self.tensor and not self.has_only_shown else ""
        step = "" if self.step is None else f", step {self.step}"
        return f"rank {self.rank}{step}: {what}"

    def details(self) -> dict[str, str]:
        """What is known of it, by title."""
        origin = f", from {self.forward_operator}" if self.forward_operator else ""
        known = {
            "why": self.reason,
            "module": self.module,
            "backward": self.node and self.node + origin,
            "line": self.source,
            "called": self.own_source,
            "note": self.detail,
            "before": self.history,
            "tensors": self.path,
        }
        return {title: text for title, text in known.items() if text}


def in_order(found: Iterable[FirstNan]) -> list[FirstNan]:
    """Clocks differ between hosts, so steps and causes come before times."""
    return sorted(
        found, key=lambda f: (f.step or 0, f.cause in (nans.COLLECTIVE, EARLIER), f.time_ns)
    )
