"""Chooses what a full pool loses first.

A span is in the pool twice: as its source, and as a copy among its prompt's blocks. vLLM would evict both by
their age, and so hold half as much. Which is the spare one depends on the traffic:

- Among conversations it is a source that no second prompt has used. So is a block that a later turn has
  replaced, which only a branch of the conversation could hit.
- Otherwise it is the copy, together with whatever was repaired for a first question.
"""

import time
from collections.abc import Iterable, Mapping
from typing import Any, cast

import numpy as np

from vllm_patches.spans.engine.interfaces import Request
from vllm_patches.spans.engine.request_state import RequestState
from vllm_patches.spans.features.eviction.demand import Demand
from vllm_patches.spans.features.eviction.expendable import ExpendableBlocks, is_copy
from vllm_patches.spans.features.eviction.interfaces import QueueingPool
from vllm_patches.spans.hooks.engine.listener import Listener
from vllm_patches.spans.interfaces import Block, Original, SchedulerOutput, require_attributes
from vllm_patches.spans.messages import Step
from vllm_patches.spans.planning.keys import Document, is_expendable_hash, is_our_hash

# A block that has not been used for this long is no live conversation's, and no source gives way to it.
LIVE_SECONDS = 300


class Eviction(Listener):
    def start(self) -> None:
        self._pool = self.scheduler.kv_cache_manager.block_pool
        require_attributes((QueueingPool, self._pool))
        self._demand, self._copies, self._spare = Demand(), ExpendableBlocks(), ExpendableBlocks()
        self._first_questions: set[RequestState] = set()
        # The ids of such a request's blocks, from its end until vLLM frees them.
        self._repaired: set[int] = set()
        self._freed_at = np.zeros(len(self._pool.blocks))
        self.wrap(self._pool, "free_blocks", self._free_blocks)
        self.wrap(self._pool, "get_new_blocks", self._get_new_blocks)

    def admitted(self, state: RequestState) -> None:
        if not self._demand.has_seen_spans:
            # No times were kept until now.
            self._freed_at[:] = time.monotonic()
        if not self._demand.see(state.plan, state.request.prompt_token_ids) and state.plan.stages:
            self._first_questions.add(state)

    def spliced(self, request: Request, document: Document, is_hit: bool) -> None:
        is_read_in_place = self.cache.states[request.request_id].plan.is_shared
        is_spare = not (is_hit or is_read_in_place or self._demand.is_proven(document.key))
        for block_id in self.cache.cached_blocks.find(document.own_hashes) if is_spare or self._spare else ():
            self._spare.update(self._pool.blocks[block_id], is_spare)

    def step_built(self, output: SchedulerOutput, steps: Mapping[str, Step]) -> None:
        copied = (
            copy.block_ids for step in steps.values() for copy in step.copies if not copy.is_from_source
        )
        for block in (self._pool.blocks[one] for tables in copied for table in tables for one in table):
            if not block.ref_cnt:
                self._spare.update(block, is_expendable=True)

    def leaves_blocks(self, state: RequestState, is_preempted: bool) -> None:
        is_for_one_question = state in self._first_questions and not is_preempted
        for block in (block for table in state.request.block_tables() for block in table):
            self._spare.update(block, is_expendable=False)
            if is_for_one_question and block.block_hash and is_our_hash(block.block_hash):
                self._repaired.add(block.block_id)

    def finished(self, state: RequestState) -> None:
        self._first_questions.discard(state)

    def _free_blocks(
        self, original: Original, ordered_blocks: Iterable[Block], *args: Any, **kwargs: Any
    ) -> None:
        blocks = list(ordered_blocks)
        if not self._demand.has_seen_spans:
            return original(blocks, *args, **kwargs)
        # Of one request's blocks the copies go first, since a source alone can bring them back.
        blocks.sort(key=lambda block: not (block.block_hash and is_expendable_hash(block.block_hash)))
        original(blocks, *args, **kwargs)
        ids = [block.block_id for block in blocks]
        self._freed_at[ids] = time.monotonic()
        for block in blocks:
            self._copies.update(block, is_copy(block) or block.block_id in self._repaired)
        self._repaired.difference_update(ids)
        return None

    def _get_new_blocks(self, original: Original, num_blocks: int, *args: Any, **kwargs: Any) -> Any:
        is_conversational = self._demand.favours_conversations
        if expendable := self._spare if is_conversational else self._copies:
            unused_since = time.monotonic() - LIVE_SECONDS if is_conversational else -np.inf
            if oldest := expendable.pop_oldest(num_blocks - self._count_worthless(num_blocks, unused_since)):
                self.cache.cached_blocks.drop_blocks([block.block_id for block in oldest])
        return original(num_blocks, *args, **kwargs)

    def _count_worthless(self, at_most: int, unused_since: float) -> int:
        """How many of the blocks that vLLM would take next hold nothing, or are that old."""
        block = cast(QueueingPool, self._pool).free_block_queue.fake_free_list_head
        at_most = min(at_most, self._pool.get_num_free_blocks())
        for count in range(at_most):
            block = block.next_free_block
            if block.block_hash is not None and self._freed_at[block.block_id] >= unused_since:
                return count
        return at_most
