"""The scheduler's side of requests that read their sources' blocks in place. See `layout.py`.

In vLLM's own table for such a request, the null block stands wherever a block is shared. So vLLM neither
allocates, publishes nor frees one, and a prefix hit ends before the first. Only the tables that the workers
are sent have the sources' blocks, which leases keep in place until the request ends or is preempted.
"""

from collections.abc import Container, Iterable
from dataclasses import replace

import numpy as np

from vllm_patches.core.log import logger
from vllm_patches.spans.engine.interfaces import Request
from vllm_patches.spans.engine.placement import Allocation, Placement, tables_to_copy
from vllm_patches.spans.engine.request_state import RequestState
from vllm_patches.spans.engine.source import Source
from vllm_patches.spans.features.sharing import layout
from vllm_patches.spans.hooks.engine.cache import SpanCache
from vllm_patches.spans.messages import Copy, Step
from vllm_patches.spans.planning.plan import Plan
from vllm_patches.spans.planning.progress import Phase
from vllm_patches.spans.planning.segments import SplicedSegment


class Sharing(Placement):
    """Plans that are not shared go on copying. An engine that shares has one KV cache group."""

    def __init__(self, cache: SpanCache) -> None:
        super().__init__(cache.admission.pool)
        self._scheduler, self._sources, self._states = cache.scheduler, cache.planner.sources, cache.states
        self._size = self.pool.block_size
        # For each request, the sources that it reads in place, by the span's number. Each has a lease of its
        # own.
        self._read_by: dict[RequestState, dict[int, Source]] = {}
        self._logged: set[str] = set()

    def planned(self, plan: Plan, request: Request) -> Plan:
        if request.media:
            # Under M-RoPE, only the workers know how far an image moves the spans after it.
            self._log_copying(request, "it has images or videos")
            return plan
        if plan.stages and (plan.unprobed or len(plan.stages) > 1):
            self._log_copying(request, "it is a conversation that is repaired turn by turn")
            return plan
        if not layout.num_shared_blocks(plan, self._size):
            return plan
        plan = replace(plan, is_shared=True)
        # A request that could outgrow the pool while it shares must be able to copy.
        longest = min(request.num_prompt_tokens + request.max_tokens, self._scheduler.max_model_len)
        return replace(plan, may_copy=not self._fits(plan, longest))

    def num_prompt_blocks(self, plan: Plan) -> int:
        return super().num_prompt_blocks(plan) - (
            layout.num_shared_blocks(plan, self._size) if plan.is_shared else 0
        )

    def num_source_blocks(self, plan: Plan) -> int:
        if not plan.is_shared:
            return super().num_source_blocks(plan)
        # Such a request cannot go source by source, so this is the most. Documents that begin alike have
        # blocks in common, but not if they are computed side by side.
        with_anchors = (
            one for document in plan.documents.values() for one in (document, document.anchor) if one
        )
        return sum({one.key: len(one.own_hashes) for one in with_anchors}.values())

    def replans(self, state: RequestState) -> bool:
        """Turns a request to copying if it has outgrown the pool. That needs one source at a time."""
        if not state.plan.is_shared or self._fits(state.plan, state.request.num_tokens):
            return False
        self._log_copying(state.request, "the KV cache cannot hold them all beside its own blocks")
        state.set_plan(replace(state.plan, is_shared=False))
        return True

    def allocation(
        self, state: RequestState, asked: Allocation, num_computed_tokens: int, end: int
    ) -> Allocation:
        """Reserves what `allocated` will take from the pool, beyond what vLLM allocates.

        A running request has room for its prompt, but shares fewer blocks once its gaps are chosen. vLLM
        gives a starting one its prefix hit and one block.
        """
        if not state.plan.is_shared:
            return asked
        num_shared, reserved = layout.num_shared_blocks(state.plan, self._size), asked.reserved_blocks
        if state.request.is_running:
            return asked._replace(
                reserved_blocks=reserved + max(state.request.block_ids()[0].count(0) - num_shared, 0)
            )
        reserved += self._num_blocks(end) - num_shared - self._num_blocks(num_computed_tokens + 1)
        running = (one for one in self._states.values() if one is state or one.request.is_running)
        return Allocation(1, reserved + self._num_blocks_for_repairs(running), True)

    def allocated(self, state: RequestState, end: int) -> None:
        if not (plan := state.plan).is_shared:
            return
        self._keep_own_blocks(
            state.request,
            self._num_blocks(max(end, plan.num_prompt_tokens)),
            layout.shared_indices(plan, self._size),
        )
        read = self._read_by.setdefault(state, {})
        for segment in map(plan.segments.__getitem__, state.leases):
            if isinstance(segment, SplicedSegment) and segment.span not in read:
                read[segment.span] = self._sources.lease(plan.documents[segment.span])

    def copies(self, state: RequestState, segment: SplicedSegment, source: Source, start: int) -> list[Copy]:
        if not state.plan.is_shared:
            return super().copies(state, segment, source, start)
        return layout.place(segment, self._size).copies(tables_to_copy(source), start)

    def copies_for_repair(self, state: RequestState, segment: SplicedSegment) -> list[Copy]:
        """The gaps leave other tokens over at the edges of blocks than the probe had."""
        return (
            self.copies(state, segment, self._read_by[state][segment.span], 0) if state.plan.is_shared else []
        )

    def for_workers(self, state: RequestState, step: Step, end: int) -> Step:
        """With the blocks of the segments up to `end`. No row reads further."""
        if not state.plan.is_shared:
            return step
        (table,), shared = step.block_ids, []
        for segment in state.plan.spliced:
            blocks, first_source_block, _ = layout.place(segment, self._size)
            if segment.end <= end and blocks.num_blocks:
                source = self._read_by[state][segment.span]
                own = source.tables[0][first_source_block - source.first_block :][: blocks.num_blocks]
                table[blocks.first : blocks.indices.stop] = [block.block_id for block in own]
                shared.append(blocks)
        return step._replace(block_ids=(table,), shared=shared)

    def scores_by_position(self, plan: Plan, by_slot: np.ndarray) -> np.ndarray:
        return (
            by_slot[layout.slots_by_position(plan.spliced, len(by_slot), self._size)]
            if plan.is_shared
            else by_slot
        )

    def release_unneeded(self, state: RequestState) -> None:
        """A source that the request has yet to reach is leased again when it does."""
        if not (read := self._read_by.get(state)):
            return
        if state.phase is Phase.ORDINARY:
            needed = {
                one.span for one in state.plan.spliced if layout.place(one, self._size).shared.num_blocks
            }
        elif state.phase in (Phase.PREFILLING, Phase.PROBING):
            position = state.num_walked_tokens if state.plan.probe else state.request.num_computed_tokens
            needed = {one.span for one in state.plan.spliced if one.end <= position}
        else:
            return
        for span in [span for span in read if span not in needed]:
            self._sources.release(read.pop(span))

    def release(self, state: RequestState) -> None:
        for source in self._read_by.pop(state, {}).values():
            self._sources.release(source)

    def _keep_own_blocks(self, request: Request, num_blocks: int, shared: Container[int]) -> None:
        """Gives it a table of at least `num_blocks`, with the null block at just the `shared` places."""
        pool, manager = self.pool, self._scheduler.kv_cache_manager
        (table,) = request.block_tables()
        null_block = manager.block_pool.blocks[0]
        table += [null_block] * (num_blocks - len(table))
        # The places that have a block and need none, or the other way round.
        wrong = [index for index, block in enumerate(table) if (block is null_block) != (index in shared)]
        spare = [table[index] for index in wrong if index in shared]
        pool.extend([spare], max(len(wrong) - len(spare), len(spare)))
        for index in wrong:
            table[index] = null_block if index in shared else spare.pop()
        pool.free([spare])

    def _fits(self, plan: Plan, num_tokens: int) -> bool:
        """Whether an otherwise empty pool holds all the request's sources, and its own blocks at this
        length."""
        num_own = self._num_blocks(num_tokens) - layout.least_shared_blocks(plan, self._size)
        return num_own + self.num_source_blocks(plan) <= self.pool.num_usable_blocks

    def _num_blocks_for_repairs(self, states: Iterable[RequestState]) -> int:
        """The most that these requests may yet need for their gaps."""
        plans = (state.plan for state in states if state.plan.is_shared and state.plan.probe)
        return sum(
            layout.num_shared_blocks(one, self._size) - layout.least_shared_blocks(one, self._size)
            for one in plans
        )

    def _num_blocks(self, num_tokens: int) -> int:
        return -(-(num_tokens + self.pool.drafting.num_lookahead_tokens) // self._size)

    def _log_copying(self, request: Request, reason: str) -> None:
        if reason not in self._logged:
            self._logged.add(reason)
            text = "span_cache: request %s copies its spans, since %s; later ones are not logged"
            logger.warning(text, request.request_id, reason)
