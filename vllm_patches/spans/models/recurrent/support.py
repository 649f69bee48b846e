"""What cannot be combined with the chain."""

from collections.abc import Iterator
from typing import Any, cast

from vllm_patches.spans import interfaces
from vllm_patches.spans.fallbacks import Obstacle
from vllm_patches.spans.feature import Trait
from vllm_patches.spans.hooks import compat, selection, support
from vllm_patches.spans.hooks.engine.adapters import block_sizes_of
from vllm_patches.spans.hooks.engine.data_parallel import shares_experts
from vllm_patches.spans.models.recurrent.interfaces import HybridScheduler


def obstacles(config: Any) -> Iterator[Obstacle]:
    if not compat.can_chain_recurrent_layers():
        yield selection.unhandled(Trait.RECURRENT, "it needs vLLM 0.36 or newer")
        return
    cache = config.cache_config
    problems = {
        "it has no attention layers": config.model_config.is_attention_free,
        "it also has multi-head latent attention": config.model_config.use_mla,
        "speculative decoding is on": config.speculative_config,
        "pipeline parallelism is on": config.parallel_config.pipeline_parallel_size > 1,
        "data-parallel ranks share experts": shares_experts(config),
        "ReplaySSM or RecoverSSM is on": cache.use_replayssm or cache.use_kda_recoverssm,
    }
    yield from (selection.unhandled(Trait.RECURRENT, text) for text, holds in problems.items() if holds)


def problem_in(scheduler: interfaces.Scheduler) -> str:
    interfaces.require_attributes((HybridScheduler, scheduler))
    if support.attention_kinds(scheduler) != {"FullAttentionManager"}:
        return "some of its attention layers see only a window"
    if set(block_sizes_of(scheduler).by_group) != {scheduler.kv_cache_manager.block_pool.hash_block_size}:
        return "its block sizes differ; leave out --mamba-block-size and --prefix-match-unit"
    if cast(HybridScheduler, scheduler).prefill_chunk_alignment > 1:
        return "its kernels fix where a step may end, as under VLLM_BATCH_INVARIANT"
    return ""
