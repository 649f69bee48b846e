"""Environment variables: how they are declared and parsed."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")

_TRUE = ("1", "true", "yes", "on")
_FALSE = ("0", "false", "no", "off")


class SettingError(ValueError):
    """An environment variable holds something that it does not accept."""


@dataclass(frozen=True)
class Setting(Generic[T]):
    """One variable. `parse` raises ValueError with what it accepts, worded to follow "expected".

    With `clients_read_too`, our command line uses it, so it draws no warning where its patch is off.
    """

    name: str
    parse: Callable[[str], T]
    default: T
    clients_read_too: bool = False

    def text(self) -> str:
        """The value without the spaces and quotes that env files leave. Empty means unset."""
        return os.environ.get(self.name, "").strip().strip("'\"").strip()

    def read(self) -> T:
        text = self.text()
        if not text:
            return self.default
        try:
            return self.parse(text)
        except ValueError as error:
            raise SettingError(f"{self.name}={text!r}: expected {error}") from None


def boolean(text: str) -> bool:
    if text.lower() not in _TRUE + _FALSE:
        raise ValueError("1/0, true/false, yes/no or on/off")
    return text.lower() in _TRUE


def integer(minimum: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.removeprefix("-").isdecimal() or int(text) < minimum:
            raise ValueError(f"a whole number, {minimum} or more")
        return int(text)

    return parse


def read_toggle(names: Collection[str]) -> bool | None:
    """What a toggle and its aliases say, or None if none is set."""
    values = {name: Setting[bool | None](name, boolean, None).read() for name in names}
    given = {name: value for name, value in values.items() if value is not None}
    if len(set(given.values())) > 1:
        raise SettingError(f"{' and '.join(given)} are the same switch but disagree: unset one")
    return next(iter(given.values()), None)


def plugin_is_shut_out() -> bool:
    """Whether vLLM is told not to load our plugin, with no hook to reach its other processes instead."""
    allowed = os.environ.get("VLLM_PLUGINS", "vllm_patches").split(",")
    hooked = os.path.join("vllm_patches", "hook") in os.environ.get("PYTHONPATH", "")
    return "vllm_patches" not in allowed and not hooked


ENABLED = Setting("VLLM_PATCHES_ENABLED", boolean, True)
STRICT = Setting("VLLM_PATCHES_STRICT", boolean, False)
CPU_PLATFORM = Setting("VLLM_PATCHES_CPU_PLATFORM", boolean, False)
GLOBAL = (ENABLED, STRICT, CPU_PLATFORM)
