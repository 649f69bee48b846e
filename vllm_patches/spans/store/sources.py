"""Sources: documents computed on their own, in vLLM's block pool and under its eviction."""

from dataclasses import dataclass

from vllm_patches.spans.planning.keys import Document
from vllm_patches.spans.planning.step import Blocks
from vllm_patches.spans.store.pool import BlockTables, Pool


@dataclass(eq=False)
class Source:
    """A document that some request has leased. While it is leased, its blocks cannot be evicted."""

    document: Document
    tables: BlockTables
    num_computed_tokens: int
    leases: int = 0

    @property
    def ready(self) -> bool:
        return self.num_computed_tokens == len(self.document.tokens)

    @property
    def num_missing_blocks(self) -> int:
        return (len(self.document.hashes) - len(self.tables[0])) * len(self.tables)

    def block_ids(self) -> Blocks:
        return tuple([block.block_id for block in table] for table in self.tables)


class Sources:
    """A source's blocks are published when the step that computes them is committed, not when it has run.

    That is safe because the workers run steps in order: a later step finds the KV there.
    """

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.leased: dict[bytes, Source] = {}

    def lease(self, document: Document) -> Source:
        source = self.leased.get(document.key)
        if source is None:
            tables = self._pool.take_cached(document.hashes)
            num_computed_tokens = min(len(tables[0]) * self._pool.block_size, len(document.tokens))
            source = self.leased[document.key] = Source(document, tables, num_computed_tokens)
        source.leases += 1
        return source

    def release(self, source: Source) -> None:
        source.leases -= 1
        if not source.leases:
            del self.leased[source.document.key]
            self._pool.free(source.tables)

    def allocate(self, source: Source) -> None:
        self._pool.extend(source.tables, len(source.document.hashes))

    def advance(self, source: Source, num_computed_tokens: int) -> None:
        """Record that a committed step computes the source this far."""
        size = self._pool.block_size
        first, source.num_computed_tokens = source.num_computed_tokens // size, num_computed_tokens
        end = len(source.document.hashes) if source.ready else num_computed_tokens // size
        self._pool.publish(source.document, source.tables, first, end)
