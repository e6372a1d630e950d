"""Hands what the job does to the dumps and to the search, at the level that the options ask for."""

import weakref
from collections.abc import Callable
from time import monotonic_ns
from typing import Any

import torch

from collector.client.instrument import Instrument
from collector.frameworks.pytorch.device import graphs
from collector.frameworks.pytorch.hooks import Exits, safely
from collector.frameworks.pytorch.numerics.blame import Blame
from collector.frameworks.pytorch.numerics.dumper import Dumper
from collector.frameworks.pytorch.numerics.models import Models
from collector.frameworks.pytorch.numerics.module_checks import Ends, ModuleChecks
from collector.frameworks.pytorch.numerics.nan_search import NanSearch
from collector.frameworks.pytorch.numerics.own_code import OwnCode
from collector.frameworks.pytorch.numerics.reports import Reports
from collector.frameworks.pytorch.numerics.source_location import Locations
from collector.frameworks.pytorch.numerics.unseen import Unseen
from collector.frameworks.pytorch.numerics.updates import Updates
from collector.frameworks.pytorch.numerics.values import Reader, has_floats
from collector.frameworks.pytorch.operators import calls
from collector.frameworks.pytorch.operators.calls import Call, copies, tensors_in
from collector.frameworks.pytorch.operators.observer import Observer
from collector.vocabulary import nans
from collector.vocabulary.kinds import NONE
from collector.vocabulary.names import NAN_SEARCH, SKIPPED_STEP
from collector.vocabulary.torch_operators import UNINITIALIZED

COMPILED = "compiled region"


class TensorChecker:
    """Looks at the job's tensors, to dump them and to find a NaN.

    It is the observer's `Listener`, and the tracker tells it of everything above operators.
    Methods that take `exits` are hooks, as `hooks.py` has them.
    """

    def __init__(
        self, instrument: Instrument, observer: Observer, path_of: Callable[[Any], str]
    ) -> None:
        self.locations = Locations(observer.forward_thread)
        self.models = Models(path_of)
        self._instrument = instrument
        self._observer = observer
        self._reports = reports = Reports(instrument)
        self._reader = reader = Reader(observer.quick_norms, reports.say_unchecked)
        self._blame = Blame(instrument, reader, reports, self.models)
        self._search = NanSearch(self._blame, self.locations)
        self._updates = Updates(self._blame)
        self._dumper = Dumper(instrument, self._unseen)
        self._modules = ModuleChecks(instrument, self, self._search, self._dumper)
        self._own_code = OwnCode(reader, self._blame.tracer)
        self._scaler: Callable[[], Any] = lambda: None
        self._has_met_a_capture = self._serves_data = False
        self._said_level = ""
        instrument.steps.on_begin(lambda: safely(self._begin_step) if self.is_on else None)
        instrument.steps.on_end(self._search.history.end_step)

    @property
    def is_on(self) -> bool:
        instrument, options = self._instrument, self._instrument.options
        if options.dump is None and not options.find_nan:
            return False
        is_asked = self.dumps or self.searches
        return is_asked and instrument.is_recording and not graphs.is_any_capturing()

    @property
    def follows_modules(self) -> bool:
        return self.is_on and self._level != "step"

    @property
    def traces_operators(self) -> bool:
        return self._level == "op" and self.searches and self.is_on

    @property
    def _level(self) -> str:
        return self._instrument.options.level

    @property
    def dumps(self) -> bool:
        return self._instrument.options.dump is not None and not self._instrument.process.is_helper

    @property
    def searches(self) -> bool:
        if not self._instrument.options.find_nan or self._blame.is_over:
            return False
        return not self._instrument.process.is_helper or (self._serves_data and self._level == "op")

    @property
    def wants(self) -> int:
        if not self.is_on:
            return 0
        if self.searches and self._said_level != self._level:
            self._said_level = self._level
            self._instrument.add_fact(NAN_SEARCH, self._level)
            self._reports.say_checked(nans.BEGUN)
        has_peers = torch.distributed.is_available() and torch.distributed.is_initialized()
        wants = calls.COLLECTIVES if self.searches and has_peers else 0
        if self._level == "op" and self.searches:
            wants |= calls.NOT_FINITE
            wants |= 0 if nans.OPERATORS in self._reports.checked else calls.ANY_FLOATS
        if self._level == "op" and self.dumps:
            wants |= calls.DUMPS
        if wants and self._instrument.options.kernel_name:
            wants |= calls.VIEWS
        return wants

    def _unseen(self) -> Unseen:
        """For every block that looks at tensors, and so may end the search."""
        was_over = self._blame.is_over

        def afterwards() -> None:
            if self._blame.is_over != was_over:
                self._observer.update()

        return Unseen(self._observer.busy_depth(), afterwards)

    # The process.

    def inherit(self, parent: "TensorChecker") -> None:
        """After a fork, which leaves the parent's tensors where they were."""
        self._search.tracer.origins = parent._search.tracer.origins

    def serve_data(self) -> None:
        self._serves_data = True
        self._observer.update()

    def send_history(self) -> None:
        self._search.history.send()

    def close(self) -> None:
        if self.searches and not self._serves_data:
            if self._level == "op" and self._observer.has_failed_check:
                self._reports.say_unchecked("some operators, whose tensors could not be read")
            if self._level == "op" and not self._observer.sees_all_threads:
                self._reports.say_unchecked("operators on threads that the job started itself")
            with self._unseen():
                self._search.finish()
        self._search.history.end_step()
        self.send_history()

    def say_graphs_are_unseen(self) -> None:
        if self.searches:
            self._reports.say_unchecked("the kernels of captured graphs")
        if not self._has_met_a_capture:
            self._has_met_a_capture = True
            self._instrument.note(
                "the job captured a graph of kernels. No values were dumped or checked during "
                "that, nor inside its replays."
            )

    # Operators, and calls that count as one.

    def note_forward(self, name: str, sequence_number: int, thread: int) -> None:
        self.locations.note_forward(name, sequence_number, thread)

    def take_call(self, call: Call, reasons: int) -> None:
        if torch.compiler.is_compiling():
            return
        location = self.locations.here()
        with self._unseen():
            if reasons & calls.DUMPS and not UNINITIALIZED.match(call.name):
                self._dumper.dump(call, "op", location)
            if reasons & calls.COLLECTIVES:
                self._search.take_collective(call, location)
            if reasons & calls.NOT_FINITE and self.searches:
                self._search.tracer.lost_eps.notice(call)
                self._search.take_call(call, location)
                is_first = nans.OPERATORS not in self._reports.checked
                if is_first and any(map(has_floats, call.outputs.values())):
                    self._reports.say_checked(nans.OPERATORS)
                    self._observer.update()

    def enter_function(self, exits: Exits, name: str, arguments: Any) -> None:
        """The forward or the backward of a custom autograd Function."""
        location, since_ns = self.locations.here(), monotonic_ns()

        def finish() -> None:
            with self._unseen():
                outputs = self._reader.values_in(exits.result)
                if self.searches and self._reader.bad_values(outputs):
                    # What it has changed in place does not show what it was given.
                    written = {each.untyped_storage()._cdata for each in outputs.values()}
                    given = self._reader.values_in(arguments).items()
                    inputs = {k: t for k, t in given if t.untyped_storage()._cdata not in written}
                    call = Call(name, inputs, outputs)
                    self._search.tracer.leave_function(call, location, since_ns)

        exits.append(finish)

    def enter_graph(self, exits: Exits, inputs: list[Any]) -> None:
        """A compiled graph is one call. It may reuse its inputs' memory, so they are copied.

        The inputs themselves are not held: a replayed graph needs them to die when they first did.
        """
        if self._level != "op":
            return
        location, origins = self.locations.here(), self._search.tracer.origins
        with self._unseen():
            given = tensors_in(list(inputs))
            call = Call(COMPILED, copies(given))
            for key, copy in call.inputs.items():
                if (origin := origins.of(given[key])) is not None:
                    origins.trace(copy, origin)
        depth = self._observer.graph_depth()
        depth_before = depth.value

        def finish() -> None:
            if depth.value == depth_before:
                return  # it was interrupted, and no dump is to be made twice
            depth.value = depth_before
            with self._unseen():
                call.outputs = tensors_in(exits.result)
                if self.dumps and self._instrument.options.matches(COMPILED):
                    self._dumper.dump(call, "op", location)
                if self.searches:
                    self._reports.say_unchecked("operators inside compiled graphs")
                    self._search.tracer.examine(call, location)

        exits.append(finish)
        depth.value += 1

    # Modules.

    def enter_module(
        self, exits: Exits, module: Any, path: str, arguments: Any, is_outermost: bool
    ) -> None:
        """`arguments` are the positional ones, and then a dictionary of the keywords."""
        modules, caller = self.locations.thread.modules, self.locations.here()
        location, depth = caller._replace(module=path), len(modules)
        is_outermost = is_outermost and not caller.node and not self._serves_data
        ends: Ends = []

        def finish() -> None:
            del modules[depth:]
            while ends:
                with self._unseen():
                    ends.pop()(exits.result)  # if it is interrupted, no dump is made twice

        exits.append(finish)
        if is_outermost or self._level == "module" or self.traces_operators:
            with self._unseen():
                if is_outermost:
                    ends += self._modules.enter_outermost(module, location, arguments)
                if self._level == "module":
                    ends += self._modules.enter_any(module, location, caller, arguments)
                elif self.traces_operators:
                    ends += self._own_code.enter(module, location, arguments)
        modules.append(path)

    # Batches and steps.

    def take_batch(self, batch: Any) -> None:
        if self.searches:
            with self._unseen():
                self._modules.take_batch(batch)

    def fetch(self, exits: Exits) -> None:
        """A loader is about to put a batch together."""

        def finish() -> None:
            with self._unseen():
                self._search.send_batch(exits.result)

        if self._serves_data and self.traces_operators:
            exits.append(finish)

    def _begin_step(self) -> None:
        self._search.begin_step()
        if self.searches and self._level != "op":
            with self._unseen():
                self._blame.replay.begin_step()

    def resume_step(self) -> None:
        """After an evaluation or a save."""
        if self.is_on and self.searches and self._level != "op":
            with self._unseen():
                self._blame.replay.resume_step()

    def backward(self, exits: Exits, roots: Any) -> None:
        """The outermost pass."""
        location = self.locations.here()

        def finish() -> None:
            if self.searches and exits.error is None:
                with self._unseen():
                    scale = scaler.get_scale() if (scaler := self._scaler()) else 1.0
                    self._search.after_backward(roots, exits.result, scale, location)

        exits.append(finish)
        with self._unseen():
            if self._level == "step" and self.dumps:
                self._dumper.dump_loss(roots, location)
            if self.searches and not self._search.tracer.is_scaling:
                self._search.take_loss(roots, location)

    def scale(self, exits: Exits, scaler: Any, loss: Any) -> None:
        tracer, location = self._search.tracer, self.locations.here()
        if self.searches:
            with self._unseen():
                self._search.take_loss(loss, location)
        exits.append(lambda: setattr(tracer, "in_scaler", False))
        tracer.is_scaling = tracer.in_scaler = True
        self._scaler = weakref.ref(scaler)

    def update(self, exits: Exits, optimizer: Any) -> None:
        location = self.locations.here()

        def finish() -> None:
            if self.searches and exits.error is None:
                with self._unseen():
                    self._updates.after_update(optimizer, location)

        exits.append(finish)
        # A fused optimizer is called with the scaler's verdict, and skips the update itself.
        if getattr(optimizer, "found_inf", 0):
            self.skip_update(optimizer)
        else:
            self._dump_gradients(optimizer)

    def skip_update(self, optimizer: Any) -> None:
        """A scaler has left it out."""
        self._dump_gradients(optimizer)
        if self._instrument.steps.current != NONE:
            self._instrument.add_fact(SKIPPED_STEP, str(self._instrument.steps.current))
        location, scaler = self.locations.here(), self._scaler()
        with self._unseen():
            if self.searches and scaler is not None:
                self._updates.after_skipping(optimizer, scaler.get_scale(), location)

    def _dump_gradients(self, optimizer: Any) -> None:
        if self._level == "step" and self.dumps:
            location = self.locations.here()
            with self._unseen():
                self._dumper.dump_gradients(optimizer, location)
