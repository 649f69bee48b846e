"""What this feature relies on of vLLM's objects, beyond what the span cache itself does."""

from typing import Protocol

from vllm_patches.spans.interfaces import describes


@describes("vllm.v1.core.kv_cache_coordinator:KVCacheCoordinator")
class PrefixLookup(Protocol):
    def find_longest_cache_hit(self, block_hashes: list[bytes], most: int, /) -> tuple[object, int, int]: ...
