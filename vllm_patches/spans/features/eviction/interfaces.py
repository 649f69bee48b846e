"""What this feature relies on of vLLM's objects, beyond what the span cache itself does."""

from typing import Protocol

from vllm_patches.spans.interfaces import describes


@describes("vllm.v1.core.kv_cache_utils:KVCacheBlock")
class FreeBlock(Protocol):
    block_id: int
    ref_cnt: int
    block_hash: bytes | None
    next_free_block: "FreeBlock"


@describes("vllm.v1.core.kv_cache_utils:FreeKVCacheBlockQueue")
class FreeBlockQueue(Protocol):
    fake_free_list_head: FreeBlock


@describes("vllm.v1.core.block_pool:BlockPool")
class QueueingPool(Protocol):
    free_block_queue: FreeBlockQueue
