"""What a patch is: a declaration that names its targets without importing them."""

import pkgutil
import re
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from vllm_patches.core.settings import Setting

State = Literal["disabled", "pending", "applied", "not_needed", "unsupported", "failed"]
Undo = Callable[[], None]


class Unsupported(Exception):
    """The patch cannot work here. The message says what to do about it."""


class NotNeeded(Exception):
    """Upstream already has the fix. The message says which."""


@dataclass(frozen=True)
class Status:
    name: str
    state: State
    reason: str = ""


@dataclass(frozen=True)
class Target:
    """An attribute of a module, and exactly one way to change it.

    wrap: called as `wrap(original, *args, **kwargs)` in place of a function, method or property getter.
        The string "module:function" defers importing it. Wraps by several patches compose.
    replace: takes the old value and returns the new one. No other patch may share the target.
    edit: changes the object in place, and returns a function that undoes the change.
    on_objects: the patch wraps this method on single objects, through `core.objects.wrap`.
    part: the part of the patch that needs it. If the target does not fit, only that part is left out.
    params: the parameters of the original that the change relies on.
    versions: the vLLM releases that have this target, such as ">=0.12,<0.34". Others skip it.
    optional: a release that lacks the target is still supported.
    check: takes the original, and raises `NotNeeded` to skip this target or `Unsupported` to stop the patch.
    """

    module: str
    attribute: str
    _: KW_ONLY
    wrap: Callable[..., Any] | str | None = None
    replace: Callable[[Any], Any] | None = None
    edit: Callable[[Any], Undo] | None = None
    on_objects: bool = False
    part: str = ""
    params: Sequence[str] = ()
    versions: str = ""
    optional: bool = False
    check: Callable[[Any], None] | None = None

    def __post_init__(self) -> None:
        if sum(change is not None for change in (self.wrap, self.replace, self.edit)) + self.on_objects != 1:
            raise ValueError(f"{self}: give exactly one of wrap, replace and edit")
        if isinstance(self.params, str):
            raise ValueError(f"{self}: params is a list of names, such as [{self.params!r}]")

    def __str__(self) -> str:
        return f"{self.module}.{self.attribute}"

    def wrapper(self) -> Callable[..., Any] | None:
        """`wrap`, imported if it is given by name."""
        return pkgutil.resolve_name(self.wrap) if isinstance(self.wrap, str) else self.wrap


@dataclass(frozen=True, kw_only=True)
class Patch:
    """Changes to vLLM that are made together or not at all. Its toggle is VLLM_PATCHES_<NAME>.

    versions: the vLLM releases that it supports, such as ">=0.33".
    tested: the newest release that it was tried on. Past that the status says that signatures decided.
    requires: top-level modules that must be installed. They are not imported.
    check: raises `Unsupported` if the patch cannot have its effect here, before any target is imported.
    optional: unless it was asked for, strict mode lets it be unsupported.
    default: whether it is on when its toggle is unset. A function that returns True counts as asking for it.
    aliases: other names of the toggle.
    settings: its other variables, which are validated at once and made known to vLLM.
    implied_by: those of its settings that, when true, ask for it although its toggle is unset.
    arguments: the keywords that it adds to `EngineArgs`, each also a flag. While it is not applied, they are
        accepted and ignored with a warning. So they are while it is without the part called "arguments".
    """

    name: str
    purpose: str
    targets: Sequence[Target]
    upstream: str = ""
    remove_when: str = ""
    versions: str = ""
    tested: str = ""
    requires: Sequence[str] = ()
    check: Callable[[], None] | None = None
    optional: bool = False
    default: bool | Callable[[], bool] = True
    aliases: Sequence[str] = ()
    settings: Sequence[Setting[Any]] = ()
    implied_by: Sequence[Setting[Any]] = ()
    arguments: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z][a-z0-9_]*", self.name):
            raise ValueError(f"patch name {self.name!r}: use lower-case letters, digits and underscores")
        if not self.targets:
            raise ValueError(f"patch {self.name} has no targets")
        kinds = {
            "targets": Target,
            "settings": Setting,
            "implied_by": Setting,
            "requires": str,
            "aliases": str,
            "arguments": str,
        }
        for field, kind in kinds.items():
            items = getattr(self, field)
            if not isinstance(items, list | tuple) or not all(isinstance(item, kind) for item in items):
                raise ValueError(f"patch {self.name}: {field} is a list of {kind.__name__}, not {items!r}")

    @property
    def toggle(self) -> str:
        return toggle_of(self.name)


def toggle_of(name: str) -> str:
    return f"VLLM_PATCHES_{name.upper()}"
