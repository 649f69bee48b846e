"""Reads the loaded model: its attention layers' caches, and its rotary frequencies."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from vllm_patches.core import objects
from vllm_patches.spans.feature import PATCH_NAME
from vllm_patches.spans.interfaces import (
    Attention,
    AttentionGroup,
    AttentionSpec,
    KVCacheGroup,
    ModelRunner,
    Original,
    require_attributes,
)
from vllm_patches.spans.kv.layout import Declared, Layer, recognise
from vllm_patches.spans.planning.block_sizes import BlockSizes
from vllm_patches.spans.worker.self_check import Failed


class LayerReader:
    """What the span cache has to know of one kind of attention layer. This one knows plain attention."""

    def declared(self, attention: Any) -> Declared:
        require_attributes((Attention, attention))
        return Declared(attention.num_kv_heads, attention.head_size, attention.head_size_v)

    def other_backend(self) -> str:
        """One whose cache can be spliced."""
        from vllm.platforms import current_platform

        return f"TRITON_ATTN or {'ROCM_AITER_UNIFIED_ATTN' if current_platform.is_rocm() else 'FLASH_ATTN'}"

    def watch_queries(self, attention: Any, keep: Callable[[torch.Tensor], None]) -> None:
        def forward(original: Original, layer: object, query: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            keep(query)
            return original(layer, query, *args, **kwargs)

        # On the object, because every attention backend has a class of its own.
        objects.wrap(PATCH_NAME, "", attention.impl, "forward", forward)

    def scaled_queries(self, attention: Any, kept: torch.Tensor) -> torch.Tensor:
        """As [tokens, heads, size] in float32, so that their product with a key is the logit."""
        queries = kept.float().reshape(-1, attention.num_heads, attention.head_size) * attention.impl.scale
        is_quantised = kept.element_size() == 1
        return queries * by_query_head(attention._q_scale, attention.num_heads) if is_quantised else queries


def by_query_head(scale: torch.Tensor, num_heads: int) -> torch.Tensor:
    """As [heads, 1]. An fp8 scale is one number for the layer, or one for each KV head."""
    return scale.reshape(-1, 1).repeat_interleave(num_heads // scale.numel(), 0)


def attention_groups(runner: ModelRunner) -> Iterator[AttentionGroup]:
    """Layers that share a backend and the form of their cache."""
    for groups in runner.attn_groups:
        for group in groups:
            require_attributes((AttentionGroup, group))
            yield group


def attention_layers(runner: ModelRunner, block_sizes: BlockSizes) -> Iterator[tuple[int, str, Attention]]:
    """Each of this worker's attention modules, after its KV cache group and its name."""
    for number, group in enumerate(runner.kv_cache_config.kv_cache_groups):
        require_attributes((KVCacheGroup, group))
        for name in () if number in block_sizes.recurrent else group.layer_names:
            yield number, name, runner.compilation_config.static_forward_context[name]


def cache_layers(
    runner: ModelRunner, block_sizes: BlockSizes, reader_for: Callable[[object], LayerReader]
) -> Iterator[Layer]:
    """The layers that have a cache of their own. Calibration has yet to find their RoPE."""
    groups = {name: group for group in attention_groups(runner) for name in group.layer_names}
    for cache_group, name, attention in attention_layers(runner, block_sizes):
        group = groups[name]
        require_attributes((AttentionSpec, group.kv_cache_spec))
        reader = reader_for(attention)
        declared = reader.declared(attention)._replace(
            repacked=group.kv_cache_spec.num_head_slots is not None
        )
        if getattr(attention, "kv_sharing_target_layer_name", None):
            continue
        recognised = recognise(_typed_cache(attention), declared, block_sizes.by_group[cache_group])
        if recognised is None:
            raise Failed(
                f"the attention backend {group.backend.get_name()} keeps the cache of {name} in a layout "
                f"that cannot be spliced, of shape {tuple(attention.kv_cache.shape)}; "
                f"pass --attention-backend {reader.other_backend()}"
            )
        yield Layer(*recognised, group=cache_group, name=name)


def _typed_cache(attention: Attention) -> torch.Tensor:
    """vLLM keeps an fp8 cache as bytes. Which e4m3 they are depends on the GPU."""
    from vllm.platforms import current_platform

    if attention.kv_cache.dtype != torch.uint8:
        return attention.kv_cache
    is_e5m2 = "e5m2" in attention.kv_cache_dtype
    return attention.kv_cache.view(torch.float8_e5m2 if is_e5m2 else current_platform.fp8_dtype())


def rotary_frequencies(model: torch.nn.Module) -> Iterator[list[float]]:
    """Every set of frequencies that is found in a buffer, in radians per position."""
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if name.endswith("inv_freq") and "original" not in name and buffer.dim() == 1:
                yield buffer.tolist()
            elif name == "cos_sin_cache" and buffer.dim() == 2 and buffer.is_floating_point():
                # A 16-bit table is too coarse to give the frequencies.
                if buffer.dtype != torch.float32 and hasattr(module, "_compute_cos_sin_cache"):
                    buffer = module._compute_cos_sin_cache()
                # The angles at position 1 are the frequencies, scaled. YaRN's magnitude factor cancels.
                cos, sin = buffer[1].cpu().double().chunk(2)
                yield torch.atan2(sin, cos).tolist()
            elif name == "embed_positions" and buffer.dim() == 2:
                # GPT-J's table, which has the sines first.
                sin, cos = buffer[1].cpu().double().chunk(2)
                yield torch.atan2(sin, cos).tolist()
