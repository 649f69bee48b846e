"""The keys of `extra_args` that say where a prompt's spans are."""

import bisect
import itertools
import numbers
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeGuard, cast

from vllm_patches.spans.fallbacks import FallbackReason

MAX_SPANS = 4096
STARTS, CROSS_STARTS, GAP_LENGTH = "span_starts", "cross_span_starts", "gap_length"
SWITCH = "span_cache"
PUBLIC_KEYS = (STARTS, CROSS_STARTS, GAP_LENGTH, SWITCH)
# Set by the front end, never by a client: each span's `head` and `tail`, why the request runs exactly, and
# whether its spans were marked for their length alone.
EDGES, FALLBACK, AUTOMATIC = "_span_edges", "_span_fallback", "_span_automatic"
KEYS = frozenset((*PUBLIC_KEYS, EDGES, FALLBACK, AUTOMATIC))


@dataclass(frozen=True)
class Marked:
    """A span of the prompt. Its document is `head + prompt[start:end] + tail`.

    A document tokenised alone may start with `The`, where this prompt has ` The`, merged with the space
    before it. The span then starts a token later, and `head` holds `The`, so that the document is stored
    under the same tokens whatever surrounds it. `tail` is the same at the other end.
    """

    start: int
    end: int
    head: Sequence[int] = ()
    tail: Sequence[int] = ()


@dataclass(frozen=True)
class Markers:
    spans: list[Marked] = field(default_factory=list)
    gap_length: int | None = None
    fallback: FallbackReason | None = None
    are_automatic: bool = False


def read(extra_args: Mapping[str, object], prompt_length: int) -> Markers:
    """Raises a ValueError that names the key. A request that turns the span cache off has no markers."""
    if is_turned_off(extra_args):
        return Markers()
    starts = _indices(extra_args, STARTS, prompt_length - 1, prompt_length)
    cross_starts = _indices(extra_args, CROSS_STARTS, prompt_length, prompt_length)
    boundaries = sorted({*starts, *cross_starts, prompt_length})
    edges = cast("list[tuple[Sequence[int], Sequence[int]]] | None", extra_args.get(EDGES))
    spans = [
        Marked(start, boundaries[bisect.bisect_right(boundaries, start)], head, tail)
        for start, (head, tail) in zip(starts, edges or [((), ())] * len(starts), strict=True)
    ]
    are_automatic = bool(extra_args.get(AUTOMATIC))
    return Markers(spans, _gap_length(extra_args, prompt_length), _fallback(extra_args), are_automatic)


def is_turned_off(extra_args: Mapping[str, object]) -> bool:
    """0 and 1 count too, because vLLM's server turns the booleans in `vllm_xargs` into integers."""
    value = extra_args.get(SWITCH)
    if value is None:
        return False
    if not isinstance(value, numbers.Integral) or value not in (0, 1):
        raise ValueError(f"{SWITCH} must be true, false, 1 or 0, not {reprlib.repr(value)}")
    return not value


def write(markers: Markers) -> dict[str, object]:
    """The inverse of `read`, in plain types."""
    spans = markers.spans
    starts = [span.start for span in spans]
    keys: dict[str, object] = {}
    if spans:
        keys = {STARTS: starts, CROSS_STARTS: sorted({span.end for span in spans}.difference(starts))}
    if any(span.head or span.tail for span in spans):
        keys[EDGES] = [(list(span.head), list(span.tail)) for span in spans]
    if markers.gap_length is not None:
        keys[GAP_LENGTH] = markers.gap_length
    if markers.fallback:
        keys[FALLBACK] = markers.fallback.label
    if markers.are_automatic:
        keys[AUTOMATIC] = True
    return keys


def is_integer(value: object) -> TypeGuard[int]:
    """True for NumPy's integers too, and false for booleans."""
    return type(value) is int or (isinstance(value, numbers.Integral) and not isinstance(value, bool))


def _indices(extra_args: Mapping[str, object], key: str, largest: int, prompt_length: int) -> list[int]:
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
        if value < 0:
            raise ValueError(f"{key} has {reprlib.repr(value)}; token indices start at 0")
        if value > largest:
            raise ValueError(f"{key} has {reprlib.repr(value)}, outside the prompt's {prompt_length} tokens")
    for before, after in itertools.pairwise(values):
        if after <= before:
            raise ValueError(f"{key} must be increasing, but {after} follows {before}")
    return [int(value) for value in values]


def _gap_length(extra_args: Mapping[str, object], prompt_length: int) -> int | None:
    value = extra_args.get(GAP_LENGTH)
    if value is None:
        return None
    if not is_integer(value) or value < 0:
        raise ValueError(f"{GAP_LENGTH} must be a whole number, 0 or more, not {reprlib.repr(value)}")
    return min(int(value), prompt_length)


def _fallback(extra_args: Mapping[str, object]) -> FallbackReason | None:
    label = extra_args.get(FALLBACK)
    if not label:
        return None
    if (reason := FallbackReason.__members__.get(str(label).upper())) is None:
        raise ValueError(f"{FALLBACK} is {reprlib.repr(label)}, which is no reason to run exactly")
    return reason
