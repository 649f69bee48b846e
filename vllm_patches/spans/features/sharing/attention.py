"""The attention backend for shared blocks. It is vLLM's Triton backend, with another kernel for attention.

vLLM captures its CUDA graphs before the self-check can run. So the kernel is tried once before that, and if
it fails there, the graphs get vLLM's own kernel.
"""

import dataclasses
from typing import Any

import torch
from vllm.v1.attention.backends.triton_attn import (
    TritonAttentionBackend,
    TritonAttentionImpl,
    TritonAttentionMetadataBuilder,
)

from vllm_patches.spans.features.sharing import self_check, triton_attention
from vllm_patches.spans.features.sharing.shifts import Batch, Rotation, ShiftTable
from vllm_patches.spans.kv.layout import Declared, Layer, keys_then_values
from vllm_patches.spans.worker.self_check import Failed


class SharedAttentionBuilder(TritonAttentionMetadataBuilder):
    """Adds `span_shifts` to the metadata, unless there is a `failure`. Without it, vLLM's kernel runs."""

    shifts: ShiftTable | None = None
    failure = ""
    _template: Any = None

    def build(self, *args: Any, **kwargs: Any) -> Any:
        metadata = super().build(*args, **kwargs)
        # Not in the constructors, since vLLM's sleep mode may discard what those allocate.
        if self._template is None:
            self._template = metadata
            self._start()
        metadata.span_shifts = self.shifts
        return metadata

    def _start(self) -> None:
        modules = [self._attention(name) for name in self.layer_names]
        device = self._template.block_table.device
        try:
            for attention in modules:
                if feature := _unsupported_feature(attention):
                    raise Failed(f"layer {attention.layer_name} has {feature}")
                attention.impl.rotation = Rotation(attention.head_size, device)
            self._check_on_a_scratch_cache(modules[0], device)
        except Exception as error:
            self.failure = describe(error)
        else:
            max_rows = self.vllm_config.scheduler_config.max_num_seqs
            self.shifts = ShiftTable(max_rows, self._template.block_table.shape[1], device)

    def _attention(self, name: str) -> Any:
        return self.vllm_config.compilation_config.static_forward_context[name]

    def _check_on_a_scratch_cache(self, attention: Any, device: torch.device) -> None:
        heads, size, stored_as = attention.num_kv_heads, attention.head_size, self.kv_cache_spec.dtype
        shape = (self_check.NUM_BLOCKS, self.kv_cache_spec.block_size, heads, 2 * size)
        cache = torch.zeros(shape, dtype=stored_as, device=device).transpose(1, 2)
        recognised = keys_then_values(attention.impl.typed(cache), Declared(heads, size, size))
        if recognised is None:
            raise Failed("its cache has an unknown layout")
        self.check(Layer(*recognised, name=attention.layer_name), cache)

    def check(self, layer: Layer, cache: torch.Tensor) -> None:
        """Gives the layer's attention its RoPE, and compares sharing with copying. `cache` is vLLM's view."""
        attention = self._attention(layer.name)
        attention.impl.rotation.set(layer.rope)

        def attend(queries: torch.Tensor, batch: Batch, shifts: ShiftTable | None) -> torch.Tensor:
            sizes = {"num_actual_tokens": len(queries), "max_seq_len": int(batch.seq_lens.max())}
            metadata = dataclasses.replace(self._template, **batch._asdict(), **sizes)
            metadata.span_shifts = shifts
            queries = queries.to(self.vllm_config.model_config.dtype)
            output = torch.zeros_like(queries)
            attention.impl.forward(attention, queries, None, None, cache, metadata, output)
            return output

        key_scale = float(attention._k_scale) if cache.element_size() == 1 else 1.0
        self_check.compare_with_copying(layer, attention.num_heads, attention.impl.scale * key_scale, attend)


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, Failed) else f"its check raised {type(error).__name__}: {error}"


def _unsupported_feature(attention: Any) -> str:
    impl = attention.impl
    features = {
        "attention that is not causal": impl.attn_type != "decoder",
        "a sliding window": impl.sliding_window[0] >= 0 or hasattr(attention, "attention_chunk_size"),
        "ALiBi": impl.alibi_slopes is not None,
        "attention sinks": impl.sinks is not None,
        "a soft cap": impl.logits_soft_cap,
        "the KV of another layer": impl.kv_sharing_target_layer_name,
        "values of another size than its keys": attention.head_size_v != attention.head_size,
    }
    return next((name for name, is_used in features.items() if is_used), "")


class SharedAttention(TritonAttentionImpl):
    rotation: Rotation

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # A query is rotated before it meets the keys, and would be rounded to fp8 twice.
        self.supports_quant_query_input = False

    def fused_output_quant_supported(self, *args: Any, **kwargs: Any) -> bool:
        return False

    def typed(self, cache: torch.Tensor) -> torch.Tensor:
        """vLLM keeps an fp8 cache as bytes."""
        return cache.view(self.fp8_dtype) if cache.dtype == torch.uint8 else cache

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Any,
        output: torch.Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> torch.Tensor:
        shifts = getattr(attn_metadata, "span_shifts", None)
        if shifts is None:
            return super().forward(layer, query, key, value, kv_cache, attn_metadata, output, *args, **kwargs)
        found = attn_metadata
        triton_attention.attend(
            output,
            query[: found.num_actual_tokens],
            self.typed(kv_cache),
            Batch(found.query_start_loc, found.seq_lens, found.block_table, found.max_query_len),
            shifts,
            self.rotation,
            self.scale,
            (layer._k_scale, layer._v_scale),
        )
        return output


class SharedAttentionBackend(TritonAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type:
        return SharedAttention

    @staticmethod
    def get_builder_cls() -> type:
        return SharedAttentionBuilder

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        """The smallest, since each edge of a span or of a gap costs a request about one block."""
        return 16
