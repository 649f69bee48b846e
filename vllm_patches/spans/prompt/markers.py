"""The keys of `extra_args` that say where a prompt's spans are."""

import bisect
import itertools
import numbers
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

MAX_SPANS = 4096
STARTS, CROSS_STARTS, GAP_LENGTH = "span_starts", "cross_span_starts", "gap_length"
# Set by the chat front end alone: each span's `head` and `tail`, and why marked parts could not be placed.
EDGES, FALLBACK = "_span_edges", "_span_fallback"
KEYS = frozenset((STARTS, CROSS_STARTS, GAP_LENGTH, EDGES, FALLBACK))


@dataclass(frozen=True)
class Marked:
    """A span of the prompt. Its document is `head + prompt[start:end] + tail`.

    The edges are tokens that the document has alone, and that merged with their neighbours in this prompt.
    """

    start: int
    end: int
    head: Sequence[int] = ()
    tail: Sequence[int] = ()


@dataclass(frozen=True)
class Markers:
    spans: list[Marked] = field(default_factory=list)
    gap_length: int | None = None
    fallback: str = ""


def read(extra_args: Mapping[str, Any], prompt_length: int) -> Markers:
    """Raises a ValueError that names the key."""
    starts = _indices(extra_args, STARTS, prompt_length - 1, prompt_length)
    limits = sorted(
        {*starts, *_indices(extra_args, CROSS_STARTS, prompt_length, prompt_length), prompt_length}
    )
    edges = extra_args.get(EDGES) or [((), ())] * len(starts)
    spans = [
        Marked(start, limits[bisect.bisect_right(limits, start)], head, tail)
        for start, (head, tail) in zip(starts, edges, strict=True)
    ]
    gap_length = extra_args.get(GAP_LENGTH)
    if gap_length is not None:
        if not is_integer(gap_length) or gap_length < 0:
            raise ValueError(
                f"{GAP_LENGTH} must be a whole number, 0 or more, not {reprlib.repr(gap_length)}"
            )
        gap_length = min(int(gap_length), prompt_length)
    return Markers(spans, gap_length, extra_args.get(FALLBACK, ""))


def write(markers: Markers) -> dict[str, Any]:
    """The inverse of `read`, in plain types."""
    spans = markers.spans
    starts = [span.start for span in spans]
    keys: dict[str, Any] = {}
    if spans:
        keys = {STARTS: starts, CROSS_STARTS: sorted({span.end for span in spans}.difference(starts))}
    if any(span.head or span.tail for span in spans):
        keys[EDGES] = [(list(span.head), list(span.tail)) for span in spans]
    if markers.gap_length is not None:
        keys[GAP_LENGTH] = markers.gap_length
    if markers.fallback:
        keys[FALLBACK] = markers.fallback
    return keys


def is_integer(value: Any) -> bool:
    return type(value) is int or (isinstance(value, numbers.Integral) and not isinstance(value, bool))


def _indices(extra_args: Mapping[str, Any], key: str, largest: int, prompt_length: int) -> list[int]:
    given = extra_args.get(key)
    if given is None:
        return []
    values = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(values, list | tuple | range):
        raise ValueError(f"{key} must be a list of token indices, not {reprlib.repr(given)}")
    if len(values) > MAX_SPANS:
        raise ValueError(f"{key} has {len(values)} entries; a request may have {MAX_SPANS} spans at most")
    for value in values:
        if not is_integer(value):
            raise ValueError(f"{key} must hold integers, not {reprlib.repr(value)}")
        if not 0 <= value <= largest:
            raise ValueError(f"{key} has {reprlib.repr(value)}, outside the prompt's {prompt_length} tokens")
    for before, after in itertools.pairwise(values):
        if after <= before:
            raise ValueError(f"{key} must be increasing, but {after} follows {before}")
    return [int(value) for value in values]
