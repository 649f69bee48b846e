"""The attention backend for shared blocks on the CPU platform: its own attention, over rotated keys."""

from typing import Any

import torch

from vllm_patches.spans.features.sharing.attention import SharedAttentionBuilder
from vllm_patches.spans.features.sharing.shifts import Rotation, rotate_shared_keys
from vllm_patches_cpu.attention import TorchAttention, TorchAttentionBackend
from vllm_patches_cpu.attention_plan import Context


class SharedTorchAttention(TorchAttention):
    rotation: Rotation

    def typed(self, cache: torch.Tensor) -> torch.Tensor:
        """vLLM keeps an fp8 cache as bytes."""
        return cache.view(self.stored_as) if cache.dtype == torch.uint8 else cache

    def read_context(
        self, layer: Any, kv_cache: torch.Tensor, attn_metadata: Any, context: Context, dtype: torch.dtype
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Two requests' rows are in one context only within a prefix hit, where no block is shared."""
        keys, values = super().read_context(layer, kv_cache, attn_metadata, context, dtype)
        if shifts := getattr(attn_metadata, "span_shifts", None):
            by_block = keys.transpose(0, 1).unflatten(0, (len(context.blocks), -1))
            rotate_shared_keys(by_block, self.rotation.rope, shifts.shared_by_row(context.longest_row))
        return keys, values


class SharedTorchAttentionBackend(TorchAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[TorchAttention]:
        return SharedTorchAttention

    @staticmethod
    def get_builder_cls() -> type:
        return SharedAttentionBuilder
