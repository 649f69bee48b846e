"""The sources that are leased."""

from vllm_patches.spans.engine.backing import Backing
from vllm_patches.spans.engine.pool import Pool
from vllm_patches.spans.engine.source import Fetch, Source, first_own_block
from vllm_patches.spans.planning.keys import Document


class Sources:
    """A source's blocks are published when the step that computes them is committed, not when it has run.

    That is safe because the workers run steps in order: a later step finds the KV there.
    """

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.leased: dict[bytes, Source] = {}
        self.backing = Backing()

    def lease(self, document: Document) -> Source:
        source = self.leased.get(document.key)
        if source is None:
            source = self.leased[document.key] = self._find(document)
            if document.anchor and not source.ready:
                source.anchor = self.lease(document.anchor)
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
        self.backing.save(document)

    def offer_once(self, source: Source) -> None:
        if not source.was_offered:
            source.was_offered = True
            self.backing.save(source.document)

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

    def can_go_on_from(self, source: Source, num_blocks: int) -> bool:
        """Whether so many of its own first blocks are of use without the others."""
        return True

    def _find(self, document: Document) -> Source:
        """With what the pool has of it."""
        first = first_own_block(document)
        tables = self._pool.take_cached(document.hashes[first:])
        num_computed_tokens = min((first + len(tables[0])) * self._pool.block_size, len(document.tokens))
        return Source(document, first, tables, num_computed_tokens)

    def _release_anchor(self, source: Source) -> None:
        if source.anchor:
            self.release(source.anchor)
            source.anchor = None
