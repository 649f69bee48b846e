"""A prompt's images and videos. Their tokens are all alike, so a hash of tokens cannot tell two apart."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple


class Media(NamedTuple):
    """What fills positions [start, end). `key` is vLLM's hash of it."""

    start: int
    end: int
    key: str


def within(media: Sequence[Media], start: int, end: int) -> Sequence[Media]:
    """Those that have a token in [start, end). `media` are in the order of the prompt."""
    first = bisect.bisect_right(media, start, key=lambda one: one.end)
    return media[first : bisect.bisect_left(media, end, key=lambda one: one.start)]
