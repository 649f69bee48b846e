"""Sources: documents computed on their own, in vLLM's block pool and under its eviction."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from vllm_patches.spans.planning.keys import Document
from vllm_patches.spans.planning.step import Blocks
from vllm_patches.spans.store.pool import BlockTables, Pool
from vllm_patches.spans.store.tiers import Tier


class Fetch(Enum):
    """How far a source is in being fetched from beyond the pool. `offloading.py` draws the way."""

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


def block_ids(tables: BlockTables) -> Blocks:
    return tuple([block.block_id for block in table] for table in tables)


def first_own_block(document: Document) -> int:
    return len(document.shared.hashes) if document.shared else 0


class Sources:
    """A source's blocks are published when the step that computes them is committed, not when it has run.

    That is safe because the workers run steps in order: a later step finds the KV there.
    """

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.leased: dict[bytes, Source] = {}
        # With offloading, this is told of each whole document that is computed or used.
        self.offer: Callable[[Document], None] = lambda document: None

    def lease(self, document: Document) -> Source:
        source = self.leased.get(document.key)
        if source is None:
            first = first_own_block(document)
            tables = self._pool.take_cached(document.hashes[first:])
            num_computed_tokens = min((first + len(tables[0])) * self._pool.block_size, len(document.tokens))
            source = self.leased[document.key] = Source(document, first, tables, num_computed_tokens)
            if document.shared and not source.ready:
                source.anchor = self.lease(document.shared)
        source.leases += 1
        return source

    def release(self, source: Source) -> None:
        source.leases -= 1
        if not source.leases:
            if self.leased.get(source.document.key) is source:
                del self.leased[source.document.key]
            self._pool.free(source.tables)
            self._release_anchor(source)

    def retire_all(self) -> None:
        """Those that are still leased keep their blocks, but whoever asks from now on gets another source."""
        self.leased.clear()

    def touch(self, document: Document) -> None:
        """Make what is stored of the document the last to be evicted."""
        self._pool.free(self._pool.take_cached(document.hashes[first_own_block(document) :]))
        self.offer(document)

    def offer_once(self, source: Source) -> None:
        if not source.was_offered:
            source.was_offered = True
            self.offer(source.document)

    def allocate(self, source: Source) -> None:
        self._pool.extend(source.tables, len(source.document.hashes) - source.first_block)

    def advance(self, source: Source, num_computed_tokens: int) -> None:
        """Record that a committed step computes the source this far."""
        size = self._pool.block_size
        first, source.num_computed_tokens = source.num_computed_tokens // size, num_computed_tokens
        end = len(source.document.hashes) if source.ready else num_computed_tokens // size
        self._pool.publish(source.document, source.tables_with_anchor(), first, end)
        source.fetch = Fetch.DONE
        if source.ready:
            self._release_anchor(source)
            self.offer_once(source)

    def _release_anchor(self, source: Source) -> None:
        if source.anchor:
            self.release(source.anchor)
            source.anchor = None
