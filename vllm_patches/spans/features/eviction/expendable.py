"""Blocks that are emptied before vLLM comes to any other cached block."""

from collections import OrderedDict

from vllm_patches.spans.interfaces import Block
from vllm_patches.spans.planning.keys import is_expendable_hash


def is_copy(block: Block) -> bool:
    """Whether it is free, and holds nothing but spliced KV."""
    return block.ref_cnt == 0 and block.block_hash is not None and is_expendable_hash(block.block_hash)


class ExpendableBlocks:
    """In the order in which they were added.

    An entry may be out of date, since its block can be hit or reused at any time. That is found out late.
    """

    def __init__(self) -> None:
        self._blocks: OrderedDict[int, tuple[Block, bytes | None]] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._blocks)

    def update(self, block: Block, is_expendable: bool) -> None:
        self._blocks.pop(block.block_id, None)
        if is_expendable:
            self._blocks[block.block_id] = (block, block.block_hash)

    def pop_oldest(self, count: int) -> list[Block]:
        found: list[Block] = []
        while self._blocks and len(found) < count:
            _, (block, block_hash) = self._blocks.popitem(last=False)
            if block.ref_cnt == 0 and block_hash is not None and block.block_hash == block_hash:
                found.append(block)
        return found
