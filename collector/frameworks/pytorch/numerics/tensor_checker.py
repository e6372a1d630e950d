"""Dumps a job's tensors and searches them for a NaN, at the level that the options ask for."""

import json
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from collector.client.instrument import Instrument
from collector.frameworks.pytorch.device import graphs
from collector.frameworks.pytorch.hooks import Exits, safely, untraced
from collector.frameworks.pytorch.numerics import replay
from collector.frameworks.pytorch.numerics.nan_search import DATA, MADE, NanSearch, bad_in
from collector.frameworks.pytorch.numerics.source_location import Location, Locations
from collector.frameworks.pytorch.numerics.unseen import Unseen
from collector.frameworks.pytorch.operators import calls
from collector.frameworks.pytorch.operators.calls import Call, Tensors, copies, tensors_in
from collector.frameworks.pytorch.operators.observer import Observer
from collector.vocabulary.kinds import NONE
from collector.vocabulary.names import (
    NAN_SEARCH,
    SKIPPED_STEP,
)
from collector.vocabulary.torch_operators import UNINITIALIZED

COMPILED = "compiled region"


class TensorChecker:
    """Looks at the job's tensors, to dump them and to find a NaN.

    It is the observer's `Listener`, and the tracker tells it of everything above operators.
    """

    def __init__(self, instrument: Instrument, observer: Observer) -> None:
        self.locations = Locations()
        self._instrument = instrument
        self._observer = observer
        self._search = NanSearch(instrument)
        self._parameter_names: dict[int, str] = {}
        self._models: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._has_loader = self._has_met_a_capture = False
        self._said_level = ""
        instrument.steps.on_begin(lambda: safely(self._begin_step) if self.is_on else None)

    @property
    def is_on(self) -> bool:
        instrument = self._instrument
        if instrument.options.dump is None and not instrument.options.find_nan:
            return False
        if graphs.is_any_capturing():
            return False
        is_asked = instrument.options.dump is not None or self._searches
        return is_asked and not instrument.process.is_helper and instrument.is_recording

    @property
    def follows_modules(self) -> bool:
        return self._instrument.options.level != "step" and self.is_on

    @property
    def _searches(self) -> bool:
        return self._instrument.options.find_nan and not self._search.is_over

    @property
    def wants(self) -> int:
        options = self._instrument.options
        if not self.is_on:
            return 0
        if self._searches and self._said_level != options.level:
            self._said_level = options.level
            self._instrument.add_fact(NAN_SEARCH, options.level)
        has_peers = torch.distributed.is_available() and torch.distributed.is_initialized()
        wants = calls.COLLECTIVES if self._searches and has_peers else 0
        if options.level == "op" and self._searches:
            wants |= calls.NOT_FINITE
        if options.level == "op" and options.dump is not None:
            wants |= calls.DUMPS
        if wants and options.kernel_name:
            wants |= calls.VIEWS
        return wants

    def say_graphs_are_unseen(self) -> None:
        if not self._has_met_a_capture:
            self._has_met_a_capture = True
            self._instrument.note(
                "the job captured a graph of kernels. No values were dumped or checked during "
                "that, nor inside its replays."
            )

    def _unseen(self) -> Unseen:
        """For every block that looks at tensors, and so may end the search."""
        was_over = self._search.is_over

        def afterwards() -> None:
            if self._search.is_over != was_over:
                self._observer.update()

        return Unseen(self._observer.busy_depth(), afterwards)

    def _are_clean(self, values: Iterable[Any]) -> bool:
        """A quick look that spares most steps the careful one."""
        is_clean = self._observer.is_clean
        return all(
            each is None or (isinstance(each, torch.Tensor) and is_clean(each)) for each in values
        )

    def note_forward(self, name: str, sequence_number: int) -> None:
        self.locations.note_forward(name, sequence_number)

    def take_call(self, call: Call, reasons: int) -> None:
        if torch.compiler.is_compiling():
            return
        location = self.locations.here()
        with self._unseen():
            if reasons & calls.DUMPS and not UNINITIALIZED.match(call.name):
                self._dump(call, "op", location)
            if reasons & calls.COLLECTIVES:
                self._search.enter_collective(call, location)
            if reasons & calls.NOT_FINITE and self._searches:
                self._search.examine(call, location)

    def _dump(self, call: Call, role: str, location: Location, **fields: Any) -> None:
        arguments = json.dumps(call.scalars) if call.scalars else ""
        fields |= {
            "role": role,
            "module": location.module,
            "node": location.node,
            "arguments": arguments,
        }
        self._instrument.dump(call.name, call.named(), **fields)

    def enter_module(
        self, exits: Exits, module: Any, path: str, arguments: Any, is_outermost: bool
    ) -> None:
        """`arguments` are the positional ones, and then a dictionary of the keywords."""
        options, modules = self._instrument.options, self.locations.thread.modules
        outside, call, is_dumped = self.locations.here(), None, False
        with self._unseen():
            if is_outermost or options.level == "module":
                given = tensors_in(arguments[:-1]) | tensors_in(arguments[-1])
            if is_outermost and not outside.node:
                self._meet_model(module, path, given)
            if options.level == "module":
                is_dumped = options.dump is not None and self._instrument.wants_dump(path)
                if is_dumped or self._searches:
                    call = Call(
                        path, copies(given), originals=given, spreads=bool(module._parameters)
                    )
                if self._searches and not is_outermost:
                    self._blame_caller(given, outside)
        location, depth = outside._replace(module=path), len(modules)

        def finish() -> None:
            if len(modules) <= depth:
                return  # it was interrupted, and no dump is to be made twice
            del modules[depth:]
            result = exits.result
            if call is None and (
                not (is_outermost and self._searches) or self._are_clean([result])
            ):
                return
            with self._unseen():
                outputs = tensors_in(result)
                if call is not None:
                    call.outputs = outputs
                    if is_dumped:
                        self._dump(call, "module", location)
                        self._dump_gradients(outputs, location)
                    if self._searches:
                        self._search.examine(call, location)
                if is_outermost and self._searches:
                    self._search.require_finite(outputs, "model's output", location, only_nan=True)

        exits.append(finish)
        modules.append(path)

    def _blame_caller(self, given: Tensors, location: Location) -> None:
        """At module level, what is bad with no origin was made by the caller's own code."""
        search = self._search
        for tensor in given.values():
            bad = bad_in([tensor])
            if not (bad.nan or bad.above) or search.origin_of(tensor) is not None:
                continue
            if search.suspect is not None and search.suspect.cause == DATA:
                search.trace(tensor, search.suspect)
            else:
                origin = search.new_origin(MADE, location.module, location, bad.nan)
                origin.tensors = {"output.0": tensor}
                search.report(origin, None, location)
                return

    def _dump_gradients(self, outputs: Tensors, location: Location) -> None:
        def hook(key: str) -> Callable[[Any], None]:
            def dump(gradient: Any) -> None:
                with self._unseen():
                    call = Call(location.module, outputs={key: gradient})
                    self._dump(call, "module", location._replace(node="gradient of the output"))

            return untraced(
                lambda gradient: safely(dump, gradient) if gradient is not None else None
            )

        for key, tensor in outputs.items():
            if tensor.grad_fn is not None:
                tensor.register_hook(hook(key))

    def _meet_model(self, model: Any, path: str, given: Tensors) -> None:
        """Notes the weights once, and each batch, so that a comparison can check them first."""
        options = self._instrument.options
        batch = {key: tensor for key, tensor in given.items() if tensor.grad_fn is None}
        location = Location(path)
        if self._models.get(id(model)) is not model:
            self._models[id(model)] = model
            weights = {_without_wrappers(name): each for name, each in model.named_parameters()}
            self._parameter_names |= {id(each): name for name, each in weights.items()}
            listed = list(weights.items()) if options.dump is not None else []
            for at in range(0, len(listed), calls.MAX_TENSORS):
                some = dict(listed[at : at + calls.MAX_TENSORS])
                self._instrument.dump(path, some, role="weights", stats_only=True)
        if options.dump is not None and batch:
            is_whole = options.level == "step" and options.dump == "tensors"
            self._dump(Call(path, batch), "batch", location, stats_only=not is_whole)
        if self._searches and options.level != "op":
            if not self._has_loader:
                self._keep_batch(batch)
            for tensor in () if self._are_clean(batch.values()) else batch.values():
                if (bad := bad_in([tensor])) and self._search.origin_of(tensor) is None:
                    origin = self._search.new_origin(
                        DATA, path, self.locations.here()._replace(module=path), bad.nan
                    )
                    self._search.trace(tensor, origin)
                    self._search.suspect = origin if bad.nan or bad.above else self._search.suspect

    def take_batch(self, batch: Any) -> None:
        if self._searches and self._instrument.options.level != "op":
            self._has_loader = True
            with self._unseen():
                self._keep_batch(tensors_in(batch))

    def _keep_batch(self, batch: Tensors) -> None:
        if self._instrument.steps.current == NONE:
            self._search.evidence.clear()
        replay.add_batch(self._search.evidence, batch)

    def _begin_step(self) -> None:
        self._search.suspect = None
        if self._searches and self._instrument.options.level != "op":
            with self._unseen():
                self._search.evidence = replay.random_state()

    def enter_graph(self, exits: Exits, inputs: list[Any]) -> None:
        """A compiled graph is one call. It may reuse its inputs' memory, so they are copied.

        The inputs themselves are not held: a replayed graph needs them to die when they first did.
        """
        options = self._instrument.options
        if options.level != "op":
            return
        location = self.locations.here()
        with self._unseen():
            given = tensors_in(list(inputs))
            call = Call(COMPILED, copies(given))
            for key, copy in call.inputs.items():
                if (origin := self._search.origin_of(given[key])) is not None:
                    self._search.trace(copy, origin)
        depth = self._observer.graph_depth()
        depth_before = depth.value

        def finish() -> None:
            if depth.value == depth_before:
                return  # it was interrupted, and no dump is to be made twice
            depth.value = depth_before
            with self._unseen():
                call.outputs = tensors_in(exits.result)
                if options.dump is not None and options.matches(COMPILED):
                    self._dump(call, "op", location)
                if self._searches:  # it also returns what it saves for backward, masks and all
                    self._search.examine(call, location, is_certain=False)

        exits.append(finish)
        depth.value += 1

    def before_backward(self, roots: Any) -> None:
        if self._instrument.options.dump is None and self._are_clean(roots):
            return
        location = self.locations.here()
        with self._unseen():
            loss = tensors_in(roots)
            if (
                self._instrument.options.level == "step"
                and self._instrument.options.dump is not None
            ):
                self._dump(Call("loss", outputs=loss), "step", location)
            if self._searches and not self._search.is_scaling:
                self._search.require_finite(loss, "loss", location)

    def before_scaling(self, exits: Exits, loss: Any) -> None:
        search, location = self._search, self.locations.here()
        if self._searches:
            with self._unseen():
                search.require_finite(tensors_in(loss), "loss", location)
        exits.append(lambda: setattr(search, "in_scaler", False))
        search.is_scaling = search.in_scaler = True

    def before_update(self, optimizer: Any, scaler: Any = None) -> None:
        """With a `scaler`, the update was skipped. That is healthy until the scale is below 1."""
        options = self._instrument.options
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        if options.dump is None and scaler is None and self._are_clean(p.grad for p in parameters):
            return
        location = self.locations.here()
        with self._unseen():
            gradients = {
                self._parameter_names.get(id(each), str(number)): each.grad
                for number, each in enumerate(parameters)
                if calls.is_plain(each.grad)
            }
            if options.level == "step" and options.dump is not None:
                self._dump(
                    Call("gradients", outputs=gradients), "step", location._replace(node="backward")
                )
            # A fused optimizer is called with the scaler's verdict, and skips the update itself.
            is_skipped = scaler is not None or bool(getattr(optimizer, "found_inf", 0))
            if is_skipped and self._instrument.steps.current != NONE:
                self._instrument.add_fact(SKIPPED_STEP, str(self._instrument.steps.current))
            if self._searches and (
                not is_skipped or (scaler is not None and scaler.get_scale() < 1)
            ):
                self._search.require_finite(gradients, "gradients", location, scaled_too=True)


def _without_wrappers(name: str) -> str:
    return name.replace("_orig_mod.", "").removeprefix("module.")
