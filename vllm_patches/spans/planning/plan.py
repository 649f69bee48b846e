"""A request's plan: which of its tokens are spliced or loaded. All the others are computed."""

import bisect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from vllm_patches.spans.planning.intervals import Interval, clip, subtract
from vllm_patches.spans.planning.keys import Document
from vllm_patches.spans.planning.repair import Probe
from vllm_patches.spans.planning.segments import CachedSegment, LoadedSegment, Segment, SplicedSegment


@dataclass(frozen=True)
class Plan:
    """
    segments: in the order of the prompt, without overlap.
    spans: the marked spans. What no segment covers of them is a gap.
    documents: what the source of each spliced span holds, by the span's number.
    holes: what a KV connector reports missing from its load, which ends at `load_end`.
    probe: set while the gaps are yet to be chosen. `prompt_key` is then a hash of all that they depend on.
    tenant: stands for the salt and the LoRA adapter.
    num_exact_blocks: how many of the first blocks keep vLLM's own hashes.
    num_hash_lookahead_tokens: how many tokens after each block its hash covers.
    is_shared: the request reads its sources' whole blocks in place, and copies only the rest.
    is_marked: the request has asked for its spans.
    may_copy: the pool must have room for a copy of all that is spliced.
    """

    num_prompt_tokens: int
    segments: Sequence[Segment] = ()
    spans: Sequence[Interval] = ()
    documents: Mapping[int, Document] = field(default_factory=dict)
    holes: Sequence[Interval] = ()
    load_end: int = 0
    probe: Probe | None = None
    prompt_key: bytes = b""
    tenant: bytes = b""
    num_exact_blocks: int = 0
    num_hash_lookahead_tokens: int = 0
    is_shared: bool = False
    is_marked: bool = True
    may_copy: bool = True

    @property
    def is_approximate(self) -> bool:
        """Whether the request's KV will differ from what stock vLLM computes."""
        return bool(self.documents)

    def with_gaps(self, gaps: Sequence[Interval]) -> "Plan":
        """The final plan of a request that has been probed."""
        segments = [
            SplicedSegment(start, end, whole.span, whole.offset + start - whole.start)
            for whole in self.spliced
            for start, end in subtract(whole.start, whole.end, gaps)
        ]
        return replace(self, segments=segments, probe=None)

    def with_cached(self, cached: Sequence[CachedSegment]) -> "Plan":
        """These take the place of any cached segments that it had."""
        others = (segment for segment in self.segments if not isinstance(segment, CachedSegment))
        return replace(self, segments=sorted([*others, *cached]))

    @property
    def cached(self) -> list[Interval]:
        return [(one.start, one.end) for one in self.segments if isinstance(one, CachedSegment)]

    @property
    def spliced(self) -> list[SplicedSegment]:
        return [segment for segment in self.segments if isinstance(segment, SplicedSegment)]

    def next_segment(self, position: int) -> int:
        """The index of the first segment that ends after `position`, or the number of segments."""
        return bisect.bisect_right(self.segments, position, key=lambda segment: segment.end)

    def spliced_after(self, position: int) -> list[Interval]:
        return clip([(one.start, one.end) for one in self.spliced], position, self.num_prompt_tokens)

    def describe(self, prefix_hit: int) -> str:
        def show(parts: Iterable[Interval]) -> str:
            return " ".join(f"{start}-{end}" for start, end in parts) or "none"

        spliced = self.spliced_after(prefix_hit)
        recomputed = subtract(prefix_hit, self.num_prompt_tokens, sorted(spliced + self.cached))
        cached = f", cached {show(self.cached)}" if self.cached else ""
        return f"prefix hit {prefix_hit}, spliced {show(spliced)}{cached}, recomputed {show(recomputed)}"


def plan_load(num_prompt_tokens: int, num_tokens: int, holes: Sequence[Interval], load_end: int) -> Plan:
    """For a connector's load with holes. What it loads before the first hole is vLLM's business."""
    loaded = subtract(holes[0][0], min(load_end, num_tokens - 1), holes)
    segments = [LoadedSegment(start, end) for start, end in loaded]
    return Plan(num_prompt_tokens, segments, holes=holes, load_end=load_end)
