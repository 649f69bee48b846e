"""Chooses and registers the attention backend for VLLM_V1_SPANS_SHARE.

That happens with the engine's configuration, long before the self-check. An engine that can be seen not to
share by then keeps the backend that it would have had.
"""

from collections.abc import Iterator
from typing import Any

from vllm_patches.spans.features.sharing import SHARE
from vllm_patches.spans.hooks import support
from vllm_patches.spans.interfaces import Original

_BACKEND = f"{__package__}.attention.SharedAttentionBackend"
_CPU_BACKEND = f"{__package__}.attention_cpu.SharedTorchAttentionBackend"
# The methods of speculative decoding whose drafters have no attention.
_DRAFTING_FROM_TOKENS = ("ngram", "ngram_gpu", "suffix")


def create_engine_config(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    config = original(self, *args, **kwargs)
    if SHARE.read() and not any(support.in_config(config)) and not any(problems_in_config(config)):
        from vllm.v1.attention.backends.registry import AttentionBackendEnum

        if config.attention_config.backend is None and register():
            config.attention_config.backend = AttentionBackendEnum.CUSTOM
    return config


def register() -> bool:
    """In every process that builds a model. vLLM has one name for backends of others, which may be taken."""
    from vllm.v1.attention.backends import registry

    name, path = registry.AttentionBackendEnum.CUSTOM, _CPU_BACKEND if _is_cpu_platform() else _BACKEND
    if not name.is_overridden():
        registry.register_backend(name, path)
    return name.get_path() == path


def unregister() -> None:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    name = AttentionBackendEnum.CUSTOM
    if name.is_overridden() and name.get_path() in (_BACKEND, _CPU_BACKEND):
        name.clear_override()


def _is_cpu_platform() -> bool:
    from vllm.platforms import current_platform

    return type(current_platform).__module__.startswith("vllm_patches_cpu.")


def problems_in_config(config: Any) -> Iterator[str]:
    """Each completes "spans are copied, since ..."."""
    from vllm import envs

    model, attention, speculative = config.model_config, config.attention_config, config.speculative_config
    is_chosen = attention.backend is not None and attention.backend.name != "CUSTOM"
    cache_scheme = getattr(config.quant_config, "kv_cache_scheme", None) or {}
    problems = {
        "the model has multi-head latent attention": model.use_mla,
        "the model has sliding windows": model.get_sliding_window()
        or getattr(model.hf_text_config, "attention_chunk_size", None)
        or getattr(model, "rswa_window", None),
        "the model attends to images in both directions": model.is_mm_prefix_lm,
        # vLLM then demands a backend that takes such scales, whatever the type of the cache.
        "the checkpoint has a KV scale for each head": cache_scheme.get("strategy") == "attn_head",
        "an attention backend has been chosen; leave out --attention-backend and its like": is_chosen
        or getattr(attention, "backend_per_kind", None),
        "the drafter of speculative decoding has KV of its own": speculative
        and speculative.method not in _DRAFTING_FROM_TOKENS,
        "VLLM_BATCH_INVARIANT is set": envs.VLLM_BATCH_INVARIANT,
    }
    yield from (problem for problem, holds in problems.items() if holds)
    if not _is_cpu_platform():
        yield from _problems_for_the_kernel(config)


def _problems_for_the_kernel(config: Any) -> Iterator[str]:
    """vLLM's Triton backend, on which ours is built, would stop the start for most of these."""
    from vllm.platforms import current_platform

    cache = config.cache_config
    capability = 89 if cache.cache_dtype.startswith("fp8") else 80
    if not current_platform.is_cuda_alike():
        yield "the attention kernel needs an NVIDIA or AMD GPU"
    elif current_platform.is_cuda() and not current_platform.has_device_capability(capability):
        yield f"with this type of cache the attention kernel needs compute capability {capability / 10}"
    if cache.cache_dtype == "fp8_e5m2":
        yield "the attention kernel reads an fp8 cache as e4m3"
    if config.model_config.get_head_size() < 32 or (cache.block_size or 16) % 16:
        yield "the attention kernel needs heads of at least 32 dimensions, and blocks of a multiple of 16"
