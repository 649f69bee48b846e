"""Finding marked chat parts among a prompt's tokens, which stay exactly as stock vLLM made them."""

import bisect
import re
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from vllm_patches.spans.prompt.markers import MAX_SPANS, Marked

KEY = "cache_span"
_TEXT_TYPES = ("text", "input_text", "output_text")
# How many of a document's first tokens may have merged with what precedes it.
_EDGE = 8


@dataclass(frozen=True)
class Part:
    """Text that may become a span. `index` is None for a message whose content is a string."""

    message: int
    index: int | None
    text: str
    asked_for: bool


def candidates(messages: Sequence[Any], auto_min_tokens: int) -> list[Part]:
    """Marked parts, and those that may be long enough to mark themselves. Bad markers raise ValueError."""
    parts = []
    for number, message in enumerate(messages):
        if not isinstance(message, dict):
            continue
        content = message.get("content")
        found: list[tuple[int | None, Any]] = []
        if isinstance(content, list | tuple):
            found += enumerate(content)
        elif message.get("role") == "tool":
            found.append((None, content))
        for index, part in found:
            text, marker = _read(part, f"messages[{number}].content[{index}]")
            if marker or (marker is None and 0 < auto_min_tokens <= 4 * len(text)):
                parts.append(Part(number, index, text, bool(marker)))
    if (count := sum(part.asked_for for part in parts)) > MAX_SPANS:
        raise ValueError(f"{KEY} is set on {count} parts; a request may have {MAX_SPANS} spans at most")
    return [part for part in parts if part.text.strip()]


def _read(part: Any, where: str) -> tuple[str, bool | None]:
    if not isinstance(part, dict):
        return part if isinstance(part, str) else "", None
    text, marker = part.get("text"), part.get(KEY)
    if marker is not None and not isinstance(marker, bool):
        raise ValueError(f"{where}.{KEY} must be true or false")
    if part.get("type") in _TEXT_TYPES and isinstance(text, str):
        return text, marker
    if marker:
        raise ValueError(f"{where}.{KEY} is for text parts only")
    return "", None


class Fences:
    """Text put around each part for a second rendering, which shows where the template puts it.

    They go inside the part's whitespace, so that a template trims just as it did without them.
    """

    def __init__(self, messages: Sequence[Any], parts: Sequence[Part]) -> None:
        nonce = secrets.token_hex(8)
        self._pattern = re.compile(f"{nonce}A(.*?){nonce}Z", re.DOTALL)
        self.messages = [dict(message) if isinstance(message, dict) else message for message in messages]
        for number in {part.message for part in parts if part.index is not None}:
            self.messages[number]["content"] = list(messages[number]["content"])
        for part in parts:
            inner = part.text.strip()
            before, _, after = part.text.partition(inner)
            text = f"{before}{nonce}A{inner}{nonce}Z{after}"
            message = self.messages[part.message]
            if part.index is None:
                message["content"] = text
            else:
                old = message["content"][part.index]
                message["content"][part.index] = text if isinstance(old, str) else {**old, "text": text}

    def remove(self, rendered: str) -> tuple[str, list[tuple[int, int]]]:
        """The rendering without the fences, and the characters that each pair enclosed."""
        pieces = self._pattern.split(rendered)
        places, at = [], 0
        for outside, inside in zip(pieces[::2], pieces[1::2], strict=False):
            places.append((at + len(outside), at := at + len(outside) + len(inside)))
        return "".join(pieces), places


def by_place(tokenizer: Any, prompt: list[int], text: str, places: Sequence[tuple[int, int]]) -> list[Marked]:
    """`text` is the prompt as rendered, and `places` are character ranges in it."""
    if not places:
        return []
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    ids, offsets = encoded["input_ids"], encoded["offset_mapping"]
    # The prompt may have gained a start token, or lost its beginning to truncation.
    shift = 0 if prompt == ids[: len(prompt)] else len(prompt) - len(ids)
    documents = tokenizer([text[start:end] for start, end in places], add_special_tokens=False)["input_ids"]
    spans: list[Marked] = []
    for (start, end), document in zip(places, documents, strict=True):
        low = bisect.bisect_right(offsets, start, key=lambda offset: offset[1]) + shift
        high = bisect.bisect_left(offsets, end, key=lambda offset: offset[0]) + shift
        spans += _matching_run(prompt, max(low, spans[-1].end if spans else 0), high, document)
    return spans[:MAX_SPANS]


def by_order(tokenizer: Any, prompt: list[int], texts: Sequence[str]) -> list[Marked]:
    """For tokenizers that render no text or give no offsets: each document's next appearance."""
    haystack = "".join(map(chr, prompt))
    spans: list[Marked] = []
    for text in texts[:MAX_SPANS]:
        document = tokenizer.encode(text.strip(), add_special_tokens=False)
        edge = min(_EDGE // 2, (len(document) - 1) // 2)
        after = spans[-1].end if spans else 0
        found = haystack.find("".join(map(chr, document[edge : len(document) - edge])), after)
        if found >= 0:
            spans += _matching_run(prompt, max(found - edge, after), found - edge + len(document), document)
    return spans


def _matching_run(prompt: list[int], low: int, high: int, document: list[int]) -> Iterator[Marked]:
    """The longest run of the document's own tokens in prompt[low:high] that starts near both beginnings."""
    high = min(high, len(prompt))
    best = (0, 0, 0)
    for skipped in range(min(_EDGE, len(document))):
        for start in range(low, min(low + _EDGE, high)):
            room = min(high - start, len(document) - skipped)
            if room > best[0] and prompt[start] == document[skipped]:
                length = _common_length(prompt[start : start + room], document[skipped : skipped + room])
                best = max(best, (length, start, skipped), key=lambda run: run[0])
    length, start, skipped = best
    if length:
        yield Marked(start, start + length, document[:skipped], document[skipped + length :])


def _common_length(one: list[int], other: list[int]) -> int:
    return bisect.bisect_left(range(len(one)), True, key=lambda last: one[: last + 1] != other[: last + 1])
