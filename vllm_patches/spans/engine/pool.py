"""What the span cache needs of vLLM's block pool. `hooks/engine/adapters.py` provides it."""

from collections.abc import Sequence
from typing import Protocol

from vllm_patches.spans.interfaces import Block
from vllm_patches.spans.planning.block_sizes import BlockSizes
from vllm_patches.spans.planning.drafting import Drafting
from vllm_patches.spans.planning.keys import Document

# A list of blocks for each KV cache group, all of one length.
BlockTables = list[list[Block]]


class Pool(Protocol):
    @property
    def block_sizes(self) -> BlockSizes: ...

    @property
    def block_size(self) -> int:
        """Their common multiple, if the groups differ."""

    @property
    def num_groups(self) -> int:
        """The KV cache groups, or rather their lanes. A stretch of tokens takes blocks in each of them."""

    @property
    def drafting(self) -> Drafting: ...

    @property
    def num_usable_blocks(self) -> int: ...

    @property
    def num_free_blocks(self) -> int: ...

    def take_cached(self, hashes: Sequence[bytes], only_unused: bool = False) -> BlockTables:
        """The blocks of these hashes, up to the first that is missing. They stay until they are freed.

        With `only_unused`, a block that somebody holds counts as missing.
        """

    def extend(self, tables: BlockTables, length: int) -> None:
        """Add new blocks until each table has this length."""

    def publish(self, document: Document, tables: BlockTables, first: int, end: int) -> None:
        """Give the blocks numbered [first, end) the document's hashes, so that others can find them."""

    def unpublish(self, tables: BlockTables) -> None:
        """Take the blocks' hashes away, so that they are the first to be used again once they are free."""

    def free(self, tables: BlockTables) -> None:
        """Published blocks keep their contents until vLLM evicts them."""
