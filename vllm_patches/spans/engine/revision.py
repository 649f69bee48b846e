"""Writing again, for a later turn's question, into blocks that are in the prefix cache.

Others may read those blocks or come to hit them, so the request takes copies. Its other blocks stay shared.
"""

from collections.abc import Sequence

from vllm_patches.spans.engine.interfaces import Request
from vllm_patches.spans.engine.pool import BlockTables, Pool
from vllm_patches.spans.engine.source import block_ids
from vllm_patches.spans.messages import Copy


class Revision:
    """Of the request's blocks at `indices`. It holds those that it replaces until they are copied."""

    def __init__(self, request: Request, pool: Pool, indices: Sequence[int]) -> None:
        self._request, self._pool, self._indices = request, pool, indices
        self._has_begun = False
        self._replaced: dict[int, BlockTables] = {}

    @property
    def num_needed_blocks(self) -> int:
        """For those that other requests hold too."""
        return (
            0 if self._has_begun else self._pool.num_groups * sum(map(self._is_held_by_others, self._indices))
        )

    def begin(self, num_spare_blocks: int) -> None:
        """Beyond the needed blocks and these spare ones, it takes the originals out of the prefix cache."""
        if self._has_begun:
            return
        self._has_begun, pool, tables = True, self._pool, self._request.block_tables()
        for index in self._indices:
            originals = [[table[index]] for table in tables]
            if not self._is_held_by_others(index):
                num_spare_blocks -= pool.num_groups
                if num_spare_blocks < 0:
                    pool.unpublish(originals)
                    continue
            new: BlockTables = [[] for _ in tables]
            pool.extend(new, 1)
            for table, (block,) in zip(tables, new, strict=True):
                table[index] = block
            self._replaced[index] = originals

    def take_copies(self) -> list[Copy]:
        """For a step that is settled. Whoever gets the originals next writes them in a later one."""
        size = self._pool.block_size
        copies = [
            Copy(
                index * size, (index + 1) * size, 0, block_ids(originals), -index * size, is_from_source=False
            )
            for index, originals in self._replaced.items()
        ]
        self.release()
        return copies

    def publish(self) -> None:
        """Once a step that writes the last of them is settled."""
        for index in self._indices:
            self._request.publish_block(index)

    def release(self) -> None:
        while self._replaced:
            self._pool.free(self._replaced.popitem()[1])

    def _is_held_by_others(self, index: int) -> bool:
        return any(table[index].ref_cnt > 1 for table in self._request.block_tables())
