"""Making sure that a patch's wrappers run on the objects that it depends on.

A wrapper is lost if another add-on replaces the method, or a subclass overrides it, without calling it.
Whenever foreign code comes to stand in front of a wrapper, the watch also puts the wrapper on the object
itself, in front of that code. So work that is under way ends correctly, and each call shows whether the
foreign code would have reached the wrapper.
"""

import functools
import inspect
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from vllm_patches.core import reach
from vllm_patches.core.install import Layer, layers_of
from vllm_patches.core.patch import Target


@dataclass
class _Call:
    layer: Layer
    reached_wrapper: bool = False


_current_call: ContextVar[_Call | None] = ContextVar("current_call", default=None)


@dataclass
class _Method:
    """`holder` is the object whose method this is. Without one, only the class is watched."""

    target: Target
    parent: type
    name: str
    holder: object = None
    last_seen: tuple[object, object] | None = None
    stepped_in: object = None

    def current(self) -> tuple[object, object]:
        if self.holder is None:
            return None, vars(self.parent).get(self.name)
        return vars(self.holder).get(self.name), getattr(type(self.holder), self.name, None)


class WrapperWatch:
    """`lost` says which wrapper was lost first, and how. It is empty as long as none has been."""

    def __init__(self, patch: str, targets: Iterable[Target], objects: Iterable[object]) -> None:
        self.lost = ""
        self._patch = patch
        self._methods: list[_Method] = []
        self._on_objects: list[tuple[object, str, object]] = []
        objects, targets = list(objects), list(targets)
        for layer in layers_of(patch):
            if layer.target in targets:
                # A constructor has run already, and an object cannot override it.
                holders = [one for one in objects if isinstance(one, layer.parent)]
                for holder in holders if holders and layer.name != "__init__" else [None]:
                    self._methods.append(_Method(layer.target, layer.parent, layer.name, holder))

    def add_own(self, holder: object, name: str) -> None:
        """Also watch a wrapper that the patch has just set on an object."""
        self._on_objects.append((holder, name, vars(holder)[name]))

    def check(self) -> str:
        """Returns `lost`. While nothing changes, this costs two look-ups for each method."""
        for method in self._methods:
            if method.current() != method.last_seen:
                self._examine(method)
                method.last_seen = method.current()
        for holder, name, ours in self._on_objects:
            found = vars(holder).get(name)
            if found is not ours and not self.lost and not reach.may_call(found, ours, type(holder)):
                self.lost = f"{type(holder).__name__}.{name} has been replaced by {reach.describe(found)}"
        return self.lost

    def _examine(self, method: _Method) -> None:
        layers = (one for one in layers_of(self._patch) if one.parent is method.parent)
        layer = next((one for one in layers if one.target == method.target), None)
        if layer is None:
            return
        problem, in_front = layer.replaced(), [] if layer.is_outermost() else [vars(layer.parent)[layer.name]]
        if method.holder is not None:
            classes = type(method.holder).__mro__
            for cls in classes[: classes.index(layer.parent)]:
                if (override := vars(cls).get(layer.name)) is None:
                    continue
                if not reach.may_call(override, layer.function, cls, inherited_name=layer.name):
                    problem = problem or _bypassed(layer, f"{cls.__module__}.{cls.__name__}")
                # vLLM's own subclasses, such as its asynchronous scheduler, are known to call `super()`.
                if problem or not reach.describe(override).startswith("vllm."):
                    in_front.append(override)
            own = vars(method.holder).get(layer.name)
            if own is not None and own is not method.stepped_in:
                ours = filter(None, (method.stepped_in, layer.function))
                if not any(reach.may_call(own, one, layer.parent, layer.name) for one in ours):
                    problem = problem or _bypassed(layer, reach.describe(own))
                in_front.append(own)
            if in_front and (own is None or own is not method.stepped_in or not layer.is_watched):
                self._step_in(method, layer, None if own is method.stepped_in else own)
        self.lost = self.lost or problem

    def _step_in(self, method: _Method, layer: Layer, shadowed: Callable[..., Any] | None) -> None:
        holder, name, wrapper = method.holder, layer.name, layer.declared_wrapper
        layer.is_watched, layer.wrapper = True, functools.partial(_unless_stepped_in, layer)

        def foreign(*args: Any, **kwargs: Any) -> Any:
            return shadowed(*args[1:], **kwargs) if shadowed else getattr(type(holder), name)(*args, **kwargs)

        def judge(call: _Call) -> None:
            if not call.reached_wrapper and not self.lost:
                self.lost = _bypassed(layer, reach.describe(shadowed or getattr(type(holder), name)))

        def observe(*args: Any, **kwargs: Any) -> Any:
            token = _current_call.set(call := _Call(layer))
            try:
                result = foreign(*args, **kwargs)
            finally:
                _current_call.reset(token)
            judge(call)
            return result

        async def observe_async(*args: Any, **kwargs: Any) -> Any:
            token = _current_call.set(call := _Call(layer))
            try:
                result = await foreign(*args, **kwargs)
            finally:
                _current_call.reset(token)
            judge(call)
            return result

        original = observe_async if inspect.iscoroutinefunction(layer.function) else observe

        def stepped_in(*args: Any, **kwargs: Any) -> Any:
            call = _current_call.get()
            if not layer.active or (call and call.layer is layer):
                return foreign(holder, *args, **kwargs)
            return wrapper(original, holder, *args, **kwargs)

        method.stepped_in = vars(holder)[name] = stepped_in


def _unless_stepped_in(layer: Layer, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The wrapper on the class, which must not run a second time inside the one on the object."""
    call = _current_call.get()
    if call and call.layer is layer:
        call.reached_wrapper = True
        return original(*args, **kwargs)
    return layer.declared_wrapper(original, *args, **kwargs)


def _bypassed(layer: Layer, culprit: str) -> str:
    return f"{layer.target.attribute} is overridden by {culprit}, which does not call the patched method"
