"""Finding marked text among a prompt's tokens, which stay exactly as stock vLLM made them.

Of a truncated prompt's text, little more is tokenised than was kept.
"""

import bisect
import functools
from collections.abc import Iterable, Iterator, Sequence

from vllm_patches.spans.prompt.fences import Place
from vllm_patches.spans.prompt.markers import MAX_SPANS, Marked
from vllm_patches.spans.prompt.media import find_again
from vllm_patches.spans.prompt.tokenizer import (
    CHARACTERS_PER_TOKEN,
    Tokenizer,
    TokenizerWithOffsets,
    count_tokens_up_to,
)
from vllm_patches.spans.prompt.truncation import Side

# How many tokens at either end of a text may change when other text is put beside it.
_EDGE = 8
# Looking for a document reads the whole prompt, so only this many are looked for.
_MOST_SEARCHED = 64


def by_place(
    tokenizer: TokenizerWithOffsets,
    prompt: list[int],
    text: str,
    places: Sequence[Place],
    truncated_side: Side | None = None,
    texts: Sequence[str] = (),
) -> list[Marked]:
    """`text` is the whole prompt as the chat template rendered it, and `places` are in that text.

    Fences can send a template down another branch, as in one that tests whether a message starts with
    `<tool_response>`. Then `text` is not the prompt, and the marked `texts` are also looked for by order.
    """
    if not (places or texts) or not prompt:
        return []
    encode = functools.cache(lambda start, end: tokenizer.encode(text[start:end], add_special_tokens=False))
    if not truncated_side and len(texts) <= len(places) <= _MOST_SEARCHED:
        documents = (encode(place.start, place.end) for place in places)
        if found := _where_each_stands_once(prompt, documents):
            return found
    tokens, offsets = _tokenize_kept_end(tokenizer, text, len(prompt), truncated_side)
    # tokens[i] is prompt[i + shift].
    shift = len(prompt) - len(tokens) if truncated_side == "left" else _shift_from_start(prompt, tokens)
    kept = offsets[max(-shift, 0) : len(prompt) - shift]
    spans: list[Marked] = []
    for place in places if kept else ():
        start, end = max(place.start, kept[0][0]), min(place.end, kept[-1][1])
        if start >= end:
            continue
        document = encode(start, end)
        low = bisect.bisect_right(offsets, start, key=lambda offset: offset[1]) + shift
        high = bisect.bisect_left(offsets, end, key=lambda offset: offset[0]) + shift
        spans += _matching_run(prompt, max(low, spans[-1].end if spans else 0), high, document)
    has_all_places = len(places) >= len(texts)
    is_the_prompt = (
        tokens[max(-shift, 0) : len(prompt) - shift] == prompt[max(shift, 0) : len(tokens) + shift]
    )
    # A text that has lost a part at its end still agrees with the start of the prompt.
    if is_the_prompt and (has_all_places or len(tokens) + shift >= len(prompt)):
        return spans[:MAX_SPANS]
    if has_all_places:
        # These are in the template's order and spelling, and include documents and tools.
        texts = [text[place.start : place.end] for place in places]
    return max(spans[:MAX_SPANS], by_order(tokenizer, prompt, texts, truncated_side), key=_num_tokens)


def beside_media(
    tokenizer: TokenizerWithOffsets,
    prompt: list[int],
    text: str,
    places: Sequence[Place],
    texts: Sequence[str] = (),
) -> list[Marked]:
    """As `by_place`, for a prompt with images or videos that `text` was rendered without."""
    tokens = tokenizer.encode(text, add_special_tokens=False)
    in_text = by_place(tokenizer, tokens, text, places)
    # Beside an image, a document's first and last tokens may not be those that it has beside text.
    edges = [min(_EDGE // 2, (span.end - span.start - 1) // 2) for span in in_text]
    middles = [(span.start + edge, span.end - edge) for span, edge in zip(in_text, edges, strict=True)]
    spans: list[Marked] = []
    for span, edge, found in zip(in_text, edges, find_again(tokens, middles, prompt), strict=True):
        if found is not None:
            document = [*span.head, *tokens[span.start : span.end], *span.tail]
            low = found - edge - len(span.head)
            spans += _matching_run(
                prompt, max(low, spans[-1].end if spans else 0), low + len(document), document
            )
    if len(spans) >= len(texts):
        return spans
    return max(spans, by_order(tokenizer, prompt, texts), key=_num_tokens)


def by_order(
    tokenizer: Tokenizer, prompt: list[int], texts: Sequence[str], truncated_side: Side | None = None
) -> list[Marked]:
    """For tokenizers that render no text or give no offsets: each document's next appearance.

    A document that truncation has cut is not found.
    """
    if truncated_side == "left":
        texts = _first_that_fit(tokenizer, texts[::-1], len(prompt))[::-1]
    elif truncated_side == "right":
        texts = _first_that_fit(tokenizer, texts, len(prompt))
    haystack = _searchable(prompt)
    spans: list[Marked] = []
    for text in texts[:MAX_SPANS]:
        document = tokenizer.encode(text, add_special_tokens=False)
        edge = min(_EDGE // 2, (len(document) - 1) // 2)
        after = spans[-1].end if spans else 0
        found = haystack.find(_searchable(document[edge : len(document) - edge]), after)
        if found >= 0:
            spans += _matching_run(prompt, max(found - edge, after), found - edge + len(document), document)
    return spans


def _where_each_stands_once(prompt: list[int], documents: Iterable[list[int]]) -> list[Marked]:
    """The documents' spans, if each is in the prompt once and in order. That needs no offsets."""
    haystack = _searchable(prompt)
    spans: list[Marked] = []
    for document in documents:
        middle, after = _searchable(document[_EDGE:-_EDGE]), spans[-1].end if spans else 0
        if not middle or (found := haystack.find(middle)) < after or haystack.find(middle, found + 1) >= 0:
            return []
        first = found - _EDGE
        spans += _matching_run(prompt, max(first, after), first + len(document), document)
        if not spans or spans[-1].end < found + len(middle):
            return []
    return spans


def _searchable(tokens: Sequence[int]) -> str:
    """With a character for each token, str.find does the search."""
    return "".join(map(chr, tokens))


def _num_tokens(spans: Sequence[Marked]) -> int:
    return sum(span.end - span.start for span in spans)


def _tokenize_kept_end(
    tokenizer: TokenizerWithOffsets, text: str, num_kept_tokens: int, truncated_side: Side | None
) -> tuple[list[int], Sequence[tuple[int, int]]]:
    """Tokens that cover what was kept of `text`, and the characters of `text` that each stands for."""
    enough = num_kept_tokens + 2 * _EDGE
    num_characters = CHARACTERS_PER_TOKEN * enough if truncated_side else len(text)
    while True:
        first = max(len(text) - num_characters, 0) if truncated_side == "left" else 0
        window = text[first : first + num_characters]
        encoding = tokenizer(window, add_special_tokens=False, return_offsets_mapping=True)
        tokens, offsets = encoding["input_ids"], encoding["offset_mapping"]
        if len(tokens) >= enough or num_characters >= len(text):
            return tokens, [(first + start, first + end) for start, end in offsets] if first else offsets
        num_characters *= 2


def _shift_from_start(prompt: list[int], tokens: list[int]) -> int:
    """How many special tokens the prompt has before `tokens`. If it starts otherwise, the ends must agree."""
    for shift in range(min(_EDGE, len(prompt))):
        length = min(len(prompt) - shift, len(tokens), 4 * _EDGE)
        if prompt[shift : shift + length] == tokens[:length]:
            return shift
    return len(prompt) - len(tokens)


def _first_that_fit(tokenizer: Tokenizer, texts: Sequence[str], room: int) -> Sequence[str]:
    for number, text in enumerate(texts):
        room -= max(count_tokens_up_to(tokenizer, text, room + _EDGE + 1) - _EDGE, 1)
        if room < 0:
            return texts[:number]
    return texts


def _matching_run(prompt: list[int], low: int, high: int, document: list[int]) -> Iterator[Marked]:
    """The longest run of tokens that prompt[low:high] shares with the document, from near both starts."""
    high = min(high, len(prompt))
    length = start = skipped = 0
    for in_document in range(min(_EDGE, len(document))):
        for in_prompt in range(low, min(low + _EDGE, high)):
            room = min(high - in_prompt, len(document) - in_document)
            if room > length and prompt[in_prompt] == document[in_document]:
                common = _common_length(
                    prompt[in_prompt : in_prompt + room], document[in_document : in_document + room]
                )
                if common > length:
                    length, start, skipped = common, in_prompt, in_document
    if length:
        # A long tail would be computed for the stored copy, and never used by this prompt.
        tail = document[skipped + length :]
        yield Marked(start, start + length, document[:skipped], tail if len(tail) <= _EDGE else [])


def _common_length(one: list[int], other: list[int]) -> int:
    if one[:-_EDGE] == other[:-_EDGE] and len(one) > _EDGE:
        return len(one) - _EDGE + _common_length(one[-_EDGE:], other[-_EDGE:])
    return bisect.bisect_left(range(len(one)), True, key=lambda last: one[: last + 1] != other[: last + 1])
