"""Environment variables: how they are declared, parsed and spell-checked."""

import os
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")

# Cut short, so that a slip in the prefix itself is noticed too.
_PREFIXES = ("VLLM_PATCH", "VLLM_V1_SPAN", "VLLM_AR_FLASHINFER_WORK")
_TRUE = ("1", "true", "yes", "on")
_FALSE = ("0", "false", "no", "off")


class SettingError(ValueError):
    """An environment variable holds something that it does not accept."""


@dataclass(frozen=True)
class Setting(Generic[T]):
    """One variable. `parse` raises ValueError with what it accepts, worded to follow "expected"."""

    name: str
    parse: Callable[[str], T]
    default: T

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


def unknown_names(known: Collection[str]) -> Iterator[tuple[str, str | None]]:
    """Each variable that looks like one of ours and is not, with the one that it resembles, if any."""
    for name in os.environ:
        if name.startswith(_PREFIXES) and name not in known:
            from difflib import get_close_matches

            # Without the prefixes, which would make every name resemble every other.
            by_stem = {_stem(other): other for other in sorted(known)}
            close = get_close_matches(_stem(name), by_stem, n=1, cutoff=0.5)
            yield name, by_stem[close[0]] if close else None


def _stem(name: str) -> str:
    return re.sub(r"^VLLM_(PATCH[A-Z]*|V1)_", "", name).upper()


def plugin_is_shut_out() -> bool:
    """Whether vLLM is told not to load our plugin, with no hook to reach its other processes instead."""
    allowed = os.environ.get("VLLM_PLUGINS", "vllm_patches").split(",")
    hooked = os.path.join("vllm_patches", "hook") in os.environ.get("PYTHONPATH", "")
    return "vllm_patches" not in allowed and not hooked


ENABLED = Setting("VLLM_PATCHES_ENABLED", boolean, True)
STRICT = Setting("VLLM_PATCHES_STRICT", boolean, False)
CPU_PLATFORM = Setting("VLLM_PATCHES_CPU_PLATFORM", boolean, False)
GLOBAL = (ENABLED, STRICT, CPU_PLATFORM)
