"""Changes to vLLM and Triton that last as long as the process.

`vllm_patches` could make them, but importing it would apply its patches sooner than on any other platform.
"""

import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


def replace(path: str, make: Callable[[Any], Any]) -> None:
    """Put `make(original)` at a path such as "module:name" or "module:Class.name"."""
    module, _, attribute = path.partition(":")
    owner, _, name = attribute.rpartition(".")
    parent = pkgutil.resolve_name(f"{module}:{owner}")
    original = getattr(parent, name)
    replacement = make(original)
    setattr(parent, name, replacement)
    if isinstance(parent, ModuleType):
        _follow_imports(name, original, replacement)


def wrap(path: str, wrapper: Callable[..., Any]) -> None:
    """Have calls of a function or method go to `wrapper(original, *args, **kwargs)`."""

    def make(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        return call

    replace(path, make)


def stand_in(path: str, function: Callable[..., Any]) -> None:
    """Have calls go to `function` alone. The original's signature stays, since torch makes schemas of it."""

    def make(original: Callable[..., Any]) -> Callable[..., Any]:
        call: Any = functools.wraps(original)(lambda *args, **kwargs: function(*args, **kwargs))
        # Torch would look for the names in its annotations in this module.
        call.__signature__ = inspect.signature(original, eval_str=True)
        return call

    replace(path, make)


def _follow_imports(name: str, original: Any, replacement: Any) -> None:
    """A module of vLLM that has run `from module import name` holds the original."""
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("vllm.") and getattr(module, "__dict__", {}).get(name) is original:
            setattr(module, name, replacement)
