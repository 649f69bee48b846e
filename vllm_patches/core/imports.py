"""Finding modules, and waiting for them, without importing anything."""

import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import wrapt


def module_exists(name: str) -> bool:
    """Like `find_spec`, but without importing the parent packages."""
    if name in sys.modules:
        return sys.modules[name] is not None
    top, *rest = name.split(".")
    path = search_path(top)
    for part in rest:
        if not path:
            return False
        spec = importlib.machinery.PathFinder.find_spec(part, path)
        path = list(spec.submodule_search_locations or ()) if spec else None
    return path is not None


def search_path(package: str) -> list[str] | None:
    """The folders of a top-level package (none for a plain module), or None if it is not installed."""
    if package in sys.modules:
        module = sys.modules[package]
        return None if module is None else list(getattr(module, "__path__", ()))
    spec = importlib.util.find_spec(package)
    return list(spec.submodule_search_locations or ()) if spec else None


def is_half_built(name: str) -> bool:
    """A module is in `sys.modules` from its first line on, long before it has its attributes."""
    return getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False)


def is_imported(name: str) -> bool:
    return sys.modules.get(name) is not None and not is_half_built(name)


def after_import(name: str, callback: Callable[[str], None]) -> None:
    """Call back once, with the name, when a module that is absent or half built has run its last line."""
    if not is_half_built(name):
        wrapt.register_post_import_hook(lambda module: callback(name), name)
        return

    # It is too late for an import hook. The one thing left to see is importlib clearing its flag.
    spec: Any = sys.modules[name].__spec__
    plain = type(spec)

    def watch(self: Any, attribute: str, value: Any) -> None:
        object.__setattr__(self, attribute, value)
        if attribute == "_initializing" and not value:
            self.__class__ = plain
            callback(name)

    spec.__class__ = type(plain.__name__, (plain,), {"__setattr__": watch})
