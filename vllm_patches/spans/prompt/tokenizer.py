"""What marking needs of a tokenizer."""

from collections.abc import Sequence
from typing import Protocol, TypedDict

# A first guess at how much text makes a token. Too low a guess costs another try, and never a wrong result.
CHARACTERS_PER_TOKEN = 6


class Tokenizer(Protocol):
    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]: ...


class Encoding(TypedDict):
    input_ids: list[int]
    offset_mapping: Sequence[tuple[int, int]]


class TokenizerWithOffsets(Tokenizer, Protocol):
    """One of Hugging Face's fast tokenizers, which can say which characters each token stands for."""

    def __call__(self, text: str, *, add_special_tokens: bool, return_offsets_mapping: bool) -> Encoding: ...


def count_tokens_up_to(tokenizer: Tokenizer, text: str, limit: int) -> int:
    """The number of tokens in `text`, or `limit` if it has more. The work grows with `limit` only."""
    # Text that ends in the middle of a word can have a few more tokens than it has in its place.
    enough = limit + 16
    num_characters = CHARACTERS_PER_TOKEN * enough
    while True:
        count = len(tokenizer.encode(text[:num_characters], add_special_tokens=False))
        if count >= enough or num_characters >= len(text):
            return min(count, limit)
        num_characters *= 2
