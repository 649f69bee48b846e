"""What one forward pass does for a request with a plan. The scheduler sends this to the workers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from vllm_patches.spans.planning.plan import Interval, Skip

# Block ids, for each KV cache group.
Blocks = tuple[list[int], ...]


class Row(NamedTuple):
    """A row of the batch that computes positions [start, end): the request's own, or a source's."""

    start: int
    end: int
    tokens: Sequence[int] | None = None
    block_ids: Blocks | None = None


class Copy(NamedTuple):
    """Fills the request's positions [start, end) from a source's, beginning at `offset`."""

    start: int
    end: int
    offset: int
    block_ids: Blocks


class Step(NamedTuple):
    """The copies run first. If `is_last`, the last row is the request itself, and it goes on as any other."""

    block_ids: Blocks
    rows: list[Row]
    copies: list[Copy]
    is_last: bool


class Walk(NamedTuple):
    segments: list[Interval]
    passed: range
    end: int


def walk(
    skips: Sequence[Skip],
    first: int,
    start: int,
    limit: int,
    tokens: int,
    rows: int,
    ready: Callable[[int], bool],
) -> Walk:
    """Go from `start` towards `limit`, until tokens or rows run out or a skip is not ready.

    `first` is the first skip that ends after `start`.
    """
    segments: list[Interval] = []
    at, index = start, first
    while True:
        goal = skips[index].start if index < len(skips) else limit
        if at < goal and tokens and len(segments) < rows:
            count = min(goal - at, tokens)
            segments.append((at, at + count))
            at, tokens = at + count, tokens - count
        if at < goal or index == len(skips) or not ready(index):
            return Walk(segments, range(first, index), at)
        at, index = skips[index].end, index + 1
