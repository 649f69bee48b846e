"""What this feature relies on of vLLM's objects, beyond what the span cache itself does."""

from typing import Any, Protocol

from vllm_patches.spans.hooks import compat
from vllm_patches.spans.interfaces import describes


@describes("vllm.v1.core.sched.scheduler:Scheduler", compat.WITH_RECURRENT_LAYERS)
class HybridScheduler(Protocol):
    prefill_chunk_alignment: int
    structured_output_manager: Any


@describes("vllm.v1.core.sched.output:SchedulerOutput", compat.WITH_RECURRENT_LAYERS)
class CopyingOutput(Protocol):
    kv_cache_block_copies: list[Any] | None
