"""Noticing that a module has run again, because it was reloaded, or dropped and imported anew.

wrapt's hooks fire once, and cannot wait for a module that is in `sys.modules`.
"""

import sys
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class Reimports:
    """A finder that leaves finding to the others, and calls back after a watched module's last line."""

    def __init__(self, callback: Callable[[str], None]) -> None:
        self.watched: set[str] = set()
        self._callback = callback
        self._finding: set[str] = set()

    def watch(self, modules: Iterable[str]) -> None:
        self.watched.update(modules)
        if self.watched and self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def stop(self) -> None:
        self.watched.clear()
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.watched or name in self._finding:
            return None
        # Finders that delegate, as wrapt's and this one do, come back here.
        self._finding.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._finding.remove(name)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec, self._callback)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, spec: ModuleSpec, callback: Callable[[str], None]) -> None:
        self._spec, self._callback = spec, callback
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._callback(self._spec.name)
