"""What keeps an engine from splicing at all, short of the self-check."""

from collections.abc import Iterator
from typing import Any

from vllm_patches.spans import interfaces
from vllm_patches.spans.fallbacks import FallbackReason, Obstacle
from vllm_patches.spans.hooks import compat, selection
from vllm_patches.spans.hooks.outputs import unqueued_request

_CACHE_TYPES = ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2")
_MANAGERS = {"FullAttentionManager", "SlidingWindowManager", "ChunkedLocalAttentionManager"}
_LENGTH_DEPENDENT = {"dynamic", "longrope", "su"}
_UNIFY = "pass --disable-hybrid-kv-cache-manager"


def in_config(config: Any) -> Iterator[Obstacle]:
    model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
    if model.runner_type != "generate" or model.is_encoder_decoder or getattr(model, "is_diffusion", False):
        yield Obstacle(FallbackReason.MODEL, "the model is not a causal decoder")
    yield from selection.obstacles_in(config, selection.traits_of(config))
    if kinds := _LENGTH_DEPENDENT.intersection(
        _rope_types(getattr(model.hf_text_config, "rope_parameters", 0))
    ):
        yield Obstacle(
            FallbackReason.LENGTH_DEPENDENT_ROPE, f"the model's RoPE ({kinds.pop()}) depends on the length"
        )
    if not cache.enable_prefix_caching:
        yield Obstacle(
            FallbackReason.NO_PREFIX_CACHING, "prefix caching is off; pass --enable-prefix-caching"
        )
    if cache.cache_dtype not in _CACHE_TYPES:
        yield Obstacle(
            FallbackReason.KV_CACHE_DTYPE, f"a {cache.cache_dtype} KV cache cannot be read; use auto or fp8"
        )
    if compat.uses_older_model_runner(config):
        yield Obstacle(
            FallbackReason.CONFIGURATION,
            "the engine uses vLLM's older model runner; set VLLM_USE_V2_MODEL_RUNNER=1",
        )
    features = {
        "context parallelism": parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
        > 1,
        "dual batch overlap": parallel.use_ubatching,
        "elastic expert parallelism": parallel.enable_elastic_ep,
        "fast prefill for KV sharing": cache.kv_sharing_fast_prefill,
        "calculating KV scales": compat.calculates_kv_scales(cache),
        "returning routed experts": compat.returns_routed_experts(config),
    }
    for feature in (name for name, used in features.items() if used):
        yield Obstacle(FallbackReason.CONFIGURATION, f"{feature} is on")


def missing_attributes(scheduler: interfaces.Scheduler) -> list[str]:
    """Each object is looked at only if the one that holds it has it."""
    if missing := interfaces.missing_attributes((interfaces.Scheduler, scheduler)):
        return missing
    manager, request = scheduler.kv_cache_manager, unqueued_request("span-attribute-check", [0])
    return (
        interfaces.missing_attributes((interfaces.KVCacheManager, manager), (interfaces.Request, request))
        or interfaces.missing_attributes(
            (interfaces.BlockPool, manager.block_pool),
            (interfaces.Coordinator, manager.coordinator),
            (interfaces.KVCacheConfig, scheduler.kv_cache_config),
            (interfaces.SchedulerConfig, scheduler.scheduler_config),
            (interfaces.SamplingParams, request.sampling_params),
            (interfaces.PrefillStats, request.prefill_stats),
        )
        or interfaces.missing_attributes(
            *((interfaces.GroupManager, one) for one in manager.coordinator.single_type_managers)
        )
    )


def cache_kinds(scheduler: interfaces.Scheduler) -> set[str]:
    return {type(one).__name__ for one in scheduler.kv_cache_manager.coordinator.single_type_managers}


def attention_kinds(scheduler: interfaces.Scheduler) -> set[str]:
    return cache_kinds(scheduler) - {interfaces.RECURRENT_CACHE}


def keeps_whole_blocks(scheduler: interfaces.Scheduler) -> bool:
    """Whether a prefix hit brings every layer's KV for all its tokens, in blocks that have one hash each."""
    manager = scheduler.kv_cache_manager
    sizes = {one.block_size for one in manager.coordinator.single_type_managers}
    return cache_kinds(scheduler) == {"FullAttentionManager"} and sizes == {
        manager.block_pool.hash_block_size
    }


def in_scheduler(scheduler: interfaces.Scheduler) -> Iterator[Obstacle]:
    kinds = attention_kinds(scheduler)
    if not kinds or kinds - _MANAGERS:
        yield Obstacle(
            FallbackReason.MODEL, f"its cache is not plain attention's ({', '.join(kinds - _MANAGERS)})"
        )
    managers = scheduler.kv_cache_manager.coordinator.single_type_managers
    attending = (one for one in managers if type(one).__name__ in kinds)
    if not all(map(compat.reads_kv_of_the_same_step, attending)):
        # Each of our rows reads what the rows before it write in the same forward pass.
        yield Obstacle(FallbackReason.MODEL, "some of its layers cannot read KV in the step that writes it")
    if scheduler.defer_block_free and kinds != {"FullAttentionManager"}:
        # vLLM frees blocks behind the window by counting scheduled tokens, which leave out the spliced ones.
        yield Obstacle(
            FallbackReason.CONFIGURATION, f"a KV connector is loading beside sliding windows; {_UNIFY}"
        )


def _rope_types(parameters: object) -> Iterator[str]:
    """Models with several kinds of layer nest their parameters."""
    if isinstance(parameters, dict):
        yield str(parameters.get("rope_type"))
        for nested in parameters.values():
            yield from _rope_types(nested)
