"""Marking spans from Python."""

from collections.abc import Iterable
from dataclasses import dataclass

from vllm_patches.spans.prompt.markers import CROSS_STARTS, STARTS
from vllm_patches.spans.prompt.tokenizer import Tokenizer


@dataclass(frozen=True)
class Span:
    """A document whose KV is computed once, and reused wherever it appears."""

    text: str

    def __post_init__(self) -> None:
        if not isinstance(self.text, str):
            raise TypeError(f"Span takes a str, not {type(self.text).__name__}")


@dataclass(frozen=True)
class Prompt:
    """A prompt's tokens, and the `SamplingParams.extra_args` that say where its spans are."""

    token_ids: list[int]
    extra_args: dict[str, object]


def build_prompt(tokenizer: Tokenizer, parts: Iterable[str | Span]) -> Prompt:
    """Tokenise each part alone, so that a document has the same tokens in every prompt.

    If the tokenizer adds a start token, the prompt has one, whether or not the first part spells it out.
    """
    if isinstance(tokenizer, str):
        raise TypeError("tokenizer is an object, such as llm.get_tokenizer(), not a model's name")
    if isinstance(parts, str | Span):
        raise TypeError("parts is a list, such as ['intro', Span(document), 'question']")
    tokens: list[int] = []
    span_starts, cross_span_starts = [], []
    in_span = False
    for index, part in enumerate(parts):
        if not isinstance(part, str | Span):
            raise TypeError(f"parts[{index}] is a {type(part).__name__}; expected a str or a Span")
        ids = tokenizer.encode(part.text if isinstance(part, Span) else part, add_special_tokens=False)
        if not ids:
            continue
        if not tokens:
            start = _start_tokens(tokenizer)
            tokens += [] if ids[: len(start)] == start else start
        if isinstance(part, Span):
            span_starts.append(len(tokens))
        elif in_span:
            cross_span_starts.append(len(tokens))
        in_span = isinstance(part, Span)
        tokens += ids
    return Prompt(tokens, {STARTS: span_starts, CROSS_STARTS: cross_span_starts})


def _start_tokens(tokenizer: Tokenizer) -> list[int]:
    """The special tokens that the tokenizer puts before a text."""
    full, bare = (tokenizer.encode("a", add_special_tokens=special) for special in (True, False))
    return list(full[: full.index(bare[0])]) if bare and bare[0] in full else []
