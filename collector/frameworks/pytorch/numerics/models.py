"""The job's models and optimizers, with the names of their tensors. None is kept alive."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

MAX_GRAPH_NODES = 100_000


class Named(NamedTuple):
    """A parameter, a buffer, a gradient or a part of an optimizer's state."""

    name: str
    module: str
    tensor: Any


class Models:
    """The outermost modules that the job has called. `path_of` names any module."""

    def __init__(self, path_of: Callable[[Any], str]) -> None:
        self.has_optimizer = False
        self._path_of = path_of
        self._models: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def meet(self, model: Any) -> bool:
        """Whether it is new."""
        is_new = self._models.get(id(model)) is not model
        self._models[id(model)] = model
        return is_new

    def add_optimizer(self, optimizer: Any) -> None:
        """Once it steps. One that only lies around may have old gradients."""
        self._optimizers[id(optimizer)] = optimizer

    def buffers(self, model: Any) -> list[Named]:
        return list(self._held_by([model], "_buffers"))

    def parameters(self, model: Any = None) -> list[Named]:
        """Of one model. Else of all, and those that only an optimizer has."""
        if model is not None:
            return list(self._held_by([model], "_parameters"))
        held = self._held_by(list(self._models.values()), "_parameters")
        found = {id(each.tensor): each for each in held}
        for optimizer in list(self._optimizers.values()):
            for number, each in enumerate(parameters_of(optimizer)):
                if id(each) not in found:
                    found[id(each)] = Named(f"parameter {number}", "", each)
        return list(found.values())

    def _held_by(self, models: Iterable[Any], kind: str) -> Iterator[Named]:
        waiting, seen = list(models)[::-1], set()
        while waiting:
            module = waiting.pop()
            if module is None or id(module) in seen:
                continue
            seen.add(id(module))
            waiting += list(module._modules.values())[::-1]
            for name, tensor in getattr(module, kind).items():
                if tensor is not None:
                    path = self._path_of(module)
                    yield Named(f"{path}.{name}", path, tensor)


def parameters_of(optimizer: Any) -> list[Any]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def leaves_of(roots: Iterable[Any]) -> list[Any]:
    """The tensors whose gradients a backward pass from these fills in."""
    waiting = [getattr(each, "grad_fn", None) for each in roots]
    seen: dict[Any, None] = {}
    while waiting and len(seen) < MAX_GRAPH_NODES:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen[node] = None
            waiting += [each for each, _ in node.next_functions]
    return [node.variable for node in seen if node.name().endswith("AccumulateGrad")]


def gradients_of(parameters: Iterable[Named]) -> list[Named]:
    return [
        Named(name, module, gradient)
        for name, module, each in parameters
        if each.is_leaf and (gradient := each.grad) is not None
    ]
