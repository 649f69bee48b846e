"""Half-open intervals of a prompt's token positions."""

import bisect
import itertools
import reprlib
from collections.abc import Iterator, Sequence

from vllm_patches.spans.prompt.markers import is_integer

Interval = tuple[int, int]


def checked(given: object, limit: int) -> list[Interval]:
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


def clip(intervals: Sequence[Interval], start: int, end: int) -> list[Interval]:
    """The parts of `intervals` inside [start, end)."""
    return [(max(low, start), min(high, end)) for low, high in intervals if low < end and high > start]


def count_tokens(intervals: Sequence[Interval]) -> int:
    return sum(end - start for start, end in intervals)


def union(*lists: Sequence[Interval]) -> list[Interval]:
    """Increasing, with intervals that touch or overlap joined."""
    result: list[Interval] = []
    for start, end in sorted(itertools.chain(*lists)):
        if result and start <= result[-1][1]:
            result[-1] = (result[-1][0], max(result[-1][1], end))
        elif start < end:
            result.append((start, end))
    return result


def difference(intervals: Sequence[Interval], gaps: Sequence[Interval]) -> list[Interval]:
    return [part for start, end in intervals for part in subtract(start, end, gaps)]
