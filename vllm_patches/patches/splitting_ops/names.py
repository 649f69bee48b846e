"""Op names and lists of them, apart from vLLM."""

import re
from collections.abc import Iterable, Sequence

_NAME = re.compile(r"(?:torch\.ops\.)?(?P<namespace>\w+)(?:::|\.)(?P<op>\w+)(?P<overload>\.\w+)?")


def parse_ops(text: str) -> tuple[str, ...]:
    names = tuple(filter(None, (name.strip(" \t'\"") for name in text.split(","))))
    if not all(map(_NAME.fullmatch, names)):
        raise ValueError("op names with commas between them, such as vendor::attention,vendor::scan")
    return names


def split_name(name: str) -> tuple[str, str, str] | None:
    """Namespace, op and overload (or empty), from either spelling."""
    found = _NAME.fullmatch(name.strip())
    return (found["namespace"], found["op"], (found["overload"] or "")[1:]) if found else None


def respell(name: str, separator: str) -> str:
    if not (parts := split_name(name)):
        return name
    namespace, op, overload = parts
    return f"{namespace}{separator}{op}{overload and '.'}{overload}"


def complete(given: Iterable[str], extra: Iterable[str], attention: Sequence[str]) -> list[str]:
    """All three lists, spelt as the release spells its attention ops. Order is part of the compile key."""
    separator = "::" if "::" in attention[0] else "."
    return list(dict.fromkeys(respell(name, separator) for name in (*given, *extra, *attention)))


def describe(before: Sequence[str], after: Sequence[str]) -> str:
    separator = "::" if any("::" in name for name in after) else "."
    respelt = {name: respell(name, separator) for name in before}
    changes = [f"respelt {old} as {new}" for old, new in respelt.items() if old != new]
    if repeats := len(before) - len(set(respelt.values())):
        changes.append(f"removed {repeats} repeated")
    if added := [name for name in after if name not in respelt.values()]:
        changes.append(f"added {', '.join(added)}")
    return "; ".join(changes)
