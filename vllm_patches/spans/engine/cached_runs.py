"""Runs whose KV is still in the prefix cache, behind copies that have been evicted.

A conversation's first rotate left these blocks, and its copies have since gone:

    | text | gap |  copies  | gap |  copies  | question, answer | new question |
    [ prefix hit ]   gone   [kept ]   gone   [       kept       ]

vLLM's prefix hit ends at the first missing block. From there the spans are spliced again, and what was kept
is copied into the request's blocks too, unrotated. So only the new question is computed.
"""

from vllm_patches.spans.engine.interfaces import Request
from vllm_patches.spans.engine.pool import BlockTables, Pool
from vllm_patches.spans.engine.source import block_ids
from vllm_patches.spans.messages import Copy
from vllm_patches.spans.planning.intervals import subtract
from vllm_patches.spans.planning.plan import Plan
from vllm_patches.spans.planning.segments import CachedSegment


class CachedRuns:
    """Holds the blocks from when it is made until `release` or `discard`.

    It takes only blocks that no request holds. Another request's may be written in this very step, whose
    copies come before its forward pass.
    """

    def __init__(self, request: Request, plan: Plan, prefix_hit: int, pool: Pool, max_blocks: int) -> None:
        self._pool, size = pool, pool.block_size
        self._blocks: dict[int, BlockTables] = {}
        self.segments: list[CachedSegment] = []
        spliced = plan.spliced_after(prefix_hit)
        # As with a prefix hit, the block of the last token is computed.
        limit = (plan.num_prompt_tokens - 1) // size * size
        for start, end in subtract(spliced[0][0], limit, spliced) if spliced else ():
            index = start // size
            while index * size < end and self._take(request, index, max_blocks):
                index += 1
            if index * size > start:
                self.segments.append(CachedSegment(start, min(index * size, end)))

    def _take(self, request: Request, index: int, max_blocks: int) -> bool:
        if index not in self._blocks and (len(self._blocks) + 1) * self._pool.num_groups <= max_blocks:
            tables = self._pool.take_cached([request.block_hash(index)], only_unused=True)
            if tables[0]:
                self._blocks[index] = tables
        return index in self._blocks

    def copy(self, segment: CachedSegment) -> Copy:
        size = self._pool.block_size
        first = segment.start // size
        tables = self._tables(range(first, -(-segment.end // size)))
        offset = segment.start - first * size
        return Copy(
            segment.start, segment.end, offset, block_ids(tables), -first * size, is_from_source=False
        )

    def release(self) -> None:
        self._pool.free(self._tables(list(self._blocks)))

    def discard(self) -> None:
        """For when they have been copied. The request's own blocks then take their place in the cache."""
        self._pool.unpublish(self._tables(list(self._blocks)))
        self.release()

    def _tables(self, indices: range | list[int]) -> BlockTables:
        groups = range(self._pool.num_groups)
        return [[block for index in indices for block in self._blocks[index][group]] for group in groups]
