"""A source: a document computed on its own, in vLLM's block pool and under its eviction."""

from dataclasses import dataclass
from enum import Enum, auto

from vllm_patches.spans.engine.pool import BlockTables
from vllm_patches.spans.messages import Blocks
from vllm_patches.spans.planning.keys import Document


class Tier(Enum):
    """Where a stored span is. The value is its label in the metrics."""

    POOL = "gpu"
    RAM = "ram"
    DISK = "disk"
    # An object store, or another engine's RAM.
    REMOTE = "remote"


class Fetch(Enum):
    """How far a source is in being fetched from beyond the pool."""

    UNASKED = auto()
    LOOKING = auto()
    FOUND = auto()
    LOADING = auto()
    DONE = auto()


@dataclass(eq=False)
class Source:
    """A document that some request has leased. While it is leased, its blocks cannot be evicted.

    `tables` has the blocks from `first_block` on. Those before it belong to the source of the `anchor`, which
    is leased only until this one is computed, since nothing is spliced from it.
    `tier` is where it came from, until its first hit has been counted.
    """

    document: Document
    first_block: int
    tables: BlockTables
    num_computed_tokens: int
    anchor: "Source | None" = None
    leases: int = 0
    fetch: Fetch = Fetch.UNASKED
    tier: Tier = Tier.POOL
    was_offered: bool = False

    @property
    def is_being_fetched(self) -> bool:
        return self.fetch not in (Fetch.UNASKED, Fetch.DONE)

    @property
    def waits_for_blocks(self) -> bool:
        return self.fetch is Fetch.FOUND

    @property
    def ready(self) -> bool:
        return self.num_computed_tokens == len(self.document.tokens)

    @property
    def num_missing_blocks(self) -> int:
        return (len(self.document.hashes) - self.first_block - len(self.tables[0])) * len(self.tables)

    def with_anchor(self) -> list["Source"]:
        return [self.anchor, self] if self.anchor else [self]

    def tables_with_anchor(self) -> BlockTables:
        if self.anchor is None:
            return self.tables
        return [shared + own for shared, own in zip(self.anchor.tables, self.tables, strict=True)]

    def tables_of_its_row(self) -> BlockTables:
        return self.tables_with_anchor()


def block_ids(tables: BlockTables) -> Blocks:
    return tuple([block.block_id for block in table] for table in tables)


def first_own_block(document: Document) -> int:
    return len(document.anchor.hashes) if document.anchor else 0
