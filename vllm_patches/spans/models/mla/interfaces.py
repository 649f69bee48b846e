"""What this feature relies on of vLLM's objects, beyond what the span cache itself does."""

from collections.abc import Callable
from enum import Enum
from typing import Any, Protocol

import torch

from vllm_patches.spans.interfaces import describes


@describes("vllm.model_executor.layers.attention.mla_attention:MLAAttention")
class LatentAttention(Protocol):
    kv_cache: "torch.Tensor"
    kv_cache_dtype: str
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    num_heads: int
    scale: float
    sliding_window: int | None
    kv_b_proj: object
    forward_impl: Callable[..., Any]


@describes("vllm.model_executor.layers.attention.mla_attention:MLACommonMetadataBuilder")
class LatentBuilder(Protocol):
    query_len_support: Enum
    reorder_batch_threshold: int
