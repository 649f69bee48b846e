"""Chat parts that were marked for their length alone, beside the spans that discovery finds.

Such a part may be one document, or several that were joined with a question. The second kind never comes
again as a whole. So a part that is new gives way to the known text in it, and one that has been a span
before stays one.
"""

from array import array
from collections.abc import Sequence

from cachetools import LRUCache

from vllm_patches.spans.planning.costs import MIN_SPLICED_TOKENS
from vllm_patches.spans.planning.intervals import count_tokens, subtract
from vllm_patches.spans.prompt.markers import MAX_SPANS, Marked

_MAX_REMEMBERED = 1 << 14


class LongParts:
    def __init__(self) -> None:
        # By hash. A collision costs some reuse, and never changes what a span holds.
        self._kept: LRUCache[int, None] = LRUCache(_MAX_REMEMBERED)

    def merge(
        self, tenant: bytes, tokens: Sequence[int], parts: Sequence[Marked], found: Sequence[Marked]
    ) -> list[Marked]:
        """Both lists are in order, and so is the result, in which no two spans overlap."""
        known = [(span.start, span.end) for span in found]
        kept = []
        for part in parts:
            key = hash(
                (tenant, array("i", [*part.head, *tokens[part.start : part.end], *part.tail]).tobytes())
            )
            if key in self._kept or _num_tokens_within(part, known) < MIN_SPLICED_TOKENS:
                self._kept[key] = None
                kept.append(part)
        taken = [(part.start, part.end) for part in kept]
        others = [span for span in found if not _num_tokens_within(span, taken)]
        return sorted([*kept, *others], key=lambda span: span.start)[:MAX_SPANS]


def _num_tokens_within(span: Marked, intervals: Sequence[tuple[int, int]]) -> int:
    return span.end - span.start - count_tokens(list(subtract(span.start, span.end, intervals)))
