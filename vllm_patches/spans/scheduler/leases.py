"""Which sources a request keeps from being evicted."""

from vllm_patches.spans.planning.segments import SplicedSegment
from vllm_patches.spans.scheduler.request_state import RequestState
from vllm_patches.spans.store.pool import Pool
from vllm_patches.spans.store.sources import Sources


def lease_ahead(state: RequestState, position: int, sources: Sources, pool: Pool) -> None:
    """Lease the next source, and the ones after it as long as the rest of the prompt would still fit."""
    plan, size = state.plan, pool.block_size
    num_held = -(-position // size) if state.request.is_running else 0
    own = {one for source in state.leases.values() for one in source.with_anchor()}
    num_needed = pool.num_groups * (-(-plan.num_prompt_tokens // size) - num_held)
    num_needed += sum(source.num_missing_blocks for source in own)
    first = next(reversed(state.leases)) + 1 if state.leases else plan.next_segment(position)
    for index in range(first, len(plan.segments)):
        segment = plan.segments[index]
        if not isinstance(segment, SplicedSegment):
            continue
        source = sources.lease(plan.documents[segment.span])
        num_needed += sum(one.num_missing_blocks for one in source.with_anchor() if one not in own)
        if state.leases and num_needed > pool.num_free_blocks:
            sources.release(source)
            return
        own.update(source.with_anchor())
        state.leases[index] = source


def release(state: RequestState, sources: Sources, up_to: int | None = None) -> None:
    """Release the sources of the segments that end at or before a position, or of all segments."""
    for index in list(state.leases):
        if up_to is not None and state.plan.segments[index].end > up_to:
            return
        sources.release(state.leases.pop(index))
