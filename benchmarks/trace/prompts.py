"""Requests as tokens, in a model's chat template: a trace's, and made-up ones."""

import functools
import json
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tests.spans.helpers import Case, Doc

_PLACE = "SPANCACHEPLACE"
_MARKED = ("passage", "web")

# A role, and its parts. A blank line goes between them, and a `Doc` is a span.
Message = tuple[str, Sequence[list[int]]]


class Part(NamedTuple):
    kind: str
    id: int
    length: int


class Sent(NamedTuple):
    """A prompt, and the tokens that the model is taken to answer with."""

    case: Case
    answer: Sequence[int] = (0,)


def read_trace(path: Path) -> list[list[Part]]:
    return [[Part(*part) for part in json.loads(line)["parts"]] for line in path.read_text().splitlines()]


@functools.cache
def made_up(seed: object, length: int) -> list[int]:
    """Tokens that any vocabulary has, and none reserves."""
    return random.Random(str(seed)).choices(range(1000, 30000), k=length)


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._blank = tokenizer, tokenizer.encode("\n\n", add_special_tokens=False)
        self._around = functools.cache(self._render)

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def chat(self, messages: Sequence[Message]) -> Case:
        first, *after = self._around(tuple(role for role, _ in messages))
        pieces = [first]
        for (_, parts), closing in zip(messages, after, strict=True):
            pieces += (piece for part in parts for piece in (part, self._blank))
            pieces[-1] = closing
        return Case.of(*pieces)

    def of_trace(self, parts: Sequence[Part], text: Callable[[Part], list[int]]) -> Case:
        """All that is not the system prompt is one message of the user's."""
        system = [text(part) for part in parts if part.kind == "system"]
        user = [Doc(text(one)) if one.kind in _MARKED else text(one) for one in parts if one.kind != "system"]
        return self.chat([("system", system), ("user", user)])

    def _render(self, roles: Sequence[str]) -> list[list[int]]:
        messages = [{"role": role, "content": _PLACE} for role in roles]
        text = self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        return [self.encode(piece) for piece in text.split(_PLACE)]
