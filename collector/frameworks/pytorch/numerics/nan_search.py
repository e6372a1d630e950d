"""Looks at the tensors that matter, and reports the origin of the first bad value in one.

Those are the loss, the gradients, the weights, the buffers, an optimizer's state and a model's
output. All methods are called inside an `Unseen` block.
"""

import math
import re
import statistics
import zlib
from collections.abc import Iterable, Sequence
from time import monotonic_ns
from typing import Any

import torch

from collector.client.instrument import Instrument
from collector.frameworks.pytorch.numerics import lost_eps
from collector.frameworks.pytorch.numerics.history import History
from collector.frameworks.pytorch.numerics.models import Models, Named, leaves_of, parameters_of
from collector.frameworks.pytorch.numerics.origins import Origin, likeliest
from collector.frameworks.pytorch.numerics.reports import Reports
from collector.frameworks.pytorch.numerics.source_location import Location, Locations
from collector.frameworks.pytorch.numerics.suspects import Suspects
from collector.frameworks.pytorch.numerics.tracer import Tracer
from collector.frameworks.pytorch.numerics.values import Bad, Reader, as_real, bad_in, norms_of
from collector.frameworks.pytorch.operators.calls import Call, Tensors
from collector.vocabulary import nans

_LOSS_OPERATOR = re.compile(r"_loss|cross_entropy|kl_div")
Hit = tuple[Named, Bad]


class NanSearch:
    """The search for one process's first NaN or Inf that matters. It ends with its report."""

    def __init__(
        self,
        instrument: Instrument,
        reader: Reader,
        reports: Reports,
        models: Models,
        locations: Locations,
    ) -> None:
        self.is_over = False
        self.evidence: Tensors = {}  # saved with any finding: the step's batch and random state
        self.tracer = Tracer(lambda: instrument.steps.current, reports.note)
        self.suspects = Suspects()
        self.history = History(instrument)
        self._instrument = instrument
        self._reader = reader
        self._reports = reports
        self._models = models
        self._locations = locations
        self._called: set[int] = set()  # the models that have run since the last backward pass
        self._unused_loss: Origin | None = None
        self._bad_from_the_start: dict[str, Bad] = {}
        self._backward_ended_ns = 0
        self._first_norms: dict[str, float] = {}  # of the weights

    @property
    def _sees_operators(self) -> bool:
        return self._instrument.options.level == "op"

    # What comes in.

    def begin_step(self) -> None:
        self.suspects.begin_step()
        if not self._sees_operators:  # then nothing tells that such memory has been written since
            self.tracer.origins.forget(nans.COLLECTIVE)

    def take_batch(self, batch: Any) -> None:
        """From a DataLoader."""
        self._report_unused_loss()
        for key, tensor, bad in self._reader.bad_values(self._reader.values_in(batch)):
            if origin := self._seen_in_data(
                tensor, bad, nans.LOADER, f"the loader's batch ({key})"
            ):
                origin.batch = _checksum(tensor)

    def send_batch(self, batch: Any) -> None:
        """In a data worker."""
        for _, tensor, _ in self._reader.bad_values(self._reader.values_in(batch)):
            if origin := self.tracer.origins.of(tensor):
                self._reports.note_in_batch(origin, _checksum(tensor))

    def enter_model(self, model: Any, path: str, given: Tensors, *, is_new: bool) -> None:
        """For an outermost module that has parameters."""
        if id(model) in self._called:
            self._report_unused_loss()
        follows_a_model = bool(self._called - {id(model)})
        self._called.add(id(model))
        if is_new:
            self._first_norms = self._weight_norms(model) | self._first_norms
            self._pass_over(self._models.parameters(model) + self._models.buffers(model), path)
        for key, tensor, bad in self._reader.bad_values(given):
            if tensor.grad_fn is None and not follows_a_model:
                self._seen_in_data(tensor, bad, path, f"the input of {path} ({key})")
            elif not self._sees_operators:
                self.follow_input(tensor, bad, Location(path), nans.IN_INPUT)

    def _seen_in_data(self, tensor: Any, bad: Bad, receiver: str, place: str) -> Origin | None:
        if bad.is_mask:
            return None
        origin = self.tracer.origins.of(tensor)
        if origin is None or origin.cause in (nans.CONSTANT, nans.UNSEEN):
            earlier = self.suspects.current
            location = self._locations.here()
            origin = self.tracer.new_origin(nans.DATA, receiver, location, bad)
            origin.notes["seen"] = f"It was seen in {place}."
            origin.batch = earlier.batch if earlier else ""  # of which this may be a copy
            origin.hold(Call(receiver, {"0": tensor}))
            self.tracer.origins.trace(tensor, origin)
        self.suspects.add(origin)
        return origin

    def follow_input(self, tensor: Any, bad: Bad, caller: Location, operator: str) -> Origin | None:
        """Above `--level op`. With no origin and no suspect, the caller's own code has made it."""
        origin = self.tracer.origins.of(tensor)
        if origin is None and not bad.is_mask:
            origin = self.suspects.current
            origin = origin or self.tracer.made(Call(operator, outputs={"0": tensor}), caller, bad)
            self.tracer.origins.trace(tensor, origin)
        self.suspects.add(origin)
        return origin

    def _pass_over(self, held: Iterable[Named], receiver: str) -> None:
        """What a model starts with may be meant, or never used. It is only traced."""
        for each, bad in self._hits(held):
            self._bad_from_the_start[each.name] = bad
            origin = self.tracer.origins.of(each.tensor)
            if origin is None or origin.cause != nans.MADE:
                cause = nans.CONSTANT if bad.is_mask else nans.WEIGHTS
                origin = self.tracer.new_origin(cause, receiver, Location(each.module), bad)
                origin.notes["seen"] = f"{each.name} had it when the model was first called."
                self.tracer.origins.trace(each.tensor, origin)
            self.suspects.add(origin)

    # What is computed.

    def take_call(self, call: Call, location: Location) -> None:
        origin = self.tracer.examine(call, location)
        if call.tracks_gradients or _LOSS_OPERATOR.search(call.name):
            self.consider_as_loss(call.outputs, origin, location)

    def take_collective(self, call: Call, location: Location) -> None:
        origin = self.tracer.enter_collective(call, location)
        if origin is not None and origin.cause != nans.COLLECTIVE:
            self.suspects.add(origin)
        elif origin is not None and location.node:
            self.suspects.add_foreign(origin)

    def consider_as_loss(self, outputs: Tensors, origin: Origin | None, where: Location) -> None:
        """A job that tests its loss never starts a backward pass from a bad one."""
        scalars = [each for each in outputs.values() if each.numel() == 1]
        if origin and self._called and not where.node and not self.tracer.in_scaler:
            bad = bad_in(*scalars)
            if bad.nan or (bad.above and origin.cause != nans.CONSTANT):
                self._unused_loss = origin

    def _report_unused_loss(self) -> None:
        if origin := self._unused_loss:
            origin.notes["reach"] = "It reached the loss, and no backward pass followed."
            self._report(origin, reached=nans.LOSS)

    # What matters.

    def leave_model(self, model: Any, result: Any, location: Location) -> None:
        outputs = [Named(key, "", each) for key, each in self._reader.values_in(result).items()]
        hits = [each for each in self._check(nans.OUTPUT, outputs) if self._spoils_output(*each)]
        self._blame(nans.OUTPUT, hits, location)
        hits = self._spoilt(self._check(nans.BUFFERS, self._models.buffers(model)))
        self._blame(nans.BUFFERS, [each for each in hits if self._spoils_output(*each)], location)

    def _spoils_output(self, named: Named, bad: Bad) -> bool:
        """Masks and log-probabilities are healthy, and so is an Inf that the job has written."""
        origin = self.tracer.origins.of(named.tensor)
        if bad.nan or origin is None:
            return not bad.is_mask
        is_logarithm = bad.is_mask and ("log" in origin.operator or not self._sees_operators)
        return origin.cause != nans.CONSTANT and not is_logarithm and not self._is_masked(origin)

    @staticmethod
    def _is_masked(origin: Origin) -> bool:
        """The sum of two masks that are written as the least finite number overflows."""
        return origin.bad.is_mask and origin.operator.startswith("aten::add")

    def take_loss(self, roots: Any, location: Location) -> None:
        """What a backward pass starts from, before any scaling."""
        self._unused_loss = None
        named = [Named(key, "", each) for key, each in self._reader.values_in(roots).items()]
        scalars = [each.tensor for each in named if each.tensor.numel() == 1]
        if scalars and not any(each.is_complex() for each in scalars):
            self.history.add_loss(sum(each.item() for each in scalars))
        hits = self._check(nans.LOSS, named)
        self._blame(nans.LOSS, [h for h in hits if h[1].nan or h[0].tensor.numel() == 1], location)

    def after_backward(self, roots: Any, result: Any, scale: float, location: Location) -> None:
        """`result` has the gradients that `torch.autograd.grad` returns."""
        self._called, self._unused_loss, self._backward_ended_ns = set(), None, monotonic_ns()
        returned = [Named(key, "", each) for key, each in self._reader.values_in(result).items()]
        stored = [] if returned else self._gradients(self._models.parameters())
        if not returned and (not stored or (self._sees_operators and self.tracer.origins)):
            known = {id(each.tensor) for each in stored}
            leaves = self._gradients(Named("", "", each) for each in leaves_of(roots))
            stored += [each for each in leaves if id(each.tensor) not in known]
        gradients = returned + stored
        if gradients:
            self._reports.say_checked(nans.GRADIENTS)
        norms = norms_of([each.tensor for each in gradients])
        doubtful = [at for at, norm in enumerate(norms) if not math.isfinite(norm)]
        hits = self._hits(gradients[at] for at in doubtful)
        if not hits and not returned:
            for at in doubtful:  # only its square has overflowed
                norms[at] = as_real(gradients[at].tensor).cpu().double().norm().item()
            self.history.add_norms(
                (each.module, norm / scale) for each, norm in zip(stored, norms, strict=True)
            )
        if hits and not self._may_be_skipped(hits):
            self._blame(nans.GRADIENTS, hits, location)

    def _may_be_skipped(self, hits: Sequence[Hit]) -> bool:
        """A scaler leaves out an update that overflows. Some jobs have one of their own."""
        origins = filter(None, (self.tracer.origins.of(each.tensor) for each, _ in hits))
        is_half = any(each.tensor.dtype == torch.float16 for each, _ in hits)
        is_half = is_half or any(each.is_half for each in origins)
        return self.tracer.is_scaling or (is_half and self._models.has_optimizer)

    def check_gradients(self, optimizer: Any, location: Location) -> None:
        """For those that no scale can save."""
        gradients = self._gradients(self._parameters_of(optimizer))
        self._blame(nans.GRADIENTS, self._hits(gradients), location)

    def after_update(self, optimizer: Any, location: Location) -> None:
        self.history.add_learning_rate(optimizer)
        parameters = parameters_of(optimizer)
        states = [each for own in optimizer.state.values() for each in _state_tensors(own).values()]
        self._reports.say_checked(nans.PARAMETERS)
        if states:
            self._reports.say_checked(nans.STATE)
        unsure = (each for each in (*parameters, *states) if not self._reader.is_clean(each))
        if not self._hits(Named("", "", each) for each in unsure):
            return
        named = self._parameters_of(optimizer)
        state = [
            Named(f"{key} of {each.name}", each.module, tensor)
            for each in named
            for key, tensor in _state_tensors(optimizer.state.get(each.tensor)).items()
        ]
        weights, spoilt_state = self._spoilt(self._hits(named)), self._hits(state)
        spoilt_state = [each for each in spoilt_state if self._spoils_output(*each)]
        if weights or spoilt_state:
            self.check_gradients(optimizer, location)
        reason = self._lost_eps_of(optimizer, named, weights)
        self._blame(nans.PARAMETERS, weights, location, optimizer, reason)
        self._blame(nans.STATE, spoilt_state, location, optimizer)

    def _lost_eps_of(self, optimizer: Any, named: Sequence[Named], hits: Sequence[Hit]) -> str:
        """If the first bad weight is bad only where its second moment is zero."""
        for hit, _ in hits[:1]:
            parameter = next(each.tensor for each in named if each.name == hit.name)
            groups = (g for g in optimizer.param_groups if any(p is parameter for p in g["params"]))
            eps, state = next(groups).get("eps"), optimizer.state.get(parameter, {})
            moments = (
                self._reader.local(state.get(k)) for k in ("exp_avg_sq", "square_avg", "sum")
            )
            squares = next((each for each in moments if each is not None), None)
            is_lost = isinstance(eps, float) and 0 < eps <= lost_eps.LEAST_HALF
            if is_lost and squares is not None and squares.dtype == torch.float16:
                is_explained = torch.equal(squares == 0, ~hit.tensor.isfinite())
                return lost_eps.in_words(eps) if is_explained else ""
        return ""

    def finish(self) -> None:
        self._report_unused_loss()
        if origin := self._reports.first_noted:
            origin.notes["reach"] = (
                "Whether it matters is not known: the job has no model, loss or gradients."
            )
            self._report(origin)

    # How one is blamed.

    def _parameters_of(self, optimizer: Any) -> list[Named]:
        self._models.add_optimizer(optimizer)
        own = {id(each) for each in parameters_of(optimizer)}
        return [each for each in self._models.parameters() if id(each.tensor) in own]

    def _gradients(self, parameters: Iterable[Named]) -> list[Named]:
        return self._local(
            each._replace(tensor=each.tensor.grad) for each in parameters if each.tensor.is_leaf
        )

    def _local(self, named: Iterable[Named]) -> list[Named]:
        found = (Named(name, module, self._reader.local(each)) for name, module, each in named)
        return [each for each in found if each.tensor is not None]

    def _hits(self, named: Iterable[Named]) -> list[Hit]:
        listed = self._local(named)
        return [(listed[at], bad) for at, bad in self._reader.bad_among([n.tensor for n in listed])]

    def _check(self, sink: str, named: Iterable[Named]) -> list[Hit]:
        if listed := self._local(named):
            self._reports.say_checked(sink)
        return self._hits(listed)

    def _spoilt(self, hits: Iterable[Hit]) -> list[Hit]:
        """Those with a kind of bad value that they did not start with."""

        def is_new(named: Named, bad: Bad) -> bool:
            before = self._bad_from_the_start.get(named.name, Bad())
            return any(now and not then for now, then in zip(bad, before, strict=True))

        return [each for each in hits if is_new(*each)]

    def _blame(
        self,
        sink: str,
        hits: Sequence[Hit],
        location: Location,
        optimizer: Any = None,
        reason: str = "",
    ) -> None:
        if not hits or self.is_over:
            return
        traced = [self.tracer.origins.of(each.tensor) for each, _ in hits]
        origin = likeliest(traced)
        if origin is not None and optimizer is not None and not self._sees_operators:
            origin = None  # the update has written it since
        # A backward pass goes from the last parameter to the first.
        at = traced.index(origin) if origin else -1 if sink == nans.GRADIENTS else 0
        named, bad = hits[at]
        suspect = None if self._sees_operators else self._suspect_for(sink)
        if origin is None or (origin.cause == nans.COLLECTIVE and suspect):
            origin = suspect or self._first_seen_in(sink, named, bad, location)
        if origin.cause == nans.COLLECTIVE:
            origin.bad, origin.step = bad, self._instrument.steps.current
        origin.reason = origin.reason or reason
        is_updated = optimizer is not None and origin.time_ns > self._backward_ended_ns
        if is_updated and not origin.location.module:
            origin.location = origin.location._replace(module=named.module)
        name = "" if named.name.replace(".", "").isdecimal() else named.name
        origin.notes["reach"] = _reach_in_words(sink, origin, name, len(hits))
        updater = type(optimizer).__name__ if is_updated else None
        self._report(origin, reached=sink, tensor=name or None, optimizer=updater)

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
        weights = self._local(self._models.parameters(model))
        norms = norms_of([each.tensor for each in weights])
        return {each.name: norm for each, norm in zip(weights, norms, strict=True)}

    def _weight_growth(self) -> float | None:
        """The median of the parameters, since they were first seen."""
        now, first = self._weight_norms(), self._first_norms
        ratios = [now[name] / norm for name, norm in first.items() if name in now and norm > 0]
        ratios = [each for each in ratios if not math.isnan(each)]
        return statistics.median_low(ratios) if ratios else None

    def _report(self, origin: Origin, **reach: str | None) -> None:
        if self.is_over:
            return
        self.is_over = True
        self.history.end_step()
        self.history.send()
        self._reports.report(origin, self.evidence, weight_growth=self._weight_growth(), **reach)
        self.tracer.origins.forget()
        self.evidence, self._unused_loss, origin.tensors = {}, None, {}


def _reach_in_words(sink: str, origin: Origin, name: str, count: int) -> str:
    if origin.operator == sink and sink == nans.GRADIENTS and name:
        return f"Of the {count} that have it, the last in the model is that of {name}."
    if origin.operator == sink:
        return ""
    words = f"It reached the {sink}{f' ({name})' if name else ''}."
    is_forward = not origin.location.node and origin.operator.startswith("aten::")
    if sink == nans.GRADIENTS and is_forward and origin.cause != nans.COLLECTIVE:
        words += " The loss was finite: masking a value does not keep it out of the backward pass."
    return words


def _state_tensors(state: Any) -> Tensors:
    """Of one parameter. A count of steps is left out."""
    items = state.items() if isinstance(state, dict) else ()
    return {key: each for key, each in items if isinstance(each, torch.Tensor) and key != "step"}


def _checksum(tensor: Any) -> str:
    data = as_real(tensor).cpu().contiguous().reshape(-1).view(torch.uint8)
    return f"{zlib.crc32(data.numpy().data):08x}"
