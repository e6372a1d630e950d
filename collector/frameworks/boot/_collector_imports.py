"""Calls a function once a module is imported, and never imports it."""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # `typing` would add 10 ms to the start of every Python process
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


def when_imported(name: str, callback: Callable[[Any], object]) -> None:
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watcher(name, callback))


class _Watcher:
    """A finder of modules that wraps the loader of one, to see it imported."""

    def __init__(self, name: str, callback: Callable[[Any], object]) -> None:
        self.name = name
        self.callback = callback
        self.is_searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.name or self.is_searching:
            return None
        import importlib.util

        self.is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec


class _Loader:
    """A module's loader, which tells its watcher once the module has run.

    Finding it is not enough: libraries also search for torch without importing it.
    """

    def __init__(self, loader: Any, watcher: _Watcher) -> None:
        self._loader = loader
        self._watcher = watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = module.__spec__.loader = self._loader  # type: ignore[union-attr]
        self._loader.exec_module(module)
        if self._watcher in sys.meta_path:
            # A new list, as another thread's import may be walking the old one.
            sys.meta_path = [each for each in sys.meta_path if each is not self._watcher]
            self._watcher.callback(module)
