"""Wrapping a method on one object, for objects whose class varies or that only some engines need wrapped.

Such a wrap is declared like any other, as a `Target` with `on_objects`. It is taken off when its patch, or
its part of the patch, is undone, and put back if that is applied again while the object lives.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any

from vllm_patches.core.patch import Target, Undo, Unsupported
from vllm_patches.core.signatures import signature_of, wrapper_misfit

# By patch and part, for as long as that is applied: its targets, by the name of their method.
_declared: dict[tuple[str, str], dict[str, Target]] = {}
_numbers = itertools.count()
_wraps: "weakref.WeakValueDictionary[int, _Wrap]" = weakref.WeakValueDictionary()


class _Wrap:
    """It holds its object weakly, so that an engine is freed when its last user lets go of it."""

    def __init__(
        self, owner: tuple[str, str], holder: object, name: str, wrapper: Callable[..., Any]
    ) -> None:
        self.owner, self._holder, self._name = owner, weakref.ref(holder), name
        self._shadowed: Callable[..., Any] | None = None
        self._is_on = self.is_cancelled = False

        def call(*args: Any, **kwargs: Any) -> Any:
            original = self._shadowed or MethodType(getattr(type(self._holder()), name), self._holder())
            return wrapper(original, *args, **kwargs) if self.is_wanted else original(*args, **kwargs)

        # vLLM converts a client's arguments by the signature of the engine's method.
        vars(call)["__signature__"] = signature_of(getattr(holder, name))
        self._call = call

    @property
    def is_wanted(self) -> bool:
        return self.owner in _declared and not self.is_cancelled

    def put_on(self) -> None:
        if not self._is_on and (holder := self._holder()) is not None:
            self._shadowed, self._is_on = vars(holder).get(self._name), True
            vars(holder)[self._name] = self._call

    def take_off(self) -> None:
        """One that lies under another's stays, and passes calls through."""
        attributes = getattr(self._holder(), "__dict__", {})
        if attributes.get(self._name) is self._call:
            del attributes[self._name]
            attributes.update({self._name: self._shadowed} if self._shadowed else {})
            self._is_on = False


def wrap(patch: str, part: str, holder: object, name: str, wrapper: Callable[..., Any]) -> Undo:
    """Calls of the object's method go to `wrapper(original, *args, **kwargs)`. Raises `Unsupported`."""
    method = f"{type(holder).__name__}.{name}"
    if (target := _declared.get((patch, part), {}).get(name)) is None:
        raise Unsupported(f"{method} is not among the applied targets of {part or patch}")
    if not hasattr(holder, name):
        raise Unsupported(f"{method} does not exist")
    theirs, ours = signature_of(getattr(holder, name)), signature_of(wrapper)
    if theirs and ours and (problem := wrapper_misfit(theirs, ours, target.params)):
        raise Unsupported(f"{method} {problem}")
    new = _wraps[next(_numbers)] = _Wrap((patch, part), holder, name, wrapper)
    # The object keeps it alive, also while it is taken off.
    vars(holder).setdefault("_vllm_patches_wraps", []).append(new)
    new.put_on()
    return functools.partial(_cancel, new)


def declare(patch: str, targets: Iterable[Target]) -> None:
    """From now on the patch has just these targets."""
    for owner in [owner for owner in _declared if owner[0] == patch]:
        del _declared[owner]
    for target in (target for target in targets if target.on_objects):
        _declared.setdefault((patch, target.part), {})[target.attribute.rpartition(".")[2]] = target
    _update()


def _cancel(one: _Wrap) -> None:
    one.is_cancelled = True
    _update()


def _update() -> None:
    wraps = list(_wraps.values())
    for one in (one for one in reversed(wraps) if not one.is_wanted):
        one.take_off()
    for one in (one for one in wraps if one.is_wanted):
        one.put_on()
