"""Dumps a job's tensors and searches them for a NaN, at the level that the options ask for."""

import ctypes
import json
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch

from collector.client.dumps import is_captured, send_dump
from collector.client.recorder import Recorder
from collector.protocol.kinds import NONE
from collector.protocol.operators import UNINITIALIZED
from collector.pytorch import calls, replay
from collector.pytorch.calls import Call, Tensors, copies, tensors_in
from collector.pytorch.hooks import Exits, safely, untraced
from collector.pytorch.nan_search import DATA, MADE, NanSearch, bad_in
from collector.pytorch.places import Place, Places
from collector.pytorch.unseen import Unseen

COMPILED = "compiled region"


class Observer(Protocol):
    def update(self) -> None: ...

    def is_clean(self, tensor: Any) -> bool: ...

    def busy_depth(self) -> ctypes.c_int32: ...

    def graph_depth(self) -> ctypes.c_int32: ...


class TensorChecker:
    """A `Listener` of the observer. The tracker tells it of everything above operators."""

    def __init__(self, recorder: Recorder, observer: Observer) -> None:
        self.places = Places()
        self._recorder = recorder
        self._observer = observer
        self._search = NanSearch(recorder)
        self._parameter_names: dict[int, str] = {}
        self._models: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._has_loader = False
        self._said_level = ""
        recorder.steps.on_begin.append(lambda: safely(self._begin_step) if self.is_on else None)

    @property
    def is_on(self) -> bool:
        recorder = self._recorder
        if recorder.options.dump is None and not recorder.options.find_nan:
            return False
        is_asked = recorder.options.dump is not None or self._searches
        return is_asked and not recorder.is_helper and recorder.gate.admits(recorder.step)

    @property
    def follows_modules(self) -> bool:
        return self._recorder.options.level != "step" and self.is_on

    @property
    def _searches(self) -> bool:
        return self._recorder.options.find_nan and not self._search.is_over

    @property
    def wants(self) -> int:
        options = self._recorder.options
        if not self.is_on:
            return 0
        if self._searches and self._said_level != options.level:
            self._said_level = options.level
            self._recorder.add_row("facts", name="nan search", value=options.level)
        has_peers = torch.distributed.is_available() and torch.distributed.is_initialized()
        wants = calls.COLLECTIVES * (self._searches and has_peers)
        if options.level == "op":
            wants |= calls.NOT_FINITE * self._searches | calls.DUMPS * (options.dump is not None)
        return wants and wants | calls.VIEWS * bool(options.kernel_name)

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
        self.places.note_forward(name, sequence_number)

    def take_call(self, call: Call, reasons: int) -> None:
        if torch.compiler.is_compiling():
            return
        place = self.places.here()
        with self._unseen():
            if reasons & calls.DUMPS and not UNINITIALIZED.match(call.name):
                self._dump(call, "op", place)
            if reasons & calls.COLLECTIVES:
                self._search.enter_collective(call, place)
            if reasons & calls.NOT_FINITE and self._searches:
                self._search.examine(call, place)

    def _dump(self, call: Call, role: str, place: Place, **fields: Any) -> None:
        arguments = json.dumps(call.scalars) if call.scalars else ""
        fields |= {"role": role, "module": place.module, "node": place.node, "arguments": arguments}
        send_dump(self._recorder, call.name, call.named(), **fields)

    def enter_module(
        self, exits: Exits, module: Any, path: str, arguments: Any, is_outermost: bool
    ) -> None:
        """`arguments` are the positional ones, and then a dictionary of the keywords."""
        options, modules = self._recorder.options, self.places.thread.modules
        outside, call, is_dumped = self.places.here(), None, False
        with self._unseen():
            if is_outermost or options.level == "module":
                given = tensors_in(arguments[:-1]) | tensors_in(arguments[-1])
            if is_outermost and not outside.node:
                self._meet_model(module, path, given)
            if options.level == "module":
                is_dumped = options.dump is not None and is_captured(self._recorder, path)
                if is_dumped or self._searches:
                    call = Call(
                        path, copies(given), originals=given, spreads=bool(module._parameters)
                    )
                if self._searches and not is_outermost:
                    self._blame_caller(given, outside)
        place, depth = outside._replace(module=path), len(modules)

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
                        self._dump(call, "module", place)
                        self._dump_gradients(outputs, place)
                    if self._searches:
                        self._search.examine(call, place)
                if is_outermost and self._searches:
                    self._search.require_finite(outputs, "model's output", place, only_nan=True)

        exits.append(finish)
        modules.append(path)

    def _blame_caller(self, given: Tensors, place: Place) -> None:
        """At module level, what is bad with no origin was made by the caller's own code."""
        search = self._search
        for tensor in given.values():
            bad = bad_in([tensor])
            if not (bad.nan or bad.above) or search.origin_of(tensor) is not None:
                continue
            if search.suspect is not None and search.suspect.cause == DATA:
                search.trace(tensor, search.suspect)
            else:
                origin = search.new_origin(MADE, place.module, place, bad.nan)
                origin.tensors = {"output.0": tensor}
                search.report(origin, None, place)
                return

    def _dump_gradients(self, outputs: Tensors, place: Place) -> None:
        def hook(key: str) -> Callable[[Any], None]:
            def dump(gradient: Any) -> None:
                with self._unseen():
                    call = Call(place.module, outputs={key: gradient})
                    self._dump(call, "module", place._replace(node="gradient of the output"))

            return untraced(
                lambda gradient: safely(dump, gradient) if gradient is not None else None
            )

        for key, tensor in outputs.items():
            if tensor.grad_fn is not None:
                tensor.register_hook(hook(key))

    def _meet_model(self, model: Any, path: str, given: Tensors) -> None:
        """Notes the weights once, and each batch, so that a comparison can check them first."""
        options = self._recorder.options
        batch = {key: tensor for key, tensor in given.items() if tensor.grad_fn is None}
        place = Place(path)
        if self._models.get(id(model)) is not model:
            self._models[id(model)] = model
            weights = {_without_wrappers(name): each for name, each in model.named_parameters()}
            self._parameter_names |= {id(each): name for name, each in weights.items()}
            listed = list(weights.items()) if options.dump is not None else []
            for at in range(0, len(listed), calls.MAX_TENSORS):
                some = dict(listed[at : at + calls.MAX_TENSORS])
                send_dump(self._recorder, path, some, role="weights", stats_only=True)
        if options.dump is not None and batch:
            is_whole = options.level == "step" and options.dump == "tensors"
            self._dump(Call(path, batch), "batch", place, stats_only=not is_whole)
        if self._searches and options.level != "op":
            if not self._has_loader:
                self._keep_batch(batch)
            for tensor in () if self._are_clean(batch.values()) else batch.values():
                if (bad := bad_in([tensor])) and self._search.origin_of(tensor) is None:
                    origin = self._search.new_origin(
                        DATA, path, self.places.here()._replace(module=path), bad.nan
                    )
                    self._search.trace(tensor, origin)
                    self._search.suspect = origin if bad.nan or bad.above else self._search.suspect

    def take_batch(self, batch: Any) -> None:
        if self._searches and self._recorder.options.level != "op":
            self._has_loader = True
            with self._unseen():
                self._keep_batch(tensors_in(batch))

    def _keep_batch(self, batch: Tensors) -> None:
        if self._recorder.step == NONE:
            self._search.evidence.clear()
        replay.add_batch(self._search.evidence, batch)

    def _begin_step(self) -> None:
        self._search.suspect = None
        if self._searches and self._recorder.options.level != "op":
            with self._unseen():
                self._search.evidence = replay.random_state()

    def enter_graph(self, exits: Exits, inputs: list[Any]) -> None:
        """A compiled graph is one call. It may reuse its inputs' memory, so they are copied."""
        options = self._recorder.options
        if options.level != "op":
            return
        place = self.places.here()
        with self._unseen():
            given = tensors_in(list(inputs))
            call = Call(COMPILED, copies(given), originals=given)
        depth = self._observer.graph_depth()
        depth_before = depth.value

        def finish() -> None:
            if depth.value == depth_before:
                return  # it was interrupted, and no dump is to be made twice
            depth.value = depth_before
            with self._unseen():
                call.outputs = tensors_in(exits.result)
                if options.dump is not None and options.matches(COMPILED):
                    self._dump(call, "op", place)
                if self._searches:  # it also returns what it saves for backward, masks and all
                    self._search.examine(call, place, is_certain=False)

        exits.append(finish)
        depth.value += 1

    def before_backward(self, roots: Any) -> None:
        if self._recorder.options.dump is None and self._are_clean(roots):
            return
        place = self.places.here()
        with self._unseen():
            loss = tensors_in(roots)
            if self._recorder.options.level == "step" and self._recorder.options.dump is not None:
                self._dump(Call("loss", outputs=loss), "step", place)
            if self._searches and not self._search.is_scaling:
                self._search.require_finite(loss, "loss", place)

    def before_scaling(self, exits: Exits, loss: Any) -> None:
        search, place = self._search, self.places.here()
        if self._searches:
            with self._unseen():
                search.require_finite(tensors_in(loss), "loss", place)
        exits.append(lambda: setattr(search, "in_scaler", False))
        search.is_scaling = search.in_scaler = True

    def before_update(self, optimizer: Any, scaler: Any = None) -> None:
        """With a `scaler`, the update was skipped. That is healthy until the scale is below 1."""
        options = self._recorder.options
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        if options.dump is None and scaler is None and self._are_clean(p.grad for p in parameters):
            return
        place = self.places.here()
        with self._unseen():
            gradients = {
                self._parameter_names.get(id(each), str(number)): each.grad
                for number, each in enumerate(parameters)
                if calls.is_plain(each.grad)
            }
            if options.level == "step" and options.dump is not None:
                self._dump(
                    Call("gradients", outputs=gradients), "step", place._replace(node="backward")
                )
            # A fused optimizer is called with the scaler's verdict, and skips the update itself.
            is_skipped = scaler is not None or bool(getattr(optimizer, "found_inf", 0))
            if is_skipped and self._recorder.step != NONE:
                self._recorder.add_row("facts", name="skipped step", value=str(self._recorder.step))
            if self._searches and (
                not is_skipped or (scaler is not None and scaler.get_scale() < 1)
            ):
                self._search.require_finite(gradients, "gradients", place, scaled_too=True)


def _without_wrappers(name: str) -> str:
    return name.replace("_orig_mod.", "").removeprefix("module.")
