"""What this feature relies on of vLLM's objects, beyond what the span cache itself does."""

from collections.abc import Callable
from typing import Any, Protocol

from vllm_patches.spans.interfaces import describes


@describes("vllm.v1.worker.gpu.mm.rope:RopeState")
class RopeState(Protocol):
    num_dims: int
    prefill_positions: Any
    prefill_delta: Any
    init_prefill_positions: Callable[..., None]
