"""Wrappers around vLLM's block pool, which make it evict expendable blocks first. See `store/eviction.py`."""

from collections.abc import Callable, Iterable
from typing import Any

from vllm_patches.spans.store.eviction import ExpendableBlocks
from vllm_patches.spans.store.pool import Block
from vllm_patches.spans.vllm_hooks.interfaces import BlockPool

Original = Callable[..., Any]


def attach(pool: BlockPool) -> None:
    vars(pool)["span_expendable"] = ExpendableBlocks()


def free_blocks(
    original: Original, self: BlockPool, ordered_blocks: Iterable[Block], *args: Any, **kwargs: Any
) -> None:
    blocks = list(ordered_blocks)
    original(self, blocks, *args, **kwargs)
    if (expendable := getattr(self, "span_expendable", None)) is not None:
        expendable.add(blocks)


def get_new_blocks(original: Original, self: BlockPool, num_blocks: int, *args: Any, **kwargs: Any) -> Any:
    expendable = getattr(self, "span_expendable", None)
    if expendable and (emptied := expendable.pop_oldest(num_blocks - _count_empty(self, num_blocks))):
        # Freed without a hash, a block goes to the front of the queue.
        self.touch(emptied)
        self.evict_blocks({block.block_id for block in emptied})
        self.free_blocks(emptied)
    blocks = original(self, num_blocks, *args, **kwargs)
    if inventory := getattr(self, "span_inventory", None):
        inventory.handed_out(blocks)
    for allocated in getattr(self, "span_allocations", ()):
        allocated.update(block.block_id for block in blocks)
    return blocks


def _count_empty(pool: BlockPool, at_most: int) -> int:
    """How many of the blocks that vLLM would take next hold nothing."""
    block = pool.free_block_queue.fake_free_list_head
    at_most = min(at_most, pool.get_num_free_blocks())
    for count in range(at_most):
        block = block.next_free_block
        if block.block_hash is not None:
            return count
    return at_most
