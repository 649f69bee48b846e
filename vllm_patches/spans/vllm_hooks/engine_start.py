"""The engine's start: decide whether this model can be spliced, and say so.

An engine in a process of its own loads plugins from inside `EngineCore.__init__`, so a wrapper on that method
would miss the only call. Ray also copies the engine's other methods into its actor class before plugins load.
So the start hangs on a method of the scheduler, which the engine's constructor calls once it has built one.
"""

import functools
import os
import traceback
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from vllm_patches.core.install import layers_of
from vllm_patches.core.log import logger
from vllm_patches.core.notes import note
from vllm_patches.core.registry import registry
from vllm_patches.core.watch import WrapperWatch
from vllm_patches.spans import settings
from vllm_patches.spans.fallbacks import FallbackReason
from vllm_patches.spans.planning import expansion
from vllm_patches.spans.planning.anchor import anchor_tokens
from vllm_patches.spans.planning.policies import GapPolicy, QueryAware
from vllm_patches.spans.planning.rehearsal import Rehearsal
from vllm_patches.spans.scheduler.admission import Admission
from vllm_patches.spans.scheduler.planner import Planner
from vllm_patches.spans.vllm_hooks import (
    arguments,
    audit,
    block_pool,
    connector,
    discovery,
    effect,
    interfaces,
    library,
    media,
    offloading,
    pending_saves,
    prefill_estimate,
    rehearsal,
    sharing,
    support,
    targets,
    worker,
)
from vllm_patches.spans.vllm_hooks.adapters import LimitsAdapter, PoolAdapter, block_sizes_of
from vllm_patches.spans.vllm_hooks.data_parallel import wait_for_other_ranks
from vllm_patches.spans.vllm_hooks.engine import SpanCache, span_cache_of
from vllm_patches.spans.vllm_hooks.support import Obstacle
from vllm_patches.spans.vllm_hooks.weight_updates import WeightWatch

Original = Callable[..., Any]


def initialize_kv_caches(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    from vllm.v1.core.sched.scheduler import Scheduler

    result = original(self, *args, **kwargs)
    registry.set_without_effect(effect.PATCH_NAME, None)
    scheduler_class = self.vllm_config.scheduler_config.get_scheduler_cls()
    if not issubclass(scheduler_class, Scheduler):
        problem = f"its scheduler, {scheduler_class.__name__}, does not extend vLLM's"
        library.listen(self, None)
        _report(self, Obstacle(FallbackReason.CONFIGURATION, problem))
    return result


def get_kv_connector(original: Original, self: interfaces.Scheduler) -> Any:
    if span_cache_of(self) is None:
        engine = _engine_under_construction()
        if engine is None:
            attach_after_missed_start(self, "Scheduler.get_kv_connector")
        else:
            _start(engine, self)
            library.listen(engine, span_cache_of(self))
    return original(self)


def _engine_under_construction() -> Any:
    from vllm.v1.engine.core import EngineCore

    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "__init__")
    built = (frame.f_locals.get("self") for frame in frames)
    return next((one for one in built if isinstance(one, EngineCore)), None)


def attach_after_missed_start(scheduler: interfaces.Scheduler, method: str) -> SpanCache:
    """So that requests with spans are at least counted."""
    cache = _attach_unready(scheduler)
    cache.lost_wrapper = cache.watch.check() or f"the engine started without calling the patched {method}"
    cache.step_aside(FallbackReason.WRAPPER_LOST)
    effect.report_none(cache.lost_wrapper)
    effect.stop_if_strict(cache.lost_wrapper)
    return cache


def attach(
    scheduler: interfaces.Scheduler,
    policy: GapPolicy,
    anchor: Sequence[int],
    max_context_tokens: int | None = None,
    expands_contexts: bool = False,
) -> SpanCache:
    """Make a scheduler splice, whatever its model and workers can do."""
    cache = span_cache_of(scheduler) or _attach_unready(scheduler)
    pool, vocab_size = PoolAdapter(scheduler), scheduler.vllm_config.model_config.get_vocab_size()
    cache.admission = Admission(pool, policy, anchor, scheduler.max_model_len, vocab_size)
    cache.admission.expands_contexts = expands_contexts
    cache.planner = Planner(cache.states, pool, LimitsAdapter(scheduler), cache.stats, max_context_tokens)
    cache.has_connector = scheduler.connector is not None
    vars(scheduler.kv_cache_manager)["span_cache"] = cache
    block_pool.attach(scheduler.kv_cache_manager.block_pool)
    library.attach(cache, rows_cost_memory=max_context_tokens is not None)
    media.attach(cache)
    prefill_estimate.attach(cache)
    pending_saves.report_all_allocations(scheduler)
    return cache


def _attach_unready(scheduler: interfaces.Scheduler, executor: object = None) -> SpanCache:
    manager = getattr(scheduler, "kv_cache_manager", None)
    objects = [executor, scheduler, manager, getattr(manager, "block_pool", None)]
    cache = SpanCache(scheduler, WrapperWatch(effect.PATCH_NAME, targets.ENGINE, objects))
    vars(scheduler)["span_cache"] = cache
    if getattr(scheduler, "connector", None) is not None:
        connector.attach(cache)
    return cache


def _start(engine: Any, scheduler: interfaces.Scheduler) -> None:
    cache, config = _attach_unready(scheduler, engine.model_executor), engine.vllm_config
    obstacle = _find_obstacle(cache) or wait_for_other_ranks(engine)
    reports = [] if obstacle else _run_self_check(engine)
    policy = arguments.gap_policy(config)
    paths = Rehearsal(isinstance(policy, QueryAware), all(one.max_context_tokens != 0 for one in reports))
    obstacle = obstacle or rehearsal.obstacle_in(reports) or rehearsal.run(engine, paths)
    if obstacle:
        cache.step_aside(obstacle.reason)
        if obstacle.reason is FallbackReason.WRAPPER_LOST:
            cache.lost_wrapper = obstacle.explanation
        _report(engine, obstacle)
        return
    limits = [report.max_context_tokens for report in reports if report.max_context_tokens is not None]
    if expands_contexts := any(report.expands_contexts for report in reports):
        limits.append(expansion.max_context_tokens(scheduler.scheduler_config.max_num_batched_tokens))
    if settings.DISCOVER.read():
        cache.index = discovery.index_for(config.model_config)
    attach(scheduler, policy, _anchor(config.model_config), min(limits, default=None), expands_contexts)
    engine.model_executor.span_cache = cache
    cache.lost_in_workers = functools.partial(_lost_in_workers, engine.model_executor)
    audit.attach(cache, engine)
    cache.weights = WeightWatch(cache, engine, offloading.attach(cache, engine.model_executor))
    _announce(config, reports)
    sharing.attach(cache, engine, paths)


def _find_obstacle(cache: SpanCache) -> Obstacle | None:
    (record,) = (record for record in registry.status() if record.name == effect.PATCH_NAME)
    if problem := cache.watch.check() or (record.reason if record.state == "failed" else ""):
        return Obstacle(FallbackReason.WRAPPER_LOST, problem)
    if missing := support.missing_attributes(cache.scheduler) or pending_saves.missing_attributes(
        cache.scheduler
    ):
        return Obstacle(FallbackReason.INCOMPATIBLE_VLLM, f"this vLLM has no {', '.join(missing)}")
    if missing := _targets_without_a_wrapper():
        return Obstacle(FallbackReason.INCOMPATIBLE_VLLM, f"this vLLM has no {', '.join(missing)}")
    in_scheduler = list(support.in_scheduler(cache.scheduler))
    # Recurrent layers also turn other things off, so they are named first.
    recurrent = [one for one in in_scheduler if one.reason is FallbackReason.MAMBA]
    return next(chain(recurrent, support.in_config(cache.scheduler.vllm_config), in_scheduler), None)


def _targets_without_a_wrapper() -> list[str]:
    """A build from source may lack any target that only some releases have, but not all of one's names."""
    installed = {layer.target.wrap for layer in layers_of(effect.PATCH_NAME)}
    return [target.attribute for target in targets.ENGINE if target.wrap not in installed]


def _run_self_check(engine: Any) -> list[Any]:
    from vllm_patches.spans.vllm_hooks.worker_start import prepare

    return engine.model_executor.collective_rpc(prepare, args=(block_sizes_of(engine.scheduler),))


def _lost_in_workers(executor: Any) -> str:
    return next(filter(None, executor.collective_rpc(worker.lost_wrapper_in)), "")


def _announce(config: Any, reports: Sequence[Any]) -> None:
    for failure in {report.kernel_failure for report in reports} - {""}:
        logger.warning("span_cache: using the torch splice, since the Triton kernel failed: %s", failure)
    if os.environ.get("VLLM_USE_RUST_FRONTEND", "0").strip() not in ("", "0"):
        logger.warning(
            "span_cache: patches do not reach vLLM's Rust front end, so cache_span has no effect and "
            "/metrics has no span counters; mark spans with span_starts, or unset VLLM_USE_RUST_FRONTEND"
        )
    methods = " and ".join(sorted({report.method for report in reports} - {""}))
    text = f"self-check passed (error {max(report.error for report in reports):.0e}), splicing with {methods}"
    if settings.DISCOVER.read():
        text += "; text that repeats is reused without markers"
    elif config.model_config.hf_config.model_type == "gpt_oss":
        text += "; the server renders this model's chats without a template, so mark spans with span_starts"
    if any(report.expands_contexts for report in reports):
        text += (
            "; this MLA backend expands the context for every run, so query_aware repairs at most "
            f"{expansion.MAX_PROBED_RUNS} runs"
        )
    note(effect.PATCH_NAME, "engine", text)
    logger.info("span_cache: %s", text)


def _report(engine: Any, obstacle: Obstacle) -> None:
    if obstacle.reason is FallbackReason.WRAPPER_LOST:
        problem = obstacle.explanation
        effect.report_none(problem)
    else:
        problem = (
            f"no span is reused with {engine.vllm_config.model_config.model}, since {obstacle.explanation}"
        )
        effect.report_none(problem, "unsupported")
    try:
        effect.stop_if_strict(problem)
    except RuntimeError:
        engine.model_executor.shutdown()
        raise


def _anchor(model_config: Any) -> list[int]:
    from vllm.tokenizers import cached_tokenizer_from_config

    tokenizer = cached_tokenizer_from_config(model_config)
    bos = getattr(tokenizer or model_config.hf_text_config, "bos_token_id", None)
    anchor = anchor_tokens(tokenizer, bos, model_config.max_model_len)
    return anchor if all(0 <= token < model_config.get_vocab_size() for token in anchor) else []
