"""Following marked text through code that knows nothing of markers, such as a chat template.

A copy of the text gets a random string, a fence, at each end, and goes through that code too. Where the
fences come out is where the text went. The prompt itself is never made from the copy.
"""

import secrets
from collections.abc import Sequence
from typing import NamedTuple

from vllm_patches.spans.prompt import chat

_OPENS_MARKED, _OPENS_EXEMPT, _CLOSES = "A", "N", "Z"


class Place(NamedTuple):
    """The characters between a pair of fences. `marker` is False for text that must not become a span."""

    start: int
    end: int
    marker: bool = True


class Fences:
    def __init__(self) -> None:
        self._nonce = secrets.token_hex(8)

    def around(self, text: str, marker: bool = True) -> str:
        """They go inside the text's whitespace, so that a template trims it as it does without them."""
        if not (inner := text.strip()):
            return text
        start = len(text) - len(text.lstrip())
        opening, closing = self._nonce + (_OPENS_MARKED if marker else _OPENS_EXEMPT), self._nonce + _CLOSES
        return "".join((text[:start], opening, inner, closing, text[start + len(inner) :]))

    def around_parts(self, messages: Sequence[object], parts: Sequence[chat.Part]) -> list[object]:
        """A copy of the messages with the parts fenced. The parts are in order."""
        texts = chat.texts_of(messages)
        pieces: dict[tuple[int, int | None], list[str]] = {}
        ends: dict[tuple[int, int | None], int] = {}
        for part in parts:
            key = part.message, part.index
            pieces.setdefault(key, []).append(texts[key][ends.get(key, 0) : part.start])
            pieces[key].append(self.around(part.text))
            ends[key] = part.start + len(part.text)
        fenced = {key: "".join((*pieces[key], texts[key][end:])) for key, end in ends.items()}
        return [_with_texts(message, number, fenced) for number, message in enumerate(messages)]

    def remove(self, fenced: str) -> tuple[str, list[Place]]:
        """The text without the fences, and where in it each pair was."""
        first, *rest = fenced.split(self._nonce)
        places, position = [], len(first)
        opened: tuple[int, bool] | None = None
        for piece in rest:
            if not piece.startswith(_CLOSES):
                opened = position, piece.startswith(_OPENS_MARKED)
            elif opened:
                places.append(Place(opened[0], position, opened[1]))
                opened = None
            position += len(piece) - 1
        return "".join((first, *(piece[1:] for piece in rest))), places


def _with_texts(message: object, number: int, texts: dict[tuple[int, int | None], str]) -> object:
    if not isinstance(message, dict):
        return message
    content = message.get("content")
    if not isinstance(content, list | tuple):
        return {**message, "content": texts[number, None]} if (number, None) in texts else dict(message)
    items = list(content)
    for index, item in enumerate(content):
        if (text := texts.get((number, index))) is not None:
            items[index] = text if isinstance(item, str) else {**item, "text": text}
    return {**message, "content": items}
