"""Where a text divides: between messages, paragraphs, lines and so on, as far as its tokens show that."""

import bisect
import itertools
import re
from collections.abc import Collection, Sequence
from enum import IntEnum

import numpy as np


class Level(IntEnum):
    """How strongly the text divides between two tokens."""

    NONE = 0
    WORD = 1
    SENTENCE = 2
    # After a closing tag or brace.
    MARKUP = 3
    LINE = 4
    PARAGRAPH = 5
    MESSAGE = 6


# A chat template names a role in at most this many tokens.
_ROLE_TOKENS = 3
# Such as `[2]`, `Document 2:`, `<source id="2">` or `{"doc_id": 2,`.
_RANK, _RANK_TOKENS = re.compile(r"[^\d\n]{0,16}\d\d?([^\w\s]+(?!\d)|\n)"), 10
_UNKNOWN = "\N{REPLACEMENT CHARACTER}"


class Vocabulary:
    """`texts` has each token's text, by id. Tokens beyond it, and all without a tokenizer, divide nothing."""

    def __init__(self, texts: Sequence[str] = (), special_ids: Collection[int] = ()) -> None:
        self._texts = texts
        size = max([len(texts), *(token + 1 for token in special_ids)])
        # The last entry is for every unknown token.
        self.before, self.after = np.zeros((2, size + 1), np.uint8)
        self.after[: len(texts)] = [_level_after(text) for text in texts]
        self.before[: len(texts)] = [text.startswith(" ") for text in texts]
        self.after[list(special_ids)] = Level.MESSAGE
        self.before = np.where(self.after >= Level.LINE, self.after, self.before)

    def text(self, tokens: Sequence[int]) -> str:
        return "".join(self.texts(tokens))

    def texts(self, tokens: Sequence[int]) -> list[str]:
        texts, size = self._texts, len(self._texts)
        return [texts[token] if 0 <= token < size else _UNKNOWN for token in tokens]


def is_whole(text: str) -> bool:
    """False for the text of tokens among which one is unknown, or only a part of a character."""
    return bool(text) and _UNKNOWN not in text


def _level_after(text: str) -> Level:
    if "\n" in text:
        return Level.PARAGRAPH if text.count("\n") > 1 else Level.LINE
    if "}" in text or ">" in text:
        return Level.MARKUP
    return Level.SENTENCE if text.endswith((".", "!", "?", ":", "]", "。")) else Level.NONE


class Boundaries:
    """Of one prompt. `levels[i]` is the level between tokens i - 1 and i."""

    def __init__(self, tokens: np.ndarray, vocabulary: Vocabulary) -> None:
        self._tokens, self._vocabulary = tokens, vocabulary
        self.num_tokens, unknown = len(tokens), len(vocabulary.after) - 1
        known = np.where((tokens < 0) | (tokens > unknown), unknown, tokens)
        before, after = vocabulary.before[known], vocabulary.after[known]
        # Line breaks, special tokens and roles stand between texts, and belong to none.
        self._is_filler = after >= Level.LINE
        for width in range(1, _ROLE_TOKENS + 1):
            roles = np.flatnonzero(
                (after[: -width - 1] == Level.MESSAGE) & (after[width + 1 :] >= Level.LINE)
            )
            for offset in range(1, width + 1):
                self._is_filler[roles + offset] = True
        self.levels = np.full(len(tokens) + 1, Level.MESSAGE, np.uint8)
        is_blank_line = (after[:-1] == Level.LINE) & (before[1:] == Level.LINE)
        self.levels[1:-1] = np.maximum(after[:-1], before[1:]) + is_blank_line

    def level(self, low: int, high: int) -> int:
        """The strongest among the positions from `low` to `high`, both included."""
        return int(self.levels[max(low, 0) : high + 1].max(initial=0))

    def first_strongest(self, low: int, high: int, enough: Level = Level.MESSAGE) -> int:
        return low + int(np.minimum(self.levels[low : high + 1], enough).argmax())

    def last_strongest(self, low: int, high: int, enough: Level = Level.MESSAGE) -> int:
        return high - int(np.minimum(self.levels[low : high + 1], enough)[::-1].argmax())

    def inside(self, start: int, end: int, level: int) -> list[int]:
        """The positions between `start` and `end` that have at least this level."""
        return (start + 1 + np.flatnonzero(self.levels[start + 1 : end] >= level)).tolist()

    def num_messages(self, start: int, end: int) -> int:
        """At least so many have some text between these positions."""
        edges = [start, *self.inside(start, end, Level.MESSAGE), end]
        return sum(high - low > 2 * _ROLE_TOKENS for low, high in itertools.pairwise(edges))

    def text_within(self, start: int, end: int) -> tuple[int, int]:
        """Without what stands between texts at either end, nor a rank at the start, which may change."""
        start, end = self._stripped(start, end)
        opening = self._vocabulary.texts(self._tokens[start:end][:_RANK_TOKENS].tolist())
        if rank := _RANK.match("".join(opening)):
            start += 1 + bisect.bisect_left(list(itertools.accumulate(map(len, opening))), rank.end())
            return self._stripped(start, end)
        return start, end

    def opening(self, place: int) -> bytes:
        """The first two tokens of the text that starts at `place`, or just after it."""
        start = self._stripped(place, min(place + _RANK_TOKENS, self.num_tokens))[0]
        return self._tokens[start : start + 2].tobytes()

    def _stripped(self, start: int, end: int) -> tuple[int, int]:
        if start < end and not (self._is_filler[start] or self._is_filler[end - 1]):
            return start, end
        text = np.flatnonzero(~self._is_filler[start:end])
        return (start + int(text[0]), start + int(text[-1]) + 1) if len(text) else (start, start)
