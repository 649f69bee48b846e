"""What this feature relies on of vLLM's objects, beyond what the span cache itself does."""

from collections.abc import Mapping
from typing import Protocol

from vllm_patches.spans.interfaces import Block, describes


@describes("vllm.v1.core.single_type_kv_cache_manager:SingleTypeKVCacheManager")
class GroupTables(Protocol):
    req_to_blocks: Mapping[str, list[Block]]
