"""Looks at the tensors that matter, and reports the origin of the first bad value in one.

Those are a model's output and buffers, the loss and the gradients. `updates.py` has the weights and
an optimizer's state. All methods are called inside an `Unseen` block.
"""

import math
import re
import zlib
from collections.abc import Iterable, Sequence
from time import monotonic_ns
from typing import Any

import torch

from collector.frameworks.pytorch.numerics.blame import Blame, Hit
from collector.frameworks.pytorch.numerics.models import Named, gradients_of, leaves_of
from collector.frameworks.pytorch.numerics.origins import Origin
from collector.frameworks.pytorch.numerics.source_location import Location, Locations
from collector.frameworks.pytorch.numerics.values import Bad, as_real, bad_in
from collector.frameworks.pytorch.operators.calls import Call, Tensors
from collector.vocabulary import nans

_LOSS_OPERATOR = re.compile(r"_loss|cross_entropy|kl_div")


class NanSearch:
    """The search for one process's first NaN or Inf that matters."""

    def __init__(self, blame: Blame, locations: Locations) -> None:
        self.blame = blame
        self.tracer, self.suspects, self.history = blame.tracer, blame.suspects, blame.history
        self._reader, self._reports, self._models = blame.reader, blame.reports, blame.models
        self._locations = locations
        self._called: set[int] = set()  # the models that have run since the last backward pass
        self._unused_loss: Origin | None = None

    # What comes in.

    def begin_step(self) -> None:
        self.suspects.begin_step()
        if (
            not self.blame.sees_operators
        ):  # then nothing tells that such memory has been written since
            self.tracer.origins.forget(nans.COLLECTIVE)

    def take_batch(self, batch: Any) -> None:
        """From a DataLoader."""
        self._report_unused_loss()
        for key, tensor, bad in self._reader.bad_values(self._reader.given_in(batch)):
            if origin := self._seen_in_data(
                tensor, bad, nans.LOADER, f"the loader's batch ({key})"
            ):
                origin.batch = _checksum(tensor)

    def send_batch(self, batch: Any) -> None:
        """In a data worker."""
        for _, tensor, _ in self._reader.bad_values(self._reader.given_in(batch)):
            if origin := self.tracer.origins.of(tensor):
                self._reports.note_in_batch(origin, _checksum(tensor))

    def enter_model(self, model: Any, path: str, given: Tensors, *, is_new: bool) -> None:
        """For an outermost module that has parameters."""
        if id(model) in self._called:
            self._report_unused_loss()
        follows_a_model = bool(self._called - {id(model)})
        self._called.add(id(model))
        if is_new:
            self.blame.note_first_weights(model)
            self._pass_over(self._models.parameters(model) + self._models.buffers(model), path)
        for key, tensor, bad in self._reader.bad_values(given):
            if tensor.grad_fn is None and not follows_a_model:
                self._seen_in_data(tensor, bad, path, f"the input of {path} ({key})")
            elif not self.blame.sees_operators:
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
            if origin is None:
                origin = self.tracer.made(Call(operator, outputs={"0": tensor}), caller, bad)
                origin.notes["seen"] = "It was made before that line, which hands it to a module."
            self.tracer.origins.trace(tensor, origin)
        self.suspects.add(origin)
        return origin

    def _pass_over(self, held: Iterable[Named], receiver: str) -> None:
        """What a model starts with may be meant, or never used. It is only traced."""
        for each, bad in self.blame.hits(held):
            self.blame.bad_from_the_start[each.name] = bad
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
            self.blame.report(origin, reached=nans.LOSS)

    # What matters.

    def leave_model(self, model: Any, result: Any, location: Location) -> None:
        outputs = [Named(key, "", each) for key, each in self._reader.values_in(result).items()]
        hits = self.blame.check(nans.OUTPUT, outputs)
        self.blame.lay(nans.OUTPUT, self.blame.unhealthy(hits), location)
        hits = self.blame.spoilt(self.blame.check(nans.BUFFERS, self._models.buffers(model)))
        self.blame.lay(nans.BUFFERS, self.blame.unhealthy(hits), location)

    def take_loss(self, roots: Any, location: Location) -> None:
        """What a backward pass starts from, before any scaling."""
        self._unused_loss = None
        named = [Named(key, "", each) for key, each in self._reader.values_in(roots).items()]
        scalars = [each.tensor for each in named if each.tensor.numel() == 1]
        if scalars and not any(each.is_complex() for each in scalars):
            self.history.add_loss(sum(each.item() for each in scalars))
        hits = self.blame.check(nans.LOSS, named)
        self.blame.lay(
            nans.LOSS, [h for h in hits if h[1].nan or h[0].tensor.numel() == 1], location
        )

    def after_backward(self, roots: Any, result: Any, scale: float, location: Location) -> None:
        """`result` has the gradients that `torch.autograd.grad` returns."""
        self._called, self._unused_loss, self.blame.backward_ended_ns = set(), None, monotonic_ns()
        returned = [Named(key, "", each) for key, each in self._reader.values_in(result).items()]
        stored = [] if returned else gradients_of(self._models.parameters())
        if not returned and (not stored or (self.blame.sees_operators and self.tracer.origins)):
            known = {id(each.tensor) for each in stored}
            leaves = gradients_of(Named("", "", each) for each in leaves_of(roots))
            stored += [each for each in leaves if id(each.tensor) not in known]
        gradients = returned + stored
        if gradients:
            self._reports.say_checked(nans.GRADIENTS)
        norms = self._reader.norms([each.tensor for each in gradients])
        self.blame.largest_gradient = max(norms, default=0.0)
        doubtful = [at for at, norm in enumerate(norms) if not math.isfinite(norm)]
        hits = self.blame.hits(gradients[at] for at in doubtful)
        if not hits and not returned:
            for at in doubtful:  # only its square has overflowed
                norms[at] = (
                    as_real(self._reader.local(gradients[at].tensor)).cpu().double().norm().item()
                )
            self.history.add_norms(
                (each.module, norm / scale) for each, norm in zip(stored, norms, strict=True)
            )
        if hits and not self._may_be_skipped(hits):
            self.blame.lay(nans.GRADIENTS, hits, location)

    def _may_be_skipped(self, hits: Sequence[Hit]) -> bool:
        """A scaler leaves out an update that overflows. Some jobs have one of their own."""
        origins = filter(None, (self.tracer.origins.of(each.tensor) for each, _ in hits))
        is_half = any(each.tensor.dtype == torch.float16 for each, _ in hits)
        is_half = is_half or any(each.is_half for each in origins)
        return self.tracer.is_scaling or (is_half and self._models.has_optimizer)

    def finish(self) -> None:
        self._report_unused_loss()
        weights = self.blame.spoilt(self.blame.hits(self._models.parameters()))
        self.blame.lay(nans.PARAMETERS, self.blame.unhealthy(weights), Location())
        if origin := self._reports.first_noted:
            origin.notes["reach"] = (
                "Whether it matters is not known: the job has no model, loss or gradients."
            )
            self.blame.report(origin)


def _checksum(tensor: Any) -> str:
    data = as_real(tensor).cpu().contiguous().reshape(-1).view(torch.uint8)
    return f"{zlib.crc32(data.numpy().data):08x}"
