"""Makes vLLM's block pool evict expendable blocks first."""

from collections.abc import Iterable
from typing import Any, cast

from vllm_patches.spans.features.eviction.expendable import ExpendableBlocks
from vllm_patches.spans.features.eviction.interfaces import QueueingPool
from vllm_patches.spans.hooks.engine.listener import Listener
from vllm_patches.spans.interfaces import Block, Original, require_attributes


class Eviction(Listener):
    def start(self) -> None:
        self._pool, self._expendable = self.scheduler.kv_cache_manager.block_pool, ExpendableBlocks()
        require_attributes((QueueingPool, self._pool))
        self.wrap(self._pool, "free_blocks", self._free_blocks)
        self.wrap(self._pool, "get_new_blocks", self._get_new_blocks)

    def _free_blocks(
        self, original: Original, ordered_blocks: Iterable[Block], *args: Any, **kwargs: Any
    ) -> None:
        blocks = list(ordered_blocks)
        original(blocks, *args, **kwargs)
        self._expendable.add(blocks)

    def _get_new_blocks(self, original: Original, num_blocks: int, *args: Any, **kwargs: Any) -> Any:
        if self._expendable and (
            oldest := self._expendable.pop_oldest(num_blocks - self._count_empty(num_blocks))
        ):
            self.cache.cached_blocks.drop_blocks([block.block_id for block in oldest])
        return original(num_blocks, *args, **kwargs)

    def _count_empty(self, at_most: int) -> int:
        """How many of the blocks that vLLM would take next hold nothing."""
        block = cast(QueueingPool, self._pool).free_block_queue.fake_free_list_head
        at_most = min(at_most, self._pool.get_num_free_blocks())
        for count in range(at_most):
            block = block.next_free_block
            if block.block_hash is not None:
                return count
        return at_most
