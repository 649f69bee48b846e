"""Evicting by what a block costs to get back.

vLLM reuses empty blocks first, and then cached ones, least recently used first. Two kinds of block are
expendable, and are emptied before vLLM comes to any other cached block:

- One that holds only spliced KV. It costs a splice to get back, where a source costs a forward pass.
- One of a prompt that was repaired for its question. Nothing but the very same prompt can hit it.
"""

from collections import OrderedDict
from collections.abc import Iterable

from vllm_patches.spans.interfaces import Block
from vllm_patches.spans.planning.keys import is_expendable_hash


def is_expendable(block: Block) -> bool:
    return block.ref_cnt == 0 and block.block_hash is not None and is_expendable_hash(block.block_hash)


class ExpendableBlocks:
    """The expendable blocks that no request holds, in the order in which they were freed.

    An entry may be out of date, since a prefix hit can take its block at any time. That is found out late.
    """

    def __init__(self) -> None:
        self._blocks: OrderedDict[int, Block] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._blocks)

    def add(self, freed: Iterable[Block]) -> None:
        for block in filter(is_expendable, freed):
            self._blocks[block.block_id] = block
            self._blocks.move_to_end(block.block_id)

    def pop_oldest(self, count: int) -> list[Block]:
        found: list[Block] = []
        while self._blocks and len(found) < count:
            _, block = self._blocks.popitem(last=False)
            if is_expendable(block):
                found.append(block)
        return found
