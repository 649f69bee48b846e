"""A request's plan: the stretches of its prompt that need not be computed."""

import bisect
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from vllm_patches.spans.prompt.markers import Marked, is_integer

Interval = tuple[int, int]


class Skip(NamedTuple):
    """Prompt tokens [start, end), spliced from position `offset` of the source of span number `span`.

    Without a span, a KV connector has loaded them.
    """

    start: int
    end: int
    span: int | None = None
    offset: int = 0


def intervals(given: Any, limit: int) -> list[Interval]:
    """Check what a gap policy or a connector returned. An interval may run past `limit`, and is cut there."""
    result, reached = [], 0
    if not isinstance(given, list | tuple | Iterator):
        raise ValueError(f"expected a list of (start, end), not {reprlib.repr(given)}")
    for count, (start, end) in enumerate(given):
        if not (
            is_integer(start) and is_integer(end) and reached <= start <= end and max(start, count) <= limit
        ):
            raise ValueError(f"({start!r}, {end!r}) is not an interval between {reached} and {limit}")
        reached = min(int(end), limit)
        if start < reached:
            result.append((int(start), reached))
    return result


def subtract(start: int, end: int, gaps: Sequence[Interval]) -> Iterator[Interval]:
    """The parts of [start, end) outside `gaps`, which are increasing."""
    index = bisect.bisect_right(gaps, start, key=lambda gap: gap[1])
    while start < end and index < len(gaps) and gaps[index][0] < end:
        if start < gaps[index][0]:
            yield start, gaps[index][0]
        start = gaps[index][1]
        index += 1
    if start < end:
        yield start, end


def splices(spans: Sequence[Marked], gaps: Sequence[Interval], prompt_length: int, anchor: int) -> list[Skip]:
    """The first token is always computed because attention leans on it, and the last for its logits."""
    return [
        Skip(start, end, number, anchor + len(span.head) + start - span.start)
        for number, span in enumerate(spans)
        for start, end in subtract(max(span.start, 1), min(span.end, prompt_length - 1), gaps)
    ]


def describe(skips: Sequence[Skip], prefix_hit: int, prompt_length: int) -> str:
    def show(parts: Any) -> str:
        return " ".join(f"{start}-{end}" for start, end in parts) or "none"

    spliced = [(max(skip.start, prefix_hit), skip.end) for skip in skips if skip.end > prefix_hit]
    recomputed = subtract(prefix_hit, prompt_length, spliced)
    return f"prefix hit {prefix_hit}, spliced {show(spliced)}, recomputed {show(recomputed)}"
