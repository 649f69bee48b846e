"""Reads the loaded model: its attention layers' caches, and its rotary frequencies."""

from collections.abc import Iterator

import torch

from vllm_patches.spans.kv.layout import Declared, Layer, recognise
from vllm_patches.spans.planning.block_sizes import BlockSizes
from vllm_patches.spans.vllm_hooks import mla
from vllm_patches.spans.vllm_hooks.interfaces import (
    Attention,
    AttentionGroup,
    AttentionSpec,
    KVCacheGroup,
    LatentAttention,
    LatentBuilder,
    ModelRunner,
    missing_attributes,
)
from vllm_patches.spans.worker.self_check import Failed


def require_attributes(*pairs: tuple[type, object]) -> None:
    """Each object must have all that its Protocol lists."""
    if missing := missing_attributes(*pairs):
        raise Failed(f"this vLLM has no {', '.join(missing)}")


def attention_groups(runner: ModelRunner) -> Iterator[AttentionGroup]:
    """Layers that share a backend and the form of their cache."""
    for groups in runner.attn_groups:
        for group in groups:
            require_attributes((AttentionGroup, group))
            yield group


def attention_layers(runner: ModelRunner) -> Iterator[tuple[int, str, Attention]]:
    """Each of this worker's attention modules, after its KV cache group and its name."""
    for number, group in enumerate(runner.kv_cache_config.kv_cache_groups):
        require_attributes((KVCacheGroup, group))
        for name in group.layer_names:
            yield number, name, runner.compilation_config.static_forward_context[name]


def cache_layers(runner: ModelRunner, block_sizes: BlockSizes) -> Iterator[Layer]:
    """The layers that have a cache of their own. Calibration has yet to find their RoPE."""
    groups = {name: group for group in attention_groups(runner) for name in group.layer_names}
    for cache_group, name, attention in attention_layers(runner):
        group = groups[name]
        require_attributes((AttentionSpec, group.kv_cache_spec))
        declared = _declared(attention)._replace(repacked=group.kv_cache_spec.num_head_slots is not None)
        if getattr(attention, "kv_sharing_target_layer_name", None):
            continue
        recognised = recognise(_typed_cache(attention), declared, block_sizes.by_group[cache_group])
        if recognised is None:
            raise Failed(
                f"the attention backend {group.backend.get_name()} keeps the cache of {name} in a layout "
                f"that cannot be spliced, of shape {tuple(attention.kv_cache.shape)}; {_remedy(declared)}"
            )
        yield Layer(*recognised, group=cache_group, name=name)


def _declared(attention: Attention) -> Declared:
    if mla.is_latent(attention):
        require_attributes((LatentAttention, attention))
        latent_size = attention.kv_lora_rank
        return Declared(1, latent_size + attention.qk_rope_head_dim, 0, latent_size=latent_size)
    require_attributes((Attention, attention))
    return Declared(attention.num_kv_heads, attention.head_size, attention.head_size_v)


def expands_contexts(runner: ModelRunner) -> bool:
    """Whether attention expands a row's whole context, however short the row is."""
    modules = runner.compilation_config.static_forward_context
    builders = [
        group.get_metadata_builder()
        for group in attention_groups(runner)
        if any(mla.is_latent(modules[name]) for name in group.layer_names)
    ]
    require_attributes(*((LatentBuilder, builder) for builder in builders))
    return any(map(mla.expands_contexts, builders))


def _typed_cache(attention: Attention) -> torch.Tensor:
    """vLLM keeps an fp8 cache as bytes. Which e4m3 they are depends on the GPU."""
    from vllm.platforms import current_platform

    if attention.kv_cache.dtype != torch.uint8:
        return attention.kv_cache
    is_e5m2 = "e5m2" in attention.kv_cache_dtype
    return attention.kv_cache.view(torch.float8_e5m2 if is_e5m2 else current_platform.fp8_dtype())


def _remedy(declared: Declared) -> str:
    from vllm.platforms import current_platform

    if declared.latent_size:
        return "pass --attention-backend TRITON_MLA"
    other = "ROCM_AITER_UNIFIED_ATTN" if current_platform.is_rocm() else "FLASH_ATTN"
    return f"pass --attention-backend TRITON_ATTN or {other}"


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
