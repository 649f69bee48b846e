"""vLLM's prefix cache, looked at and emptied without counting as a use of any block."""

import itertools
from collections.abc import Iterable, Sequence

from vllm_patches.spans import interfaces
from vllm_patches.spans.planning.block_sizes import Lane
from vllm_patches.spans.planning.keys import is_our_hash


class CachedBlocks:
    def __init__(self, pool: interfaces.BlockPool, lanes: Sequence[Lane]) -> None:
        self._pool, self._lanes = pool, lanes

    def find(self, hashes: Sequence[bytes]) -> list[int]:
        """The ids of these hashes' blocks in all KV cache groups. Empty unless all are there."""
        found: list[int] = []
        # From the end, which is evicted first.
        for block_hash, lane in itertools.product(reversed(hashes), self._lanes):
            if (blocks := self._pool.get_cached_block(lane.hash_of(block_hash), [lane.group])) is None:
                return []
            found.append(blocks[0].block_id)
        return found

    def drop_hashes(self, hashes: Iterable[bytes]) -> int:
        """Empties every block with one of these hashes, and returns how many there were."""
        count = 0
        for block_hash, lane in itertools.product(hashes, self._lanes):
            while blocks := self._pool.get_cached_block(lane.hash_of(block_hash), [lane.group]):
                count += self.drop_blocks([blocks[0].block_id])
        return count

    def drop_blocks(self, block_ids: Iterable[int]) -> int:
        """Empties those of the blocks that hold something, and returns how many did."""
        pool = self._pool
        blocks = [pool.blocks[one] for one in block_ids if pool.blocks[one].block_hash is not None]
        # Freed without a hash, a block is the first to be used again.
        pool.touch(blocks)
        pool.evict_blocks({block.block_id for block in blocks})
        pool.free_blocks(blocks)
        return len(blocks)

    def drop_ours(self) -> None:
        """Empties every source, and every block of approximate KV."""
        blocks = self._pool.blocks
        self.drop_blocks([one.block_id for one in blocks if one.block_hash and is_our_hash(one.block_hash)])
