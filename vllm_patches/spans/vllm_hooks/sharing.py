"""The engine's start under VLLM_V1_SPANS_SHARE: decide whether requests can share blocks, and say so."""

from collections.abc import Iterator
from typing import Any

from vllm_patches.core.log import logger
from vllm_patches.core.notes import note
from vllm_patches.spans import settings
from vllm_patches.spans.planning.rehearsal import Rehearsal
from vllm_patches.spans.scheduler.sharing import SharingRule
from vllm_patches.spans.vllm_hooks import effect, interfaces, rehearsal, shared_backend, support
from vllm_patches.spans.vllm_hooks.engine import SpanCache


def _problems_in_scheduler(scheduler: interfaces.Scheduler) -> Iterator[str]:
    manager = scheduler.kv_cache_manager
    groups = manager.coordinator.single_type_managers
    if len(groups) > 1 or support.cache_kinds(scheduler) != {"FullAttentionManager"}:
        yield "the model's layers do not all have full attention with one size of KV"
    if manager.block_pool.hash_block_size != scheduler.block_size:
        yield "the prefix cache matches parts of blocks"
    if missing := interfaces.missing_attributes((interfaces.GroupTables, groups[0])):
        yield f"this vLLM has no {', '.join(missing)}"


def attach(cache: SpanCache, engine: Any, paths: Rehearsal) -> None:
    """In the engine's process, once the self-check of splicing has passed."""
    if not settings.SHARE.read():
        return
    from vllm_patches.spans.vllm_hooks.sharing_start import prepare

    scheduler, executor = cache.scheduler, engine.model_executor
    problems = [*shared_backend.problems_in_config(scheduler.vllm_config), *_problems_in_scheduler(scheduler)]
    problem = problems[0] if problems else next(filter(None, executor.collective_rpc(prepare)), "")
    if not problem and (obstacle := rehearsal.run(engine, paths._replace(shares=True))):
        problem = obstacle.explanation
    if problem:
        text = f"spans are copied although {settings.SHARE.name} is set, since {problem}"
        logger.warning("span_cache: %s", text)
    else:
        cache.admission.sharing = SharingRule(cache.admission.pool, cache.admission.max_model_len)
        text = "requests share the blocks of their spans; that agreed with copying in the self-check"
        logger.info("span_cache: %s", text)
    note(effect.PATCH_NAME, "sharing", text)
