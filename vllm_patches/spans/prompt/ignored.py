"""Finding markers that will have no effect, so that they can be reported."""

import difflib
import functools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from vllm_patches.spans.fallbacks import IgnoredMarker
from vllm_patches.spans.prompt import chat, markers

_NAMES = (chat.KEY, *markers.PUBLIC_KEYS)
_LONGEST_TYPO = 24
# Real messages have about 20 different keys between them.
MAX_SPELLING_CHECKS = 64
_HOW_TO_MARK_ENTRIES = "set VLLM_V1_SPANS_AUTO_MIN_TOKENS on the server to make long entries spans"


class Ignored(NamedTuple):
    kind: IgnoredMarker
    detail: str


class Speller:
    """Checks the keys of many objects, such as all of a chat's parts.

    To check a key's spelling costs far more than to parse it, and is done on the server's event loop. So only
    the first `MAX_SPELLING_CHECKS` different keys are checked. After those, only exact names are noticed.
    """

    def __init__(self) -> None:
        self._meant: dict[str, str | None] = {name: name for name in _NAMES}
        self._num_checks_left = MAX_SPELLING_CHECKS

    def in_keys(self, keys: Iterable[object], where: str, valid: Collection[str] = ()) -> Iterator[Ignored]:
        """Keys that resemble the span cache's, other than those that are `valid` here."""
        for key in keys:
            if not isinstance(key, str) or key in valid:
                continue
            if self._num_checks_left and key not in self._meant and len(key) <= _LONGEST_TYPO:
                self._meant[key] = _meant(key)
                self._num_checks_left -= 1
            if name := self._meant.get(key):
                home = "on a message or a text part" if name == chat.KEY else "in vllm_xargs or extra_args"
                hint = f"{name} goes {home}"
                if name == markers.SWITCH and chat.KEY in valid:
                    hint = f"did you mean {chat.KEY}?"
                yield Ignored(IgnoredMarker.UNKNOWN_KEY, f"{key!r} in {where} is ignored; {hint}")


def in_keys(keys: Iterable[object], where: str, valid: Collection[str] = ()) -> Iterator[Ignored]:
    """For an object that a request has only one of. Objects in a list share a `Speller`."""
    return Speller().in_keys(keys, where, valid)


def in_messages(messages: Sequence[object], name: str = "messages") -> Iterator[Ignored]:
    speller = Speller()
    for number, message in enumerate(messages):
        if not isinstance(message, dict):
            continue
        where, content = f"{name}[{number}]", message.get("content")
        yield from speller.in_keys(message, where, [chat.KEY])
        items = content if isinstance(content, list | tuple) else [content]
        for item in items:
            if isinstance(item, dict):
                yield from speller.in_keys(item, f"{where}.content", [chat.KEY])
                # Such as the object under "image_url".
                if isinstance(kind := item.get("type"), str) and isinstance(item.get(kind), dict):
                    yield from speller.in_keys(item[kind], f"{where}.content.{kind}")
        if message.get(chat.KEY) and all(chat.text_of(item) is None for item in items):
            yield Ignored(IgnoredMarker.NOT_TEXT, f"{chat.KEY} on {where} is ignored, since it has no text")


def in_definitions(definitions: object, name: str) -> Iterator[Ignored]:
    """`definitions` is a request's `tools` or `documents`, which the chat template lays out as it likes."""
    speller = Speller()
    for number, definition in enumerate(definitions if isinstance(definitions, list | tuple) else ()):
        for holder in (definition, definition.get("function")) if isinstance(definition, dict) else ():
            if not isinstance(holder, dict):
                continue
            yield from speller.in_keys(holder, f"{name}[{number}]", [chat.KEY])
            if holder.get(chat.KEY):
                detail = f"{chat.KEY} on {name}[{number}] is ignored; {_HOW_TO_MARK_ENTRIES}"
                yield Ignored(IgnoredMarker.TOOL, detail)


@functools.lru_cache(maxsize=1024)
def _meant(key: str) -> str | None:
    # The cutoff lets through two wrong letters at most, and not vLLM's `cache_salt`.
    close = difflib.get_close_matches(key.lower(), _NAMES, n=1, cutoff=0.85)
    return close[0] if close else None
