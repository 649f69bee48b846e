"""What this feature relies on of vLLM's objects, beyond what the span cache itself does."""

from typing import Protocol

from vllm_patches.spans import interfaces
from vllm_patches.spans.interfaces import describes


@describes("vllm.v1.core.encoder_cache_manager:EncoderCacheManager")
class EncoderCacheManager(Protocol):
    def free(self, request: interfaces.Request, /) -> None: ...


@describes("vllm.v1.core.sched.scheduler:Scheduler")
class EncoderScheduler(Protocol):
    ec_connector: object
    encoder_cache_manager: EncoderCacheManager
