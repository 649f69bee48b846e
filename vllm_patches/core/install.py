"""Changing one attribute, and changing it back."""

import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from vllm_patches.core.patch import Target, Undo


class Conflict(Exception):
    """Two patches want one target, in ways that do not compose."""


@dataclass(eq=False)
class _Layer:
    patch: str
    exclusive: bool
    below: Any
    inherited: bool
    installed: Any = None
    active: bool = True


_stacks: dict[tuple[Any, str], list[_Layer]] = {}


def install(patch: str, target: Target, parent: Any, name: str, original: Any, *, fresh: bool) -> Undo:
    """`fresh` says that the module has only just been imported, so nobody holds its functions yet."""
    if target.edit:
        return target.edit(original)
    stack = _stacks.setdefault((parent, name), [])
    layer = _Layer(patch, target.replace is not None, original, inherited=name not in vars(parent))
    for other in stack:
        if other.active and (other.exclusive or layer.exclusive):
            raise Conflict(
                f"{patch} and {other.patch} both change {target}, and one replaces it; turn one off"
            )
    if target.replace:
        layer.installed = target.replace(original)
    else:
        wrapper = pkgutil.resolve_name(target.wrap) if isinstance(target.wrap, str) else target.wrap
        layer.installed = _wrap(original, wrapper, layer)
    setattr(parent, name, layer.installed)
    stack.append(layer)
    if not fresh:
        _rebind_imports(parent, original, layer.installed)
    return functools.partial(_remove, parent, name, layer)


def _wrap(original: Any, wrapper: Any, layer: _Layer) -> Any:
    """A real function: torch.compile skips wrapt's proxies without a word, and pickle refuses them."""
    if isinstance(original, staticmethod | classmethod):
        return type(original)(_wrap(original.__func__, wrapper, layer))
    if isinstance(original, property):
        return original.getter(_wrap(original.fget, wrapper, layer))
    if not callable(original) or inspect.isclass(original):
        raise TypeError(f"wrap needs a function, method or property, not {original!r}; use replace")

    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs) if layer.active else original(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    chosen: Callable[..., Any] = call_async if inspect.iscoroutinefunction(original) else call
    return functools.wraps(original)(chosen)


def _remove(parent: Any, name: str, layer: _Layer) -> None:
    # A layer under another, ours or a stranger's, cannot be taken out. It passes calls through instead.
    layer.active = False
    stack = _stacks[parent, name]
    while stack and not stack[-1].active and vars(parent).get(name) is stack[-1].installed:
        top = stack.pop()
        if top.inherited:
            delattr(parent, name)
        else:
            setattr(parent, name, top.below)
        _rebind_imports(parent, top.installed, top.below)


def _rebind_imports(parent: Any, old: Any, new: Any) -> None:
    """Follow `from parent import function`. Constants have no identity to follow."""
    if not isinstance(parent, ModuleType) or not (inspect.isfunction(old) or inspect.isclass(old)):
        return
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # Not vars(): that would wake modules that load lazily.
            namespace = object.__getattribute__(module, "__dict__")
            for alias in [key for key, value in list(namespace.items()) if value is old]:
                namespace[alias] = new
