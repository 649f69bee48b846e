"""Segments: the stretches of a prompt that are not computed, because their KV comes from elsewhere."""

from collections.abc import Sequence
from typing import NamedTuple

from vllm_patches.spans.planning.intervals import Interval, subtract
from vllm_patches.spans.prompt.markers import Marked


class SplicedSegment(NamedTuple):
    """Positions [start, end), copied from the source of span number `span`, from its position `offset` on."""

    start: int
    end: int
    span: int
    offset: int


class LoadedSegment(NamedTuple):
    """Positions [start, end), which a KV connector writes into the request's blocks."""

    start: int
    end: int


class CachedSegment(NamedTuple):
    """Positions [start, end), which an earlier request computed. They are copied from the prefix cache."""

    start: int
    end: int


class KeptSegment(NamedTuple):
    """Positions [start, end), which an earlier pass of the same request has left in its blocks."""

    start: int
    end: int


Segment = SplicedSegment | LoadedSegment | CachedSegment | KeptSegment


def spliced_segments(
    spans: Sequence[Marked], gaps: Sequence[Interval], num_prompt_tokens: int, num_anchor_tokens: int
) -> list[SplicedSegment]:
    """The spans less their gaps.

    The prompt's first token is always computed because every later token attends to it strongly, and its
    last because the first answer token is sampled from it.
    """
    return [
        SplicedSegment(start, end, number, num_anchor_tokens + len(span.head) + start - span.start)
        for number, span in enumerate(spans)
        for start, end in subtract(max(span.start, 1), min(span.end, num_prompt_tokens - 1), gaps)
    ]


def without(segments: Sequence[SplicedSegment], gaps: Sequence[Interval]) -> list[SplicedSegment]:
    return [
        SplicedSegment(start, end, whole.span, whole.offset + start - whole.start)
        for whole in segments
        for start, end in subtract(whole.start, whole.end, gaps)
    ]


def places(parts: Sequence[Segment | Marked]) -> list[Interval]:
    return [(one.start, one.end) for one in parts]
