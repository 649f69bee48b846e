"""Sources: documents computed on their own, in vLLM's block pool and under its eviction."""

from typing import Any

from vllm_patches.spans import settings
from vllm_patches.spans.planning.keys import Document
from vllm_patches.spans.planning.step import Blocks
from vllm_patches.spans.vllm_hooks.outputs import prefill_only


class Source:
    """A document that some request has leased. While leased, its blocks are pinned."""

    def __init__(self, document: Document, blocks: list[list[Any]], computed: int) -> None:
        self.document = document
        self.blocks = blocks
        self.computed = computed
        self.leases = 0

    @property
    def ready(self) -> bool:
        return self.computed == len(self.document.tokens)

    @property
    def missing_blocks(self) -> int:
        return (len(self.document.hashes) - len(self.blocks[0])) * len(self.blocks)

    def block_ids(self) -> Blocks:
        return tuple([block.block_id for block in group] for group in self.blocks)


class Sources:
    """Blocks get their hashes only once their step is certain to run, and steps run in order. So whatever
    is found in the pool can be copied in the step being planned."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._pool = scheduler.kv_cache_manager.block_pool
        self._managers = scheduler.kv_cache_manager.coordinator.single_type_managers
        self._block_size: int = scheduler.block_size
        self._filler = max(settings.PAD_TOKEN.read(), 0)
        self.leased: dict[bytes, Source] = {}

    def lease(self, document: Document) -> Source:
        source = self.leased.get(document.key)
        if source is None:
            source = self.leased[document.key] = self._look_up(document)
        source.leases += 1
        return source

    def release(self, source: Source) -> None:
        source.leases -= 1
        if source.leases:
            return
        del self.leased[source.document.key]
        blocks = [block for column in zip(*source.blocks, strict=True) for block in column]
        scheduler = self._scheduler
        if scheduler.defer_block_free and scheduler.sched_step_seq > scheduler.processed_step_seq:
            # A connector writes outside the order of steps, so it must not get blocks that one still reads.
            scheduler.deferred_frees.append((scheduler.sched_step_seq, blocks))
        else:
            # The end of a document is evicted first, since it is no use without the beginning.
            self._pool.free_blocks(reversed(blocks))

    def allocate(self, source: Source) -> None:
        for manager, blocks in zip(self._managers, source.blocks, strict=True):
            new = self._pool.get_new_blocks(len(source.document.hashes) - len(blocks))
            blocks += new
            if self._scheduler.needs_kv_cache_zeroing:
                manager.new_block_ids.extend(block.block_id for block in new)

    def publish(self, source: Source, computed: int, user: Any) -> None:
        """Record a step's work on the source, which it does on behalf of the request `user`."""
        from vllm.v1.request import Request

        size, document = self._block_size, source.document
        before, source.computed = source.computed // size, computed
        after = len(document.hashes) if source.ready else computed // size
        # The pool takes hashes, and what it reports in KV events, from a request. This one is never queued.
        tokens = document.tokens.tolist() + [self._filler] * (-len(document.tokens) % size)
        request = Request(
            f"span-source-{document.key.hex()}",
            tokens,
            prefill_only(),
            None,
            lora_request=user.lora_request,
            cache_salt=user.cache_salt,
        )
        request.block_hashes = document.hashes
        for group, blocks in enumerate(source.blocks):
            self._pool.cache_full_blocks(request, blocks, before, after, size, group)

    def _look_up(self, document: Document) -> Source:
        groups = list(range(len(self._managers)))
        columns = []
        for block_hash in document.hashes:
            column = self._pool.get_cached_block(block_hash, groups)
            if column is None:
                break
            columns.append(column)
        blocks = [[column[group] for column in columns] for group in groups]
        for group_blocks in blocks:
            self._pool.touch(group_blocks)
        return Source(document, blocks, min(len(columns) * self._block_size, len(document.tokens)))
