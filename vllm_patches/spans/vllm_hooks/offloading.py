"""The start of offloading in an engine, or the log line that says why spans stay in the pool."""

from typing import Any

from vllm_patches.core.log import logger
from vllm_patches.spans.store.offloading import Offloading
from vllm_patches.spans.vllm_hooks import interfaces, pending_saves, support
from vllm_patches.spans.vllm_hooks.adapters import block_sizes_of
from vllm_patches.spans.vllm_hooks.engine import SpanCache
from vllm_patches.spans.vllm_hooks.fingerprint import fingerprint
from vllm_patches.spans.vllm_hooks.tiers import TiersAdapter


def attach(cache: SpanCache, executor: Any) -> TiersAdapter | None:
    scheduler, pool = cache.scheduler, cache.admission.pool
    if scheduler.connector is None:
        return None
    connector = next(pending_saves.offloading_connectors(scheduler.connector), None)
    if problem := _obstacle(scheduler, connector):
        logger.warning("span_cache: spans are kept in the KV cache alone, since %s", problem)
        return None
    tiers = TiersAdapter(scheduler, connector, pool.drafting.num_hash_lookahead_tokens)
    model = fingerprint(scheduler.vllm_config, executor)
    offloading = cache.planner.offloading = Offloading(
        tiers, pool, cache.planner.sources, cache.states, model
    )
    tiers.on_step_end = offloading.end_step
    names = " and ".join(tier.value for tier in tiers.configured)
    logger.info("span_cache: spans are offloaded to %s, under the fingerprint %s", names, model.hex()[:16])
    return tiers


def _obstacle(scheduler: interfaces.Scheduler, connector: Any) -> str:
    if connector is None:
        return (
            f"{type(scheduler.connector).__name__} cannot be given them; only vLLM's OffloadingConnector "
            "can, which --kv-offloading-size turns on"
        )
    side = connector.connector_scheduler
    needs = [(interfaces.OffloadingConnector, connector), (interfaces.OffloadingConfig, side.config)]
    if hasattr(side, "_release_step"):
        needs.append((interfaces.LockingOffloadingScheduler, side))
    if missing := interfaces.missing_attributes(*needs):
        return f"this vLLM has no {', '.join(missing)}"
    triggers = getattr(side.config, "store_triggers", None)
    if triggers is not None and "on_compute" not in (trigger.value for trigger in triggers):
        return 'vLLM is told to offload only what is preempted; leave out "store_trigger"'
    if support.cache_kinds(scheduler) != {"FullAttentionManager"}:
        return "vLLM offloads only the end of a sliding window; pass --disable-hybrid-kv-cache-manager"
    if not block_sizes_of(scheduler).are_equal:
        return "the model's layers have different block sizes; pass --disable-hybrid-kv-cache-manager"
    if len(side.config.kv_group_configs) != len(scheduler.kv_cache_config.kv_cache_groups):
        return "vLLM offloads only some of this model's layers"
    return ""
