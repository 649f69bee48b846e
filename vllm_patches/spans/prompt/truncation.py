"""Token indices refer to the prompt as it was sent. Here they follow its text through truncation.

With 60 tokens cut from the left:

    as sent     0 ......... 60 ...... 100 [ span ] 150 ... 160
    as kept                  0 ......  40 [ span ]  90 ... 100
"""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from vllm_patches.spans.fallbacks import FallbackReason
from vllm_patches.spans.prompt import markers
from vllm_patches.spans.prompt.markers import Marked, Markers

Side = Literal["left", "right"]


@dataclass(frozen=True)
class Truncation:
    """A prompt that has reached the limit of `truncate_prompt_tokens`, and may have lost tokens on `side`.

    `count_tokens_as_sent` may have to tokenise the whole text, so it is called only for a request that gives
    indices. It returns None where the number is not needed to place them, and would be dear to find.
    """

    side: Side
    num_kept_tokens: int
    count_tokens_as_sent: Callable[[], int | None]


def read_markers(extra_args: Mapping[str, object], truncation: Truncation) -> Markers:
    """Like `markers.read`, with the spans as they lie in the truncated prompt. A span may lose a part."""
    kept = truncation.num_kept_tokens
    has_indices = any(extra_args.get(key) is not None for key in (markers.STARTS, markers.CROSS_STARTS))
    sent = truncation.count_tokens_as_sent() if has_indices else None
    given = markers.read(extra_args, sys.maxsize if sent is None else sent)
    shift = sent - kept if sent is not None and truncation.side == "left" else 0
    moved = (Marked(max(span.start - shift, 0), min(span.end - shift, kept)) for span in given.spans)
    spans = [span for span in moved if span.start < span.end]
    gap_length = None if given.gap_length is None else min(given.gap_length, kept)
    return Markers(spans, gap_length, FallbackReason.PART_NOT_FOUND if given.spans and not spans else None)
