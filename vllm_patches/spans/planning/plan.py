"""A request's plan: which of its tokens are spliced or loaded. All the others are computed."""

import bisect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from vllm_patches.spans.planning.intervals import Interval, clip, difference, subtract, union
from vllm_patches.spans.planning.keys import ApproximateHasher, Document, digest_of
from vllm_patches.spans.planning.media import Media
from vllm_patches.spans.planning.repair import Probe
from vllm_patches.spans.planning.segments import (
    CachedSegment,
    KeptSegment,
    LoadedSegment,
    Segment,
    SplicedSegment,
    places,
    without,
)
from vllm_patches.spans.planning.stages import Repair, Stage, revised_blocks

Choices = Mapping[bytes, Sequence[Interval]]


@dataclass(frozen=True)
class Plan:
    """
    segments: in the order of the prompt, without overlap.
    spans: the marked spans. What no segment covers of them is a gap.
    documents: what the source of each spliced span holds, by the span's number.
    holes: what a KV connector reports missing from its load, which ends at `load_end`.
    stages: under a policy that probes. The segments are then those of one pass, which makes the last of the
        `repairs` and probes `stage`, if one is left. `choices` are the gaps so far, by each stage's key.
    kept: text and gaps that the pass reads but cannot compute, since an earlier pass read other KV for them.
    tenant: stands for the salt and the LoRA adapter.
    num_exact_blocks: how many of the first blocks keep vLLM's own hashes.
    num_hash_lookahead_tokens: how many tokens after each block its hash covers.
    is_shared: the request reads its sources' whole blocks in place, and copies only the rest.
    is_marked: the request has asked for its spans.
    may_copy: the pool must have room for a copy of all that is spliced.
    stops: a step that comes to one of these positions ends there, and we lay out all steps up to the last.
    """

    num_prompt_tokens: int
    segments: Sequence[Segment] = ()
    spans: Sequence[Interval] = ()
    documents: Mapping[int, Document] = field(default_factory=dict)
    holes: Sequence[Interval] = ()
    load_end: int = 0
    stages: Sequence[Stage] = ()
    stage: Stage | None = None
    repairs: Sequence[Repair] = ()
    choices: Choices = field(default_factory=dict)
    kept: Sequence[Interval] = ()
    tenant: bytes = b""
    num_exact_blocks: int = 0
    num_hash_lookahead_tokens: int = 0
    is_shared: bool = False
    is_marked: bool = True
    may_copy: bool = True
    stops: Sequence[int] = ()

    @property
    def is_approximate(self) -> bool:
        """Whether the request's KV will differ from what stock vLLM computes."""
        return bool(self.documents)

    @property
    def probe(self) -> Probe | None:
        return self.stage.probe if self.stage else None

    @property
    def unprobed(self) -> list[SplicedSegment]:
        """The segments whose gaps are fixed."""
        return [one for one in self.spliced if not self.stages or one.end <= self.stages[0].start]

    @property
    def earlier_stretches(self) -> list[Interval]:
        return [stretch for repair in self.repairs for stretch in repair.stage.probe.stretches]

    @property
    def unrepaired(self) -> list[Interval]:
        return difference(self.earlier_stretches, union(*(repair.gaps for repair in self.repairs)))

    def with_choices(self, known: Choices, max_repairs: int | None = None) -> "Plan":
        """The furthest pass whose gaps are known, for a request that has no blocks yet."""
        repairs: list[Repair] = []
        unrepaired: list[Interval] = []
        choices, pending = {}, None
        for stage in self.stages:
            if not (stage.segments or unrepaired):
                continue
            if (gaps := known.get(stage.key)) is None or (gaps and len(repairs) == max_repairs):
                pending = stage
                break
            choices[stage.key] = gaps
            if gaps:
                before = repairs[-1].signature if repairs else b""
                repairs.append(Repair(stage, gaps, digest_of([before, stage.key, ascii(gaps)])))
                unrepaired = difference([*unrepaired, *stage.probe.stretches], gaps)
        whole = [segment for repair in repairs for segment in repair.stage.segments]
        spliced, kept = without(whole, union(*choices.values())), []
        for stage, gaps, _ in repairs[-1:]:
            kept = list(
                subtract(self.stages[0].start, stage.end, union(places(spliced), stage.recomputed(gaps)))
            )
        segments = [*self.unprobed, *spliced, *(pending.segments if pending else ())]
        return replace(self, segments=segments, stage=pending, repairs=repairs, choices=choices, kept=kept)

    def with_kept_in_place(self) -> "Plan":
        return replace(self, segments=sorted([*self.spliced, *(KeptSegment(*one) for one in self.kept)]))

    def lacks_kept(self, prefix_hit: int) -> bool:
        """Whether the pass needs KV that neither the prefix hit nor a cached segment has."""
        return bool(difference(clip(self.kept, prefix_hit, self.num_prompt_tokens), self.cached))

    def hasher(self, block_size: int, media: Sequence[Media]) -> ApproximateHasher:
        # A block is named for what was spliced into it when it was first published.
        segments, restarts = self.unprobed, {}
        revisions: dict[int, bytes] = {}
        for stage, gaps, signature in self.repairs:
            segments += without(stage.segments, gaps)
            restarts[stage.start // block_size] = signature
            revisions |= dict.fromkeys(revised_blocks(stage, gaps, block_size), signature)
        # A probe must compute its question, and its blocks will be written again. So it finds none.
        probed = (self.stage.start // block_size, self.stage.key) if self.stage else None
        lookahead = self.num_hash_lookahead_tokens
        return ApproximateHasher(
            segments,
            self.documents,
            block_size,
            self.tenant,
            lookahead,
            media,
            self.is_shared,
            restarts,
            revisions,
            probed,
        )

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
        revised = clip(self.repairs[-1].gaps, 0, prefix_hit) if self.repairs else ()
        cached += f", last revised {show(revised)}" if revised else ""
        return f"prefix hit {prefix_hit}, spliced {show(spliced)}{cached}, recomputed {show(recomputed)}"


def plan_load(num_prompt_tokens: int, num_tokens: int, holes: Sequence[Interval], load_end: int) -> Plan:
    """For a connector's load with holes. What it loads before the first hole is vLLM's business."""
    loaded = subtract(holes[0][0], min(load_end, num_tokens - 1), holes)
    segments = [LoadedSegment(start, end) for start, end in loaded]
    return Plan(num_prompt_tokens, segments, holes=holes, load_end=load_end)
