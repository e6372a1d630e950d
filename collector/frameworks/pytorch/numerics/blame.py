"""Finds bad values in tensors that matter, picks the origin to blame, and reports that."""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from collector.client.instrument import Instrument
from collector.frameworks.pytorch.numerics.history import History
from collector.frameworks.pytorch.numerics.models import Models, Named
from collector.frameworks.pytorch.numerics.origins import Origin, likeliest
from collector.frameworks.pytorch.numerics.replay import Replay
from collector.frameworks.pytorch.numerics.reports import Reports
from collector.frameworks.pytorch.numerics.source_location import Location
from collector.frameworks.pytorch.numerics.suspects import Suspects
from collector.frameworks.pytorch.numerics.tracer import Tracer
from collector.frameworks.pytorch.numerics.values import Bad, Reader
from collector.frameworks.pytorch.operators.calls import Call
from collector.vocabulary import nans
from collector.vocabulary.kinds import NONE

_MASKING = "The loss was finite: masking a value does not keep it out of the backward pass."

Hit = tuple[Named, Bad]


class Blame:
    """What the parts of one process's search share. The search is over with its first report."""

    def __init__(
        self, instrument: Instrument, reader: Reader, reports: Reports, models: Models
    ) -> None:
        self.is_over = False
        self.replay = Replay()
        self.tracer = Tracer(lambda: instrument.steps.current, reports.note)
        self.suspects = Suspects()
        self.history = History(instrument)
        self.bad_from_the_start: dict[str, Bad] = {}  # parameters and buffers, by name
        self.backward_ended_ns = 0
        self.largest_gradient = 0.0  # the norm of one, after the last backward pass
        self._instrument = instrument
        self.reader = reader
        self.reports = reports
        self.models = models
        self._first_norms: dict[str, float] = {}  # of the weights

    @property
    def level(self) -> str:
        return self._instrument.options.level

    @property
    def sees_operators(self) -> bool:
        return self.level == "op"

    @property
    def is_in_a_step(self) -> bool:
        return self._instrument.steps.current != NONE

    def note_first_weights(self, model: Any) -> None:
        self._first_norms = self._weight_norms(model) | self._first_norms

    def hits(self, named: Iterable[Named]) -> list[Hit]:
        """Those that are not finite, each as its local part."""
        listed = list(named)
        found = self.reader.bad_among([each.tensor for each in listed])
        return [
            (listed[at]._replace(tensor=self.reader.local(listed[at].tensor)), bad)
            for at, bad in found
        ]

    def check(self, sink: str, named: Sequence[Named]) -> list[Hit]:
        if sink not in self.reports.checked and any(
            self.reader.local(n.tensor) is not None for n in named
        ):
            self.reports.say_checked(sink)
        return self.hits(named)

    def spoilt(self, hits: Iterable[Hit]) -> list[Hit]:
        """Those with a kind of bad value that they did not start with."""

        def is_new(named: Named, bad: Bad) -> bool:
            before = self.bad_from_the_start.get(named.name, Bad())
            return any(now and not then for now, then in zip(bad, before, strict=True))

        return [each for each in hits if is_new(*each)]

    def unhealthy(self, hits: Iterable[Hit]) -> list[Hit]:
        return [each for each in hits if self._is_unhealthy(*each)]

    def _is_unhealthy(self, named: Named, bad: Bad) -> bool:
        """Masks and log-probabilities are healthy, and so is an Inf that the job has written."""
        origin = self.tracer.origins.of(named.tensor)
        if bad.nan or origin is None:
            return not bad.is_mask
        is_logarithm = bad.is_mask and ("log" in origin.operator or not self.sees_operators)
        return origin.cause != nans.CONSTANT and not is_logarithm and not self._is_masked(origin)

    @staticmethod
    def _is_masked(origin: Origin) -> bool:
        """The sum of two masks that are written as the least finite number overflows."""
        return origin.bad.is_mask and origin.operator.startswith("aten::add")

    def lay(
        self,
        sink: str,
        hits: Sequence[Hit],
        location: Location,
        optimizer: Any = None,
        reason: str = "",
    ) -> None:
        """Reports the origin of these bad values. `optimizer` has just updated them, if any has."""
        if not hits or self.is_over:
            return
        named, origin = self._origin_of(sink, hits, location, was_updated=optimizer is not None)
        origin.reason = origin.reason or reason
        is_updated = optimizer is not None and origin.time_ns > self.backward_ended_ns
        if is_updated and not origin.location.module:
            origin.location = origin.location._replace(module=named.module)
        name = "" if named.name.replace(".", "").isdecimal() else named.name
        origin.notes["reach"] = _reach_in_words(sink, origin, name, len(hits))
        if sink == nans.GRADIENTS and self._is_from_forward(origin):
            origin.notes["masking"] = _MASKING
        updater = type(optimizer).__name__ if is_updated else None
        self.report(origin, reached=sink, tensor=name or None, optimizer=updater)

    def _origin_of(
        self, sink: str, hits: Sequence[Hit], location: Location, *, was_updated: bool
    ) -> tuple[Named, Origin]:
        """The tensor to speak of, and where its bad values came from."""
        traced = [self.tracer.origins.of(each.tensor) for each, _ in hits]
        origin = likeliest(traced)
        if was_updated and not self.sees_operators:
            origin = None  # the update has written it since
        # A backward pass goes from the last parameter to the first.
        at = traced.index(origin) if origin else -1 if sink == nans.GRADIENTS else 0
        named, bad = hits[at]
        suspect = None if self.sees_operators else self._suspect_for(sink)
        if origin is None or (origin.cause == nans.COLLECTIVE and suspect):
            origin = suspect or self._first_seen_in(sink, named, bad, location)
        if origin.cause == nans.COLLECTIVE:
            origin.bad, origin.step = bad, self._instrument.steps.current
        return named, origin

    def _is_from_forward(self, origin: Origin) -> bool:
        """Whether one of this process's operators is known to have made it in a forward pass."""
        is_forward = origin.time_ns < self.backward_ended_ns and not origin.location.node
        return is_forward and origin.cause != nans.COLLECTIVE and self.sees_operators

    def _suspect_for(self, sink: str) -> Origin | None:
        suspect = self.suspects.current
        if suspect is None or sink in (nans.PARAMETERS, nans.STATE):
            return None
        return suspect if suspect.cause != nans.COLLECTIVE or sink == nans.GRADIENTS else None

    def _first_seen_in(self, sink: str, named: Named, bad: Bad, location: Location) -> Origin:
        if sink in (nans.BUFFERS, nans.PARAMETERS, nans.STATE):
            location = location._replace(module=named.module)
        origin = self.tracer.new_origin(nans.MADE, sink, location, bad)
        origin.hold(Call(sink, outputs={"0": named.tensor}))
        return origin

    def _weight_norms(self, model: Any = None) -> dict[str, float]:
        weights = self.models.parameters(model)
        norms = self.reader.norms([each.tensor for each in weights])
        return {each.name: norm for each, norm in zip(weights, norms, strict=True)}

    def _weight_growth(self) -> float | None:
        """The median of the parameters, since they were first seen."""
        now, first = self._weight_norms(), self._first_norms
        ratios = [now[name] / norm for name, norm in first.items() if name in now and norm > 0]
        ratios = [each for each in ratios if math.isfinite(each)]
        return statistics.median_low(ratios) if len(ratios) > len(first) / 2 else None

    def report(self, origin: Origin, **reach: str | None) -> None:
        if self.is_over:
            return
        self.is_over = True
        self.history.end_step()
        self.history.send()
        evidence = self.replay.tensors(is_in_a_step=self.is_in_a_step)
        self.reports.report(origin, evidence, weight_growth=self._weight_growth(), **reach)
        self.tracer.origins.forget()
        self.replay, origin.tensors = Replay(), {}


def _reach_in_words(sink: str, origin: Origin, name: str, count: int) -> str:
    if origin.operator != sink:
        return f"It reached the {sink}{f' ({name})' if name else ''}."
    if sink != nans.GRADIENTS or not name:
        return ""
    others = f", and in those of {count - 1:,} before it in the model" * (count > 1)
    return f"It is in the gradient of {name}{others}."
