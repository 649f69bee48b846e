"""The blocks that finished requests leave in the prefix cache, by the documents that went into them."""

from collections.abc import Iterable, Sequence

from vllm_patches.spans.interfaces import Block
from vllm_patches.spans.messages import Blocks
from vllm_patches.spans.planning.plan import Plan


class DerivedBlocks:
    """A request's block depends on each document that begins in it or before it."""

    def __init__(self, block_sizes: Sequence[int]) -> None:
        self._block_sizes = block_sizes
        # By a block's id: where in its request it ends, and where each document begins there, by its key.
        self._blocks: dict[int, tuple[int, dict[bytes, int]]] = {}

    def record(self, plan: Plan, tables: Blocks) -> None:
        starts: dict[bytes, int] = {}
        for span in sorted(plan.documents):
            starts.setdefault(plan.documents[span].key, plan.spans[span][0])
        for table, size in zip(tables, self._block_sizes, strict=True):
            first = min(starts.values()) // size
            for place, block_id in enumerate(table[first:], first):
                # Block 0 stands for those that have left a sliding window.
                if block_id:
                    self._blocks[block_id] = (place + 1) * size, starts

    def handed_out(self, blocks: Iterable[Block]) -> None:
        for block in blocks if self._blocks else ():
            self._blocks.pop(block.block_id, None)

    def take(self, key: bytes) -> list[int]:
        found = [one for one, (end, starts) in self._blocks.items() if starts.get(key, end) < end]
        for block_id in found:
            del self._blocks[block_id]
        return found
