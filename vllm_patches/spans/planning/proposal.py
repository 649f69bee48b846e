"""What to do for one request in one step, as a pure function of its plan, its progress and the budget.

A prompt with two spans, of which only the first has its source stored:

    position   0      23   55          123  155         200     209
               | text | gap |  spliced  | gap |  spliced  | text |
    step 1     [-- compute -][-- copy --][ run ]                      and compute the second source
    step 2                                     [-- copy --][ run ]    and sample
"""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from vllm_patches.spans.planning.intervals import Interval, count_tokens
from vllm_patches.spans.planning.keys import Document
from vllm_patches.spans.planning.plan import Plan
from vllm_patches.spans.planning.progress import Progress
from vllm_patches.spans.planning.segments import Segment, SplicedSegment


class Budget(NamedTuple):
    """What one request may take of a step. `busy_sources` are the keys of those that others compute in it."""

    num_tokens: int
    num_rows: int
    busy_sources: Container[bytes] = ()


class SourceProgress(Protocol):
    document: Document
    num_computed_tokens: int

    @property
    def ready(self) -> bool: ...

    @property
    def is_being_fetched(self) -> bool:
        """From RAM or disk. Neither it nor its anchor is computed meanwhile."""

    @property
    def waits_for_blocks(self) -> bool:
        """To be loaded into. It gets them only in a step that its request is in."""

    @property
    def anchor(self) -> "SourceProgress | None":
        """The source of the shared first blocks, as long as this one needs it."""


class Walk(NamedTuple):
    """`runs` are computed, a row each, and the segments numbered `passed` lie between them, up to `end`."""

    runs: list[Interval]
    passed: range
    end: int


@dataclass(frozen=True)
class Proposal:
    """
    start: the position that the walk starts from.
    source_ends: how far to compute each source that is still missing, by its key.
    num_tokens: what vLLM is told that the request takes. With 0 the request waits.
    is_last: the last run lies behind every segment, so the request goes on from it as an ordinary one.
    num_final_tokens: vLLM's count after the step. It never falls, and stops short of what is being probed.
    """

    start: int
    walk: Walk
    source_ends: Mapping[bytes, int]
    num_tokens: int
    is_last: bool
    num_final_tokens: int

    @property
    def num_extra_rows(self) -> int:
        """Beyond the one row that vLLM counts for the request."""
        return max(len(self.walk.runs) + len(self.source_ends) - 1, 0)


def propose(
    plan: Plan, progress: Progress, budget: Budget, sources: Mapping[int, SourceProgress]
) -> Proposal:
    """Get as far through the prompt as possible, and spend what is left of the budget on missing sources.

    `sources` has those that the request has leased, by the index of the segment that needs each.
    """
    segments, start = plan.segments, progress.position(plan)

    def is_available(index: int) -> bool:
        segment = segments[index]
        needs_source = isinstance(segment, SplicedSegment) and segment.end > progress.num_placed_tokens
        return not needs_source or (index in sources and sources[index].ready)

    # Admission made sure that a source fits in the pool beside the prompt. A preempted request also has
    # generated tokens to recompute, for which there may be room only once its sources are released.
    limit = plan.num_prompt_tokens if sources else progress.num_tokens
    limit = plan.stage.end if plan.stage else limit
    limit = min([limit, *(stop for stop in plan.stops if stop > start)])
    own = walk(
        segments, plan.next_segment(start), start, limit, budget.num_tokens, budget.num_rows, is_available
    )
    num_tokens = count_tokens(own.runs)
    source_ends: dict[bytes, int] = {}
    missing = (leased for leased in sources.values() if not leased.is_being_fetched)
    for source in (one for leased in missing for one in (leased.anchor, leased) if one):
        if num_tokens == budget.num_tokens or len(own.runs) + len(source_ends) == budget.num_rows:
            break
        key, computed = source.document.key, source.num_computed_tokens
        # Rows write their KV before any attends, so an anchor that this step completes is as good as stored.
        anchor = source.anchor
        if (
            anchor
            and not anchor.ready
            and source_ends.get(anchor.document.key) != len(anchor.document.tokens)
        ):
            continue
        if not source.ready and key not in budget.busy_sources and key not in source_ends:
            source_ends[key] = min(len(source.document.tokens), computed + budget.num_tokens - num_tokens)
            num_tokens += source_ends[key] - computed
    is_last = bool(own.runs) and own.runs[-1][0] >= (segments[-1].end if segments else 0)
    num_final_tokens = min(own.end, plan.stage.start) if plan.stage else own.end
    if plan.stages:
        num_final_tokens = max(num_final_tokens, progress.num_computed_tokens)
    is_last &= plan.stage is None and own.end == num_final_tokens >= max(plan.stops, default=0)
    # vLLM skips a request that takes no tokens, so a step of copies or loads computes one token in vain.
    has_work = own.end > start or any(source.waits_for_blocks for source in sources.values())
    return Proposal(start, own, source_ends, num_tokens or int(has_work), is_last, num_final_tokens)


def walk(
    segments: Sequence[Segment],
    first: int,
    start: int,
    limit: int,
    num_tokens: int,
    num_rows: int,
    is_available: Callable[[int], bool],
) -> Walk:
    """Go from `start` towards `limit`, until tokens or rows run out or a segment's KV is not available.

    `first` is the index of the first segment that ends after `start`.
    """
    runs: list[Interval] = []
    position, index = start, first
    while True:
        goal = min(segments[index].start, limit) if index < len(segments) else limit
        if position < goal and num_tokens and len(runs) < num_rows:
            count = min(goal - position, num_tokens)
            runs.append((position, position + count))
            position, num_tokens = position + count, num_tokens - count
        if position < goal or position >= limit or index == len(segments) or not is_available(index):
            return Walk(runs, range(first, index), position)
        position, index = segments[index].end, index + 1
