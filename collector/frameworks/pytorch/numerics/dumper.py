"""Sends the dumps that `--dump` asks for. All methods are called inside an `Unseen` block."""

import json
from collections.abc import Callable
from typing import Any

from collector.client.instrument import Instrument
from collector.frameworks.pytorch.hooks import safely, untraced
from collector.frameworks.pytorch.numerics.models import parameters_of
from collector.frameworks.pytorch.numerics.source_location import Location
from collector.frameworks.pytorch.numerics.unseen import Unseen
from collector.frameworks.pytorch.operators import calls
from collector.frameworks.pytorch.operators.calls import Call, Tensors, tensors_in


class Dumper:
    """Dumps calls, and what a comparison checks first: the weights and the batches."""

    def __init__(self, instrument: Instrument, unseen: Callable[[], Unseen]) -> None:
        self._instrument = instrument
        self._unseen = unseen
        self._parameter_names: dict[int, str] = {}

    def dump(self, call: Call, role: str, location: Location, **fields: Any) -> None:
        fields |= {
            "role": role,
            "module": location.module,
            "node": location.node,
            "arguments": json.dumps(call.scalars) if call.scalars else "",
        }
        self._instrument.dump(call.name, call.named(), **fields)

    def dump_module(self, call: Call, location: Location) -> None:
        """And, once it is there, the gradient of its outputs."""

        def hook(key: str) -> Callable[[Any], None]:
            def dump(gradient: Any) -> None:
                with self._unseen():
                    backward = location._replace(node="gradient of the output")
                    self.dump(Call(location.module, outputs={key: gradient}), "module", backward)

            return untraced(
                lambda gradient: safely(dump, gradient) if gradient is not None else None
            )

        self.dump(call, "module", location)
        for key, tensor in call.outputs.items():
            if tensor.grad_fn is not None:
                tensor.register_hook(hook(key))

    def dump_weights(self, model: Any, path: str) -> None:
        weights = [(_without_wrappers(name), each) for name, each in model.named_parameters()]
        self._parameter_names |= {id(each): name for name, each in weights}
        for at in range(0, len(weights), calls.MAX_TENSORS):
            some = dict(weights[at : at + calls.MAX_TENSORS])
            self._instrument.dump(path, some, role="weights", stats_only=True)

    def dump_batch(self, path: str, batch: Tensors) -> None:
        options = self._instrument.options
        is_whole = options.level == "step" and options.dump == "tensors"
        if batch:
            self.dump(Call(path, batch), "batch", Location(path), stats_only=not is_whole)

    def dump_loss(self, roots: Any, location: Location) -> None:
        self.dump(Call("loss", outputs=tensors_in(roots)), "step", location)

    def dump_gradients(self, optimizer: Any, location: Location) -> None:
        gradients = {
            self._parameter_names.get(id(each), str(number)): each.grad
            for number, each in enumerate(parameters_of(optimizer))
            if calls.is_plain(each.grad)
        }
        self.dump(Call("gradients", outputs=gradients), "step", location._replace(node="backward"))


def _without_wrappers(name: str) -> str:
    return name.replace("_orig_mod.", "").removeprefix("module.")
