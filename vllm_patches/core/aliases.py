"""Following `from module import function`, which would otherwise keep the original."""

import sys
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

from vllm_patches.core.patch import Undo


def follow_aliases(parent: Any, old: Any, new: Any, *, fresh: bool) -> Undo | None:
    """Point other modules' names for `old` at `new`. Constants have no identity to follow."""
    if not isinstance(parent, ModuleType) or not callable(old) or not callable(new):
        return None
    # Patching a name that the module merely imported must not patch it for the whole process.
    if not f"{getattr(old, '__module__', '')}.".startswith(f"{parent.__name__}."):
        return None

    # A replacement may be a function that lives elsewhere, under names that undoing has to leave alone.
    is_wrapper = getattr(new, "__wrapped__", None) is old
    its_own = set() if is_wrapper else {(id(space), key) for space, key in _names_for(new, list(sys.modules))}

    modules = list(sys.modules)
    if fresh and parent.__name__ in modules:
        # Only what it imported while it ran can have imported it back.
        modules = modules[modules.index(parent.__name__) :]
    for namespace, key in _names_for(old, modules):
        namespace[key] = new

    def undo() -> None:
        for namespace, key in _names_for(new, list(sys.modules)):
            if (id(namespace), key) not in its_own:
                namespace[key] = old

    return undo


def _names_for(value: Any, modules: Iterable[str]) -> Iterator[tuple[dict[str, Any], str]]:
    for name in modules:
        module = sys.modules.get(name)
        if issubclass(type(module), ModuleType):
            # Not vars(): that would wake modules that load lazily.
            namespace = object.__getattribute__(module, "__dict__")
            yield from [(namespace, key) for key, other in list(namespace.items()) if other is value]
