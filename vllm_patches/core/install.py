"""Changing one attribute, and changing it back."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from vllm_patches.core import reach
from vllm_patches.core.aliases import follow_aliases
from vllm_patches.core.patch import Target, Undo


class Conflict(Exception):
    """Two patches want one target, in ways that do not compose."""


@dataclass(eq=False)
class Layer:
    """One patch's change to one attribute.

    `installed` is what was put there. For a wrap, `function` is the plain function inside that, which calls
    `wrapper`. That is the target's own `declared_wrapper`, unless a `WrapperWatch` has stepped in.
    """

    patch: str
    target: Target
    parent: Any
    name: str
    below: Any
    inherited: bool
    installed: Any = None
    function: Any = None
    wrapper: Any = None
    declared_wrapper: Any = None
    is_watched: bool = False
    restore_aliases: Undo | None = None
    active: bool = True

    @property
    def exclusive(self) -> bool:
        return self.target.replace is not None

    def is_outermost(self) -> bool:
        """Whether nothing stands in front of it but other patches of this registry."""
        stack = _stacks[self.parent, self.name]
        outer = stack[stack.index(self) :]
        expected = [*(layer.below for layer in outer[1:]), vars(self.parent).get(self.name)]
        return all(layer.installed is found for layer, found in zip(outer, expected, strict=True))

    def replaced(self) -> str:
        """Says so if someone has put a function in its place that cannot call it."""
        found = vars(self.parent).get(self.name)
        if not self.function or self.is_outermost() or reach.may_call(found, self.function, self.parent):
            return ""
        culprit = reach.describe(found)
        return f"{self.target.attribute} has been replaced by {culprit}, which does not call the patched one"


_stacks: dict[tuple[Any, str], list[Layer]] = {}
# Layers on a module that has since been reloaded. They go on working for whoever imported them by name.
_overwritten: list[Layer] = []


def layers_of(patch: str) -> list[Layer]:
    return [layer for stack in _stacks.values() for layer in stack if layer.patch == patch and layer.active]


def forget_names_of(module: object) -> None:
    """A reload has bound the module's names anew, which is not another add-on replacing our wrappers."""
    for key in [key for key in _stacks if key[0] is module]:
        _overwritten.extend(_stacks.pop(key))


def is_in_place(patch: str, target: Target, parent: Any, original: Any) -> bool:
    """A module that runs again may take the target from another module, where it is changed already."""
    for layer in (*layers_of(patch), *_overwritten):
        if not (layer.active and layer.patch == patch and layer.target is target):
            continue
        if not isinstance(parent, ModuleType):
            found = layer.parent is parent
        elif target.edit:
            found = layer.below is original and original is not vars(parent)
        else:
            found = callable(original) and _leads_to(original, layer.installed)
        if found:
            return True
    return False


def _leads_to(function: Any, ours: Any) -> bool:
    return inspect.unwrap(function, stop=lambda one: one is ours) is ours


def install(patch: str, target: Target, parent: Any, name: str, original: Any, *, fresh: bool) -> Undo:
    """`fresh` says that the module has only just been imported, so few others can hold its functions."""
    stack = _stacks.setdefault((parent, name), [])
    layer = Layer(patch, target, parent, name, original, inherited=name not in vars(parent))
    for other in stack:
        if other.active and (other.exclusive or layer.exclusive):
            raise Conflict(
                f"{patch} and {other.patch} both change {target}, and one replaces it; turn one off"
            )
    if target.edit:
        return _edit(target.edit, stack, layer)
    if target.replace:
        layer.installed = target.replace(original)
    else:
        wrapper = target.wrapper()
        if not callable(wrapper):
            raise TypeError(f"{target}: wrap must be a function, not {wrapper!r}")
        layer.wrapper = layer.declared_wrapper = wrapper
        layer.installed = _wrap(original, layer)
    setattr(parent, name, layer.installed)
    stack.append(layer)
    layer.restore_aliases = follow_aliases(parent, original, layer.installed, fresh=fresh)
    return functools.partial(_remove, stack, layer)


def _edit(edit: Callable[[Any], Undo], stack: list[Layer], layer: Layer) -> Undo:
    """An edit binds no name. Its layer is there to keep others from replacing what it edited."""
    undo_edit = edit(layer.below)
    if not callable(undo_edit):
        raise TypeError(f"edit must return a function that undoes it, not {undo_edit!r}")
    stack.insert(0, layer)

    def undo() -> None:
        layer.active = False
        stack.remove(layer)
        undo_edit()

    return undo


def _wrap(original: Any, layer: Layer) -> Any:
    """A real function: torch.compile skips wrapt's proxies without a word, and pickle refuses them."""
    if isinstance(original, staticmethod | classmethod):
        return type(original)(_wrap(original.__func__, layer))
    if isinstance(original, property):
        return original.getter(_wrap(original.fget, layer))
    if isinstance(original, functools.cached_property):
        cached = functools.cached_property(_wrap(original.func, layer))
        cached.attrname = original.attrname
        return cached
    if not callable(original) or inspect.isclass(original):
        raise TypeError(f"wrap needs a function, method or property, not {original!r}; use replace")

    def call(*args: Any, **kwargs: Any) -> Any:
        return layer.wrapper(original, *args, **kwargs) if layer.active else original(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    chosen: Callable[..., Any] = call_async if inspect.iscoroutinefunction(original) else call
    for method in ("cache_clear", "cache_info"):
        if hasattr(original, method):
            setattr(chosen, method, getattr(original, method))
    layer.function = functools.wraps(original)(chosen)
    return layer.function


def _remove(stack: list[Layer], layer: Layer) -> None:
    # A layer under another, ours or a stranger's, cannot be taken out. It passes calls through instead.
    layer.active = False
    parent, name = layer.parent, layer.name
    while stack and not stack[-1].active and vars(parent).get(name) is stack[-1].installed:
        top = stack.pop()
        if top.inherited:
            delattr(parent, name)
        else:
            setattr(parent, name, top.below)
        if top.restore_aliases:
            top.restore_aliases()
