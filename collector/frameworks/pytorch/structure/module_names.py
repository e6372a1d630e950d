"""A module's path in its model, such as `encoder.layers.2.linear1`."""

import weakref
from collections.abc import Callable

from torch.nn import Module

from collector.client.instrument import (
    callback,
)

# Attributes by which DDP, FSDP, torch.compile and checkpointing hold the model that they wrap.
_WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_PARALLEL = ("DistributedDataParallel", "DataParallel")


class ModuleNames:
    """The path of each module that the job has called.

    It is keyed by id, as a module may compare and hash as it likes. It keeps no module alive.
    """

    def __init__(self) -> None:
        self.on_change: Callable[[int], None] = lambda key: None  # a path is no longer true
        self._paths: dict[int, str] = {}
        self._parents: dict[int, weakref.ref[Module]] = {}
        self._watched: dict[int, weakref.ref[Module]] = {}

    def adopt(self, parent: Module, child: Module) -> None:
        """So that a part which is called before its whole is named as a part."""
        if not any(each is child for each in self._lineage(parent)):
            self._parents[self._key(child)] = weakref.ref(parent)
            self._paths.pop(id(child), None)
            self.on_change(id(child))

    def of(self, module: Module) -> str:
        if id(module) not in self._paths:
            for root in reversed(self._lineage(module)):
                self._name(root, self._paths.get(id(root), ""), set())
                if id(module) in self._paths:  # else it has left that parent since
                    break
        return self._paths[id(module)] or type(module).__name__

    def _lineage(self, module: Module | None) -> list[Module]:
        found = []
        while module is not None:
            found.append(module)
            module = self._parents.get(id(module), lambda: None)()
        return found

    def _name(self, module: Module, path: str, seen: set[int]) -> None:
        seen.add(id(module))
        if self._paths.get(id(module)) != path:
            self._paths[self._key(module)] = path
            self.on_change(id(module))
        is_parallel = type(module).__name__ in _PARALLEL
        for name, child in module._modules.items():
            if isinstance(child, Module) and id(child) not in seen:
                is_wrapped = is_parallel or name in _WRAPPED
                self._name(child, path if is_wrapped else f"{path}.{name}".lstrip("."), seen)

    def _key(self, module: Module) -> int:
        key = id(module)
        if key not in self._watched:
            self._watched[key] = weakref.ref(module, callback(lambda _: self._forget(key)))
        return key

    def _forget(self, key: int) -> None:
        for each in (self._paths, self._parents, self._watched):
            each.pop(key, None)
        self.on_change(key)
