"""What is dumped and checked around a module's call. All of it runs inside an `Unseen` block."""

from collections.abc import Callable
from typing import Any, Protocol

import torch

from collector.client.instrument import Instrument
from collector.frameworks.pytorch.numerics.dumper import Dumper
from collector.frameworks.pytorch.numerics.nan_search import NanSearch
from collector.frameworks.pytorch.numerics.origins import Origin, likeliest
from collector.frameworks.pytorch.numerics.source_location import Location
from collector.frameworks.pytorch.operators.calls import Call, Tensors, copies, tensors_in
from collector.vocabulary import nans

Ends = list[Callable[[Any], object]]  # what to call with the module's result, the last first


class Modes(Protocol):
    """What this process is to do now."""

    @property
    def dumps(self) -> bool: ...

    @property
    def searches(self) -> bool: ...


class ModuleChecks:
    """Hands modules' tensors to the dumper and to the search.

    `arguments` are the positional ones, and then a dictionary of the keywords.
    """

    def __init__(
        self, instrument: Instrument, modes: Modes, search: NanSearch, dumper: Dumper
    ) -> None:
        self._instrument = instrument
        self._modes = modes
        self._search = search
        self._dumper = dumper
        self._reader, self._reports, self._models = (
            search.blame.reader,
            search.blame.reports,
            search.blame.models,
        )

    def enter_outermost(self, module: Any, location: Location, arguments: Any) -> Ends:
        path, is_new = location.module, self._models.meet(module)
        given = tensors_in(arguments[:-1]) | tensors_in(arguments[-1])
        batch = {key: tensor for key, tensor in given.items() if tensor.grad_fn is None}
        if self._modes.dumps:
            if is_new:
                self._dumper.dump_weights(module, path)
            self._dumper.dump_batch(path, batch)
        if not self._modes.searches:
            return []
        if not (blame := self._search.blame).sees_operators:
            is_model = not self._models.is_bare(module)
            blame.replay.batches.give(batch, is_in_a_step=blame.is_in_a_step, is_model=is_model)
        if isinstance(module, torch.nn.modules.loss._Loss):
            return [lambda result: self._leave_loss(given, result, location)]
        if self._models.is_bare(module):  # a metric or a transform is no model
            return [lambda result: self._leave_helper(given, result, location)]
        self._search.enter_model(module, path, self._floats_in(arguments), is_new=is_new)
        return [lambda result: self._search.leave_model(module, result, location)]

    def _leave_helper(self, given: Tensors, result: Any, location: Location) -> Origin | None:
        """An outermost module with no parameters."""
        call = Call(location.module, given, self._reader.values_in(result))
        if call.outputs:
            self._reports.say_checked(nans.MODULES)
        if self._instrument.options.level == "step":
            return self._examine_module(call, location, self._search.suspects.current)
        return likeliest(map(self._search.tracer.origins.of, call.outputs.values()))

    def _leave_loss(self, given: Tensors, result: Any, location: Location) -> None:
        origin = self._leave_helper(given, result, location)
        self._search.consider_as_loss(self._reader.values_in(result), origin, location)

    def enter_any(self, module: Any, location: Location, caller: Location, arguments: Any) -> Ends:
        """At `--level module`."""
        path, search = location.module, self._search
        is_dumped = self._modes.dumps and self._instrument.wants_dump(path)
        if not (is_dumped or self._modes.searches):
            return []
        given = tensors_in(arguments[:-1]) | tensors_in(arguments[-1])
        call = Call(path, copies(given), originals=given, spreads=bool(module._parameters))
        bad = self._reader.bad_values(self._floats_in(arguments)) if self._modes.searches else []
        maker = caller.module or nans.IN_INPUT
        where = caller if caller.module else location
        origins = [search.follow_input(tensor, kind, where, maker) for _, tensor, kind in bad]
        if search.tracer.origins:
            held = self._reader.values_in([module._parameters, module._buffers])
            origins += map(search.tracer.origins.of, held.values())
        depth = search.suspects.enter_module()
        search.suspects.add(likeliest(origins))

        def leave(result: Any) -> None:
            suspect = search.suspects.leave_module(depth)
            if is_dumped:
                call.outputs = tensors_in(result)
                self._dumper.dump_module(call, location)
            if self._modes.searches:
                call.outputs = self._reader.values_in(result)
                if call.outputs:
                    self._reports.say_checked(nans.MODULES)
                self._examine_module(call, location, suspect)

        return [leave]

    def _examine_module(
        self, call: Call, location: Location, suspect: Origin | None
    ) -> Origin | None:
        """Gives its bad outputs an origin, and returns that."""
        tracer, found = self._search.tracer, []
        for key, tensor, bad in self._reader.bad_values(call.outputs):
            origin = tracer.origins.of(tensor)
            if origin is None and suspect is not None and not bad.is_mask:
                tracer.note_spreading(suspect, call, location, bad)
                origin = suspect
            origin = origin or tracer.made(
                Call(call.name, call.inputs, {key: tensor}), location, bad
            )
            tracer.origins.trace(tensor, origin)
            found.append(origin)
        self._search.suspects.add(likeliest(found))
        return likeliest(found)

    def _floats_in(self, arguments: Any) -> Tensors:
        return self._reader.given_in(arguments[:-1]) | self._reader.given_in(arguments[-1])

    def take_batch(self, batch: Any) -> None:
        """From a DataLoader."""
        self._search.take_batch(batch)
        if not (blame := self._search.blame).sees_operators:
            blame.replay.batches.fetch(tensors_in(batch), is_in_a_step=blame.is_in_a_step)
