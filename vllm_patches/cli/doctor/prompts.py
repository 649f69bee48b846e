"""The prompts that the checks send, cut from one text and sized to the server's `max_model_len`.

They are token ids with `span_starts`, so neither a chat template nor automatic marking has a say in them.
"""

import random
from collections.abc import Sequence

from vllm_patches.bench.samples import DOCUMENTS
from vllm_patches.spans.planning.costs import MIN_SPLICED_TOKENS
from vllm_patches.spans.prompt.markers import CROSS_STARTS, GAP_LENGTH, STARTS

TEXT = " ".join(DOCUMENTS.values())
MOST_TOKENS = 1100
SHORTEST_MAX_MODEL_LEN = 48
_LEAD = 8
_PROBES = 6
# A hybrid model splices only spans that are longer than the anchor, so this has to be.
_LONG_SPAN = 224


def made_up_tokens() -> list[int]:
    """For a server without a tokenizer. Any vocabulary has these."""
    return random.Random(0).choices(range(3, 256), k=MOST_TOKENS)


class Tokens:
    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = tokens

    def passage(self, start: int, length: int) -> list[int]:
        """The text goes round again if it is too short."""
        return [self._tokens[1 + (start + index) % (len(self._tokens) - 1)] for index in range(length)]

    def lead(self, start: int) -> list[int]:
        """A prompt's beginning. The text's first token is the start token, if the model has one."""
        return [self._tokens[0], *self.passage(start, _LEAD - 1)]


class MovedDocuments:
    """A lead, two documents and one last token. Each prompt has its own lead, so none is a prefix hit."""

    def __init__(self, tokens: Tokens, max_model_len: int) -> None:
        self._tokens = tokens
        # vLLM's pool holds at least `max_model_len` tokens. A third of that leaves room for stored copies.
        self.length = max(min((max_model_len // 3 - _LEAD) // 2, 500), 8)
        self.gap = min(self.length // 4, 32)
        self.reusable_tokens = 2 * (self.length - self.gap)
        self.marks_without_gap = {
            STARTS: [_LEAD, _LEAD + self.length],
            CROSS_STARTS: [_LEAD + 2 * self.length],
        }
        self.marks = {**self.marks_without_gap, GAP_LENGTH: self.gap}

    def first(self) -> list[int]:
        return self._tokens.lead(3) + self._tokens.passage(0, 2 * self.length + 1)

    def swapped(self, number: int) -> list[int]:
        passage, length = self._tokens.passage, self.length
        return self._tokens.lead(11 + 7 * number) + passage(length, length) + passage(0, length + 1)


class Probes:
    """Prompts that end one token after a document, where the answer depends most on its KV."""

    def __init__(self, tokens: Tokens, max_model_len: int) -> None:
        length = min(max_model_len // 3, 2 * _LONG_SPAN)
        half, end = length // 2, _LEAD + length
        starts = [61 * number for number in range(_PROBES)]
        self.plain = [tokens.lead(start) + tokens.passage(start + _LEAD - 1, length + 1) for start in starts]
        # The half of the document that `second_half` splices is replaced by other text.
        self.with_other_text = [
            prompt[: _LEAD + half] + tokens.passage(start + 457, length - half) + prompt[-1:]
            for start, prompt in zip(starts, self.plain, strict=True)
        ]
        # The document stands behind other text, as it does when the server stores it.
        self.with_other_lead = [
            prompt[:1] + tokens.passage(start + 701, min(max_model_len // 3, 32)) + prompt[_LEAD:]
            for start, prompt in zip(starts, self.plain, strict=True)
        ]
        # Each spliced token has seen at least half of the document, so a right splice changes little.
        self.second_half = {STARTS: [_LEAD], CROSS_STARTS: [end], GAP_LENGTH: half}
        # A span that is cut from the document's end has not seen the rest, so splicing it changes much.
        self.cut_off = [
            {STARTS: [end - count], CROSS_STARTS: [end], GAP_LENGTH: 0}
            for count in (MIN_SPLICED_TOKENS, half)
        ]
        self.with_full_gap = {**self.cut_off[0], GAP_LENGTH: MIN_SPLICED_TOKENS}


def chat_documents(max_model_len: int) -> list[str]:
    count, words = max(min(max_model_len // 12, _LONG_SPAN), 4), TEXT.split()
    return [" ".join(words[start : start + count]) for start in (0, count)]
