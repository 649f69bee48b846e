"""The engine's start: decide whether this model can be spliced, and say so.

An engine in a process of its own loads plugins from inside `EngineCore.__init__`, so a wrapper on that method
would miss the only call. Ray also copies the engine's other methods into its actor class before plugins load.
So the start hangs on a method of the scheduler, which the engine's constructor calls once it has built one.
"""

import functools
import traceback
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from vllm_patches.core import front_end, objects
from vllm_patches.core.install import layers_of
from vllm_patches.core.log import logger
from vllm_patches.core.notes import note
from vllm_patches.core.registry import registry
from vllm_patches.core.watch import WrapperWatch
from vllm_patches.spans import interfaces
from vllm_patches.spans.engine.admission import Admission
from vllm_patches.spans.engine.events import Change
from vllm_patches.spans.engine.planner import Planner
from vllm_patches.spans.fallbacks import FallbackReason, Obstacle
from vllm_patches.spans.feature import PATCH_NAME, Feature
from vllm_patches.spans.hooks import effect, selection, support, targets
from vllm_patches.spans.hooks.config import arguments
from vllm_patches.spans.hooks.engine import rehearsal
from vllm_patches.spans.hooks.engine.adapters import LimitsAdapter, PoolAdapter, block_sizes_of
from vllm_patches.spans.hooks.engine.background import Background
from vllm_patches.spans.hooks.engine.cache import SpanCache, span_cache_of
from vllm_patches.spans.hooks.engine.cached_blocks import CachedBlocks
from vllm_patches.spans.hooks.engine.data_parallel import wait_for_other_ranks
from vllm_patches.spans.hooks.engine.listeners import Listeners
from vllm_patches.spans.hooks.worker import runner
from vllm_patches.spans.interfaces import Original
from vllm_patches.spans.planning.anchor import anchor_tokens
from vllm_patches.spans.planning.policies import GapPolicy
from vllm_patches.spans.planning.question import turns_of
from vllm_patches.spans.planning.rehearsal import Rehearsal
from vllm_patches.spans.planning.staging import Stager

# vLLM's own ways to update the weights. A trainer may bring others, which `workers_were_called` is for.
_WEIGHT_UPDATES = ("reload_weights", "update_weights", "finish_weight_update")


def initialize_kv_caches(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    from vllm.v1.core.sched.scheduler import Scheduler

    result = original(self, *args, **kwargs)
    registry.set_without_effect(PATCH_NAME, None)
    scheduler_class = self.vllm_config.scheduler_config.get_scheduler_cls()
    if not issubclass(scheduler_class, Scheduler):
        problem = f"its scheduler, {scheduler_class.__name__}, does not extend vLLM's"
        _report(self, Obstacle(FallbackReason.CONFIGURATION, problem))
    return result


def get_kv_connector(original: Original, self: interfaces.Scheduler) -> Any:
    if span_cache_of(self) is None:
        engine = _engine_under_construction()
        if engine is None:
            attach_after_missed_start(self, "Scheduler.get_kv_connector")
        else:
            _start(engine, self)
    return original(self)


def _engine_under_construction() -> Any:
    from vllm.v1.engine.core import EngineCore

    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "__init__")
    built = (frame.f_locals.get("self") for frame in frames)
    return next((one for one in built if isinstance(one, EngineCore)), None)


def attach_after_missed_start(scheduler: interfaces.Scheduler, method: str) -> SpanCache:
    """So that requests with spans are at least counted."""
    cache = _attach_unready(scheduler)
    Listeners(cache, selection.wanted(scheduler))
    cache.lost_wrapper = cache.watch.check() or f"the engine started without calling the patched {method}"
    cache.step_aside(FallbackReason.WRAPPER_LOST)
    effect.report_none(cache.lost_wrapper)
    effect.stop_if_strict(cache.lost_wrapper)
    return cache


def attach(
    scheduler: interfaces.Scheduler,
    policy: GapPolicy,
    anchor: Sequence[int],
    features: Iterable[Feature],
    max_context_tokens: int | None = None,
) -> SpanCache:
    """Make a scheduler splice, with no engine around it and whatever its model can do."""
    cache = _attach_unready(scheduler)
    listeners = Listeners(cache, features)
    _make_ready(cache, policy, anchor, max_context_tokens)
    listeners.start()
    return cache


def _attach_unready(scheduler: interfaces.Scheduler, engine: Any = None) -> SpanCache:
    holders = [engine and engine.model_executor, scheduler, getattr(scheduler, "kv_cache_manager", None)]
    cache = vars(scheduler)["span_cache"] = SpanCache(
        scheduler, WrapperWatch(PATCH_NAME, targets.IN_ENGINE, holders), engine
    )
    return cache


def _make_ready(
    cache: SpanCache, policy: GapPolicy, anchor: Sequence[int], max_context_tokens: int | None
) -> None:
    scheduler = cache.scheduler
    pool, vocab_size = PoolAdapter(scheduler), scheduler.vllm_config.model_config.get_vocab_size()
    stager = Stager(len(anchor), len(anchor) % pool.block_size, support.keeps_whole_blocks(scheduler))
    cache.admission = Admission(
        pool, policy, anchor, scheduler.max_model_len, vocab_size, stager, cache.listeners
    )
    cache.planner = Planner(cache.states, pool, LimitsAdapter(scheduler), cache.stats, max_context_tokens)
    cache.cached_blocks = CachedBlocks(scheduler.kv_cache_manager.block_pool, pool.block_sizes.lanes)
    cache.background = Background(scheduler, cache.engine, pool.drafting)
    vars(scheduler.kv_cache_manager)["span_cache"] = cache


def _start(engine: Any, scheduler: interfaces.Scheduler) -> None:
    cache, config = _attach_unready(scheduler, engine), engine.vllm_config
    listeners, policy = Listeners(cache, selection.wanted(scheduler)), arguments.gap_policy(config)
    obstacle = _find_obstacle(cache) or listeners.obstacle or wait_for_other_ranks(engine)
    reports = [] if obstacle else _run_self_check(engine, listeners.available)
    limit = min(
        (one.max_context_tokens for one in reports if one.max_context_tokens is not None), default=None
    )
    cache.rehearsal = Rehearsal(policy.probes, has_extra_rows=limit != 0)
    obstacle = obstacle or rehearsal.obstacle_in(reports) or rehearsal.run(engine, cache.rehearsal)
    if not obstacle:
        _make_ready(cache, policy, anchor_of(config.model_config), limit)
        teach_template(cache)
        engine.model_executor.span_cache = cache
        cache.lost_in_workers = functools.partial(_lost_in_workers, engine.model_executor)
        # The engine's method takes its clients' calls. Those that the engine makes itself go past it.
        objects.wrap(PATCH_NAME, "", engine, "collective_rpc", functools.partial(_call_workers, cache))
        listeners.start()
    if obstacle := obstacle or listeners.obstacle:
        cache.step_aside(obstacle.reason)
        if obstacle.reason is FallbackReason.WRAPPER_LOST:
            cache.lost_wrapper = obstacle.explanation
        _report(engine, obstacle)
    else:
        _announce(cache, reports)


def _call_workers(cache: SpanCache, original: Original, method: object, *args: Any, **kwargs: Any) -> Any:
    for listener in cache.listeners:
        listener.workers_were_called()
    if method in _WEIGHT_UPDATES:
        cache.invalidate(Change.WEIGHTS)
    return original(method, *args, **kwargs)


def _find_obstacle(cache: SpanCache) -> Obstacle | None:
    (record,) = (record for record in registry.status() if record.name == PATCH_NAME)
    if problem := cache.watch.check() or (record.reason if record.state == "failed" else ""):
        return Obstacle(FallbackReason.WRAPPER_LOST, problem)
    if missing := support.missing_attributes(cache.scheduler):
        return Obstacle(FallbackReason.INCOMPATIBLE_VLLM, f"this vLLM has no {', '.join(missing)}")
    if missing := _targets_without_a_wrapper():
        return Obstacle(FallbackReason.INCOMPATIBLE_VLLM, f"this vLLM has no {', '.join(missing)}")
    scheduler, config = cache.scheduler, cache.scheduler.vllm_config
    # Recurrent layers also turn other things off, so they are named first.
    recurrent = selection.obstacles_in(config, selection.traits_of_the_cache(scheduler))
    return next(chain(recurrent, support.in_config(config), support.in_scheduler(scheduler)), None)


def _targets_without_a_wrapper() -> list[str]:
    """A build from source may lack any target that only some releases have, but not all of one's names."""
    installed = {layer.target.wrap for layer in layers_of(PATCH_NAME)}
    return [
        target.attribute
        for target in targets.CORE
        if target in targets.IN_ENGINE and target.wrap not in installed
    ]


def _run_self_check(engine: Any, features: Iterable[Feature]) -> list[Any]:
    from vllm_patches.spans.hooks.worker.start import prepare

    in_workers = [(feature.name, feature.worker) for feature in features if feature.worker]
    return engine.model_executor.collective_rpc(prepare, args=(block_sizes_of(engine.scheduler), in_workers))


def _lost_in_workers(executor: Any) -> str:
    return next(filter(None, executor.collective_rpc(runner.lost_wrapper_in)), "")


def _announce(cache: SpanCache, reports: Sequence[Any]) -> None:
    for failure in {report.kernel_failure for report in reports} - {""}:
        logger.warning("span_cache: using the torch splice, since the Triton kernel failed: %s", failure)
    for failure in {report.scoring_failure for report in reports} - {""}:
        logger.warning("span_cache: scoring probes in torch, since the Triton kernel failed: %s", failure)
    if front_end.is_rust():
        logger.warning("span_cache: %s", targets.BEHIND_RUST)
    cache.stats.counts.update(["active", *(f"settings:{one}" for one in _settings(cache))])
    methods = " and ".join(sorted({report.method for report in reports} - {""}))
    text = f"self-check passed (error {max(report.error for report in reports):.0e}), splicing with {methods}"
    if cache.scheduler.vllm_config.model_config.hf_config.model_type == "gpt_oss":
        text += "; the server renders this model's chats without a template, so mark spans with span_starts"
    text = "; ".join(filter(None, [text, *(one.announcement() for one in cache.features.values())]))
    note(PATCH_NAME, "engine", text)
    logger.info("span_cache: %s", text)


def _settings(cache: SpanCache) -> list[str]:
    """No text is among them, since that may be a key or a path."""
    policy, (patch,) = cache.admission.policy, (one for one in registry.patches if one.name == PATCH_NAME)
    given = {one.name: one.read() for one in patch.settings if one.text()}
    given |= {f"policy.{name}": value for name, value in vars(policy).items()}
    numbers = (f"{name}={value}" for name, value in given.items() if isinstance(value, int | float))
    return [f"policy={type(policy).__name__}", *numbers]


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


def _tokenizer(model_config: Any) -> Any:
    from vllm.tokenizers import cached_tokenizer_from_config

    return cached_tokenizer_from_config(model_config)


def teach_template(cache: SpanCache) -> None:
    stager, tokenizer = cache.admission.stager, _tokenizer(cache.scheduler.vllm_config.model_config)
    stager.turns, stager.decode = turns_of(tokenizer), tokenizer.decode if tokenizer else None


def anchor_of(model_config: Any) -> list[int]:
    tokenizer = _tokenizer(model_config)
    bos = getattr(tokenizer or model_config.hf_text_config, "bos_token_id", None)
    anchor = anchor_tokens(tokenizer, bos, model_config.max_model_len)
    return anchor if all(0 <= token < model_config.get_vocab_size() for token in anchor) else []
