"""Which blocks a request keeps from being evicted: those of its sources, and of its cached runs."""

from vllm_patches.spans.engine.cached_runs import CachedRuns
from vllm_patches.spans.engine.placement import Placement
from vllm_patches.spans.engine.request_state import RequestState
from vllm_patches.spans.engine.source import Source
from vllm_patches.spans.engine.sources import Sources
from vllm_patches.spans.planning.plan import Plan
from vllm_patches.spans.planning.segments import SplicedSegment


def take_cached_runs(state: RequestState, prefix_hit: int, placement: Placement) -> None:
    """For a request that is about to start. It takes no more than leaves room for all its sources."""
    pool = placement.pool
    spare = pool.num_usable_blocks - _num_blocks_with_all_sources(state.plan, placement)
    found = CachedRuns(state.request, state.plan, prefix_hit, pool, spare)
    if found.segments:
        state.cached_runs, state.plan = found, state.plan.with_cached(found.segments)


def lease_ahead(
    state: RequestState, position: int, sources: Sources, placement: Placement, headroom: int
) -> None:
    """Lease the next source, and the ones after it as long as they leave `headroom` blocks free.

    A request that is about to start leases them all, and so waits until they all fit. But if that takes more
    than half the pool, the engine would have to drain first, so such a request goes source by source,
    unless it reads their blocks in place. So does a conversation that has lost some of its copies: the pool
    is full, and the room for all their sources would cost the next conversation more than this one lost.
    """
    plan, is_running, pool = state.plan, state.request.is_running, placement.pool
    takes_all = not is_running and 2 * _num_blocks_with_all_sources(plan, placement) <= pool.num_usable_blocks
    takes_all |= plan.is_shared
    is_refill = len(plan.stages) > 1 and bool(plan.cached) and not plan.is_shared
    own = leased_by(state)
    # A running request has had its prompt's blocks since it started.
    num_needed = headroom + (0 if is_running else placement.num_prompt_blocks(plan))
    num_needed += sum(source.num_missing_blocks for source in own)
    first = next(reversed(state.leases)) + 1 if state.leases else plan.next_segment(position)
    for index in range(first, len(plan.segments)):
        segment = plan.segments[index]
        if not isinstance(segment, SplicedSegment):
            continue
        source = sources.lease(plan.documents[segment.span])
        num_needed += sum(one.num_missing_blocks for one in source.with_anchor() if one not in own)
        is_second_missing = not source.ready and source not in own and any(not one.ready for one in own)
        has_no_room = not takes_all and num_needed > pool.num_free_blocks
        if state.leases and (has_no_room or (is_refill and is_second_missing)):
            sources.release(source)
            return
        own.update(dict.fromkeys(source.with_anchor()))
        state.leases[index] = source


def leased_by(state: RequestState) -> dict[Source, None]:
    """An ordered set, with the sources of anchors."""
    return dict.fromkeys(one for source in state.leases.values() for one in source.with_anchor())


def release_passed(state: RequestState, sources: Sources, position: int) -> None:
    """Release what only the segments that end at or before `position` needed."""
    for index in list(state.leases):
        if state.plan.segments[index].end > position:
            break
        sources.release(state.leases.pop(index))
    if state.cached_runs and state.cached_runs.segments[-1].end <= position:
        state.cached_runs.discard()
        state.cached_runs = None


def release(state: RequestState, sources: Sources) -> None:
    """Release everything. The request will look for cached runs again if it starts again."""
    for index in list(state.leases):
        sources.release(state.leases.pop(index))
    if state.cached_runs:
        state.cached_runs.release()
        state.cached_runs = None
    if state.plan.cached:
        state.plan = state.plan.with_cached([])


def _num_blocks_with_all_sources(plan: Plan, placement: Placement) -> int:
    return placement.num_prompt_blocks(plan) + placement.num_source_blocks(plan)
