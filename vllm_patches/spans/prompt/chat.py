"""Which text of a chat's messages is to become spans."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from vllm_patches.spans.prompt.markers import MAX_SPANS

KEY = "cache_span"
_TEXT_TYPES = ("text", "input_text", "output_text")
# Byte-level tokenizers give a character at most one token for each of its bytes.
_MOST_TOKENS_PER_CHARACTER = 4


@dataclass(frozen=True)
class Part:
    """`text`, which has no whitespace at its ends, begins at character `start` of a message's text.

    `index` is its place in the message's list of content, or None if the content is a string.
    `marker` is the value of `cache_span`, or None if the client gave none.
    """

    message: int
    index: int | None
    start: int
    text: str
    marker: bool | None


def candidates(messages: Sequence[object], auto_min_tokens: int, carried: Sequence[Part] = ()) -> list[Part]:
    """The marked parts, and the unmarked ones that may have `auto_min_tokens` tokens, in order.

    `carried` holds parts whose markers vLLM dropped when it made these messages from another API's.
    A malformed marker raises ValueError.
    """
    replaced = {(part.message, part.index) for part in carried}
    own = (
        part
        for number, message in enumerate(messages)
        for part in parts_of(message, number)
        if (part.message, part.index) not in replaced
    )
    parts, num_marked = [], 0
    for part in itertools.chain(own, carried):
        if part.marker:
            num_marked += 1
            check_num_marked(num_marked)
            parts.append(part)
        elif part.marker is None and 0 < auto_min_tokens <= _MOST_TOKENS_PER_CHARACTER * len(part.text):
            parts.append(part)
    return sorted(parts, key=lambda part: (part.message, part.index or 0, part.start))


def check_num_marked(count: int) -> None:
    """Called as the parts are counted, so that those past the limit cost nothing."""
    if count > MAX_SPANS:
        raise ValueError(f"{KEY} is set on too many parts; a request may have {MAX_SPANS} spans at most")


def parts_of(message: object, number: int) -> Iterator[Part]:
    """The text in a message that can be a span. A marker on the message holds for parts that have none."""
    if not isinstance(message, dict):
        return
    content, inherited = message.get("content"), read_marker(message, f"messages[{number}]")
    found: list[tuple[int | None, str | None, bool | None]] = []
    if isinstance(content, str) and (inherited is not None or message.get("role") == "tool"):
        found.append((None, content, inherited))
    elif isinstance(content, list | tuple):
        for index, item in enumerate(content):
            marker = inherited
            if isinstance(item, dict):
                marker = read_marker_of_part(item, f"messages[{number}].content[{index}]", inherited)
            found.append((index, text_of(item), marker))
    for position, text, marker in found:
        if text and (stripped := text.strip()):
            yield Part(number, position, len(text) - len(text.lstrip()), stripped, marker)


def read_marker(holder: Mapping[str, object], where: str, inherited: bool | None = None) -> bool | None:
    marker = holder.get(KEY)
    if marker is None:
        return inherited
    if not isinstance(marker, bool):
        raise ValueError(f"{where}.{KEY} must be true or false")
    return marker


def read_marker_of_part(part: Mapping[str, object], where: str, inherited: bool | None) -> bool | None:
    if read_marker(part, where) and text_of(part) is None:
        raise ValueError(f"{where}.{KEY} is for text parts only")
    return read_marker(part, where, inherited)


def text_of(item: object) -> str | None:
    """The text of an item of content, which is a string or a part. None for images and the like."""
    text = item.get("text") if isinstance(item, dict) and item.get("type") in _TEXT_TYPES else item
    return text if isinstance(text, str) else None


def texts_of(messages: Sequence[object]) -> dict[tuple[int, int | None], str]:
    """All the text in the messages, by `Part.message` and `Part.index`."""
    texts = {}
    for number, message in enumerate(messages):
        content = message.get("content") if isinstance(message, dict) else None
        items = enumerate(content) if isinstance(content, list | tuple) else [(None, content)]
        for index, item in items:
            if (text := text_of(item)) is not None:
                texts[number, index] = text
    return texts
