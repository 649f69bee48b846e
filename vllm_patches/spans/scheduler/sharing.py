"""The scheduler's side of requests that read their sources' blocks in place. See `planning/sharing.py`.

In vLLM's own table for such a request, the null block stands wherever a block is shared. So vLLM neither
allocates, publishes nor frees one, and a prefix hit ends before the first. Only the tables that the workers
are sent have the sources' blocks, which leases keep in place until the request ends or is preempted.
"""

from collections.abc import Iterable
from dataclasses import replace

from vllm_patches.core.log import logger
from vllm_patches.spans.planning import sharing
from vllm_patches.spans.planning.plan import Plan
from vllm_patches.spans.planning.progress import Phase
from vllm_patches.spans.planning.segments import SplicedSegment
from vllm_patches.spans.planning.step import Blocks, SharedBlocks
from vllm_patches.spans.scheduler import leases
from vllm_patches.spans.scheduler.interfaces import Request
from vllm_patches.spans.scheduler.request_state import RequestState
from vllm_patches.spans.store.pool import Pool
from vllm_patches.spans.store.sources import Sources


def _fits(plan: Plan, num_tokens: int, pool: Pool) -> bool:
    """Whether an otherwise empty pool holds all the request's sources, and its own blocks at this length."""
    num_own = _num_blocks(num_tokens, pool) - sharing.least_shared_blocks(plan, pool.block_size)
    return num_own + leases.num_source_blocks(plan, pool) <= pool.num_usable_blocks


def tables_for_workers(state: RequestState, end: int, block_size: int) -> tuple[Blocks, list[SharedBlocks]]:
    """With the blocks of the segments up to `end`. No row reads further."""
    (table,), shared = state.request.block_ids(), []
    for segment in state.plan.spliced:
        blocks, first_source_block, _ = sharing.place(segment, block_size)
        if segment.end <= end and blocks.num_blocks:
            source = state.shared_sources[segment.span]
            own = source.tables[0][first_source_block - source.first_block :][: blocks.num_blocks]
            table[blocks.first : blocks.indices.stop] = [block.block_id for block in own]
            shared.append(blocks)
    return (table,), shared


class SharingRule:
    """Which arriving requests share."""

    def __init__(self, pool: Pool, max_model_len: int) -> None:
        self._pool, self._max_model_len = pool, max_model_len
        self._has_logged = False

    def apply(self, plan: Plan, request: Request) -> Plan:
        if not request.media:
            return replace(plan, is_shared=sharing.num_shared_blocks(plan, self._pool.block_size) > 0)
        # Under M-RoPE, only the workers know how far an image moves the spans after it.
        if not self._has_logged:
            self._has_logged = True
            _log_copying(request, "it has images or videos")
        return plan

    def fits_to_the_end(self, plan: Plan, request: Request) -> bool:
        longest = min(request.num_prompt_tokens + request.max_tokens, self._max_model_len)
        return plan.is_shared and _fits(plan, longest, self._pool)


class Sharing:
    """An engine that shares has one KV cache group."""

    def __init__(self, pool: Pool, sources: Sources) -> None:
        self._pool, self._sources = pool, sources
        self._has_logged = False

    def gives_up(self, state: RequestState) -> bool:
        """Turns a waiting request to copying if it has outgrown the pool. That needs one source at a time."""
        if _fits(state.plan, state.request.num_tokens, self._pool):
            return False
        if not self._has_logged:
            self._has_logged = True
            _log_copying(state.request, "the KV cache cannot hold them all beside its own blocks")
        state.set_plan(replace(state.plan, is_shared=False))
        return True

    def num_missing_blocks(self, state: RequestState, num_computed_tokens: int, end: int) -> int:
        """What `lay_out` will take from the pool, beyond what vLLM allocates.

        vLLM gives a starting request its prefix hit and one block. A running one has room for its prompt, but
        shares fewer blocks once its gaps are chosen.
        """
        pool, request = self._pool, state.request
        num_shared = sharing.num_shared_blocks(state.plan, pool.block_size)
        if request.is_running:
            return max(request.block_ids()[0].count(0) - num_shared, 0)
        return _num_blocks(end, pool) - num_shared - _num_blocks(num_computed_tokens + 1, pool)

    def num_blocks_for_repairs(self, states: Iterable[RequestState]) -> int:
        """The most that these requests may yet need for their gaps."""
        size = self._pool.block_size
        plans = (state.plan for state in states if state.plan.is_shared and state.plan.probe)
        return sum(
            sharing.num_shared_blocks(plan, size) - sharing.least_shared_blocks(plan, size) for plan in plans
        )

    def lay_out(self, state: RequestState, end: int) -> None:
        """vLLM has accepted a step that reaches `end`."""
        plan = state.plan
        num_blocks = _num_blocks(max(end, plan.num_prompt_tokens), self._pool)
        state.request.keep_own_blocks(num_blocks, sharing.shared_indices(plan, self._pool.block_size))
        for segment in map(plan.segments.__getitem__, state.leases):
            if isinstance(segment, SplicedSegment) and segment.span not in state.shared_sources:
                state.shared_sources[segment.span] = self._sources.lease(plan.documents[segment.span])

    def release_unshared(self, state: RequestState) -> None:
        """Past its last segment, a request needs only the sources of which it shares a block."""
        size = self._pool.block_size
        read = {one.span for one in state.plan.spliced if sharing.place(one, size).shared.num_blocks}
        for span in [span for span in state.shared_sources if span not in read]:
            self._sources.release(state.shared_sources.pop(span))

    def release_unread(self, state: RequestState) -> None:
        """Those of the segments that the request has yet to reach. `lay_out` leases them again."""
        if state.phase in (Phase.PREFILLING, Phase.PROBING):
            position = state.num_probed_tokens if state.plan.probe else state.request.num_computed_tokens
            read = {one.span for one in state.plan.spliced if one.end <= position}
            for span in state.shared_sources.keys() - read:
                self._sources.release(state.shared_sources.pop(span))

    def release(self, state: RequestState) -> None:
        for span in list(state.shared_sources):
            self._sources.release(state.shared_sources.pop(span))


def _log_copying(request: Request, reason: str) -> None:
    text = "span_cache: request %s copies its spans, since %s; later ones are not logged"
    logger.warning(text, request.request_id, reason)


def _num_blocks(num_tokens: int, pool: Pool) -> int:
    return -(-(num_tokens + pool.drafting.num_lookahead_tokens) // pool.block_size)
