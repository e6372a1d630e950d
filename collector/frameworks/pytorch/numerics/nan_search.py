"""Finds what made the first NaN or Inf, and keeps quiet about those that healthy jobs have.

Each tensor with such values is traced to its *origin*. A NaN or +Inf that is computed from finite
values is reported at once. The others may be meant: a mask, a missing value, memory that is not yet
written, a gradient that a scaler will skip. They are reported if they reach something that matters.
"""

import linecache
import math
from collections.abc import Iterable
from time import monotonic_ns
from typing import Any, NamedTuple

import attrs
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from collector.client.instrument import (
    Instrument,
    warn_once,
)
from collector.frameworks.pytorch.numerics.source_location import Location
from collector.frameworks.pytorch.operators.calls import Call, Tensors, copies
from collector.text.printable import printable
from collector.vocabulary.kinds import NONE
from collector.vocabulary.torch_operators import LITERAL, SPREADING, UNINITIALIZED

MADE, DATA, COLLECTIVE, UNWRITTEN, CONSTANT = (
    "made",
    "data",
    "collective",
    "uninitialized",
    "constant",
)
MAX_HELD_BYTES = 256 << 20  # of a call's inputs, copied in case it turns out to matter


class Bad(NamedTuple):
    """Which values that are not finite a tensor has: NaN, +Inf and -Inf."""

    nan: bool = False
    above: bool = False
    below: bool = False

    def __bool__(self) -> bool:
        return self.nan or self.above or self.below


def bad_in(tensors: Iterable[Any]) -> Bad:
    nan = above = below = False
    for tensor in tensors:
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor.resolve_conj())
        if tensor.is_floating_point() and tensor.numel():
            values = tensor.float() if tensor.element_size() == 1 else tensor
            low, high = (each.item() for each in torch.aminmax(values.detach()))
            nan, above, below = (
                nan or math.isnan(low),
                above or high == math.inf,
                below or low == -math.inf,
            )
    return Bad(nan, above, below)


@attrs.define
class Origin:
    """Where a value that is not finite came from."""

    cause: str
    operator: str
    location: Location
    step: int
    is_nan: bool = False
    is_scaled: bool = False
    tensors: Tensors = attrs.field(factory=dict)
    time_ns: int = attrs.field(factory=monotonic_ns)


class NanSearch:
    """The search for one process's first NaN or Inf. It ends with its report."""

    def __init__(self, instrument: Instrument) -> None:
        self.is_over = False
        self.is_scaling = False  # a gradient scaler is in use
        self.in_scaler = False
        self.evidence: Tensors = {}  # saved with any finding: the step's batch and random state
        self.suspect: Origin | None = None  # of this step, for what has not been traced
        self._instrument = instrument
        self._origins: dict[int, tuple[StorageWeakRef, Origin]] = {}

    def examine(self, call: Call, location: Location, *, is_certain: bool = True) -> None:
        """For a call whose outputs may be bad. Unless `is_certain`, what it makes may be meant."""
        outputs = {key: bad for key, tensor in call.outputs.items() if (bad := bad_in([tensor]))}
        if not outputs:
            return
        made = Bad(*map(any, zip(*outputs.values(), strict=True)))
        origin, is_reported = self._explain(call, location, made)
        for key in outputs:
            self.trace(call.outputs[key], origin)
        if is_reported and is_certain and not origin.is_scaled:
            self.report(origin, call if origin.cause != MADE else None, location)

    def _explain(self, call: Call, location: Location, made: Bad) -> tuple[Origin, bool]:
        """The origin of a call's bad outputs, and whether it is to be reported now."""
        if UNINITIALIZED.match(call.name):
            return self.new_origin(UNWRITTEN, call.name, location, made.nan), False
        inputs = {key: bad for key, tensor in call.inputs.items() if (bad := bad_in([tensor]))}
        scalars = [each for each in call.scalars.values() if not math.isfinite(each)]
        # A NaN comes from a NaN if there is one. Else an Inf explains an Inf, or is worth a look.
        keys = [key for key, bad in inputs.items() if bad.nan] if made.nan else []
        known = [self._origin_of(call, key, location, inputs[key]) for key in keys or inputs]
        earlier = min(known, key=lambda each: (each.cause != MADE, each.time_ns), default=None)
        if earlier is not None and (keys or not made.nan or earlier.is_scaled):
            is_foreign = earlier.cause == COLLECTIVE and made.nan
            return earlier, is_foreign or bool(
                made.nan and (call.spreads or SPREADING.match(call.name))
            )
        if LITERAL.match(call.name) or any(math.isnan(each) or not made.nan for each in scalars):
            return self.new_origin(
                DATA if made.nan else CONSTANT, call.name, location, made.nan
            ), False
        if earlier is not None and earlier.cause != CONSTANT:
            return earlier, True  # its Inf has now turned into a NaN
        origin = self.new_origin(MADE, call.name, location, made.nan)
        is_reported = (made.nan or made.above) and not origin.is_scaled
        if sum(t.nbytes for t in call.inputs.values()) <= MAX_HELD_BYTES:
            origin.tensors = Call(call.name, copies(call.inputs)).named()
        if is_reported:
            origin.tensors = call.named() | origin.tensors
        return origin, is_reported

    def _origin_of(self, call: Call, key: str, location: Location, bad: Bad) -> Origin:
        tensor: Any = call.originals.get(key, call.inputs[key])
        if (origin := self.origin_of(tensor)) is None:
            # Python's own -inf becomes a tensor when an operator is given it for one.
            is_mask = not bad.nan and (not bad.above or not tensor.dim())
            origin = self.new_origin(CONSTANT if is_mask else DATA, call.name, location, bad.nan)
            self.trace(tensor, origin)
        return origin

    def new_origin(self, cause: str, operator: str, location: Location, is_nan: bool) -> Origin:
        is_scaled = self.is_scaling and (
            self.in_scaler or bool(location.node) or cause == COLLECTIVE
        )
        return Origin(cause, operator, location, self._instrument.steps.current, is_nan, is_scaled)

    def trace(self, tensor: Any, origin: Origin) -> None:
        """By storage, which views share. The weak reference keeps its address from being reused."""
        self._origins = {key: each for key, each in self._origins.items() if not each[0].expired()}
        storage = tensor.untyped_storage()
        self._origins[storage._cdata] = StorageWeakRef(storage), origin

    def origin_of(self, tensor: Any) -> Origin | None:
        return self._origins.get(tensor.untyped_storage()._cdata, (None, None))[1]

    def enter_collective(self, call: Call, location: Location) -> None:
        """What is bad in its tensors afterwards, and was not before, is another rank's."""
        for tensor in call.inputs.values():
            bad, earlier = bad_in([tensor]), self.origin_of(tensor)
            if not bad or (earlier is not None and earlier.cause == UNWRITTEN):
                origin = self.new_origin(COLLECTIVE, call.name, location, True)
                self.trace(tensor, origin)
                self.suspect = self.suspect or (origin if location.node else None)
            elif earlier is None or earlier.cause == COLLECTIVE:
                origin = self.new_origin(
                    MADE, "backward" if location.node else call.name, Location(), bad.nan
                )
                origin.is_scaled = self.is_scaling
                self.trace(tensor, origin)
                if self.suspect is None or self.suspect.cause == COLLECTIVE:
                    self.suspect = origin

    def require_finite(
        self,
        tensors: Tensors,
        what: str,
        location: Location,
        *,
        only_nan: bool = False,
        scaled_too: bool = False,
    ) -> None:
        """For tensors that matter: the loss, gradients that are applied, a model's outputs."""
        floats = {
            key: t for key, t in tensors.items() if t.is_floating_point() and t.element_size() > 1
        }
        norms: Any = torch._foreach_norm(list(floats.values())) if floats else ()
        places = {(each.device, each.dtype) for each in norms}
        if len(places) > 1:
            norms = [each.to(norms[0].device, torch.float32) for each in norms]
        if not norms or math.isfinite(torch.stack(norms).sum().item()):
            return  # one wait for the device in all
        for key, tensor in floats.items():
            if (bad := bad_in([tensor])) and (bad.nan or not only_nan):
                origin, suspect = self.origin_of(tensor), self.suspect
                if origin is None and suspect and (suspect.cause != COLLECTIVE or scaled_too):
                    origin = suspect
                if origin is None:
                    origin = self.new_origin(MADE, what, location, bad.nan)
                    origin.tensors = {"output.0": tensor}
                if scaled_too or not origin.is_scaled:
                    named = f" ({key})" if not key.replace(".", "").isdecimal() else ""
                    origin.is_nan = bad.nan if origin.cause == COLLECTIVE else origin.is_nan
                    self.report(origin, None, location, f"It reached the {what}{named}.")
                    return

    def report(
        self, origin: Origin, consumer: Call | None, location: Location, detail: str = ""
    ) -> None:
        """Values from outside are reported at the `consumer` that they were given to."""
        self.is_over = True
        operator, where, tensors, step = (
            origin.operator,
            origin.location,
            origin.tensors,
            origin.step,
        )
        if origin.cause != MADE:
            step = self._instrument.steps.current
            if consumer is not None and origin.cause != COLLECTIVE:
                if (operator, where) != (consumer.name, location):
                    detail = f"It was first seen in {operator} at {where.file}:{where.line}."
                operator, where = consumer.name, location
            tensors = consumer.named() if consumer is not None else tensors
        call = None
        if saved := tensors | self.evidence:
            fields: dict[str, Any] = {"module": where.module, "node": where.node, "step": step}
            call = self._instrument.dump(
                operator, saved, role="finding", stats_only=False, **fields
            )
        text = linecache.getline(where.file, where.line).strip()[:200]
        value = "NaN" if origin.is_nan else "Inf"
        self._instrument.add_row(
            "findings",
            time_ns=origin.time_ns,
            step=None if step == NONE else step,
            value=value,
            cause=origin.cause,
            operator=operator,
            module=where.module or None,
            node=where.node or None,
            forward_operator=(where.node and where.forward_operator) or None,
            source=f"{where.file}:{where.line}: {text}".rstrip(": ") if where.file else None,
            detail=detail or None,
            call=call,
        )
        self._origins, self.evidence = {}, {}
        warn_once("nan", f"found the first {value}, in {printable(operator)}. See `collector nan`.")
