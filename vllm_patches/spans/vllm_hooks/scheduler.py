"""Wrappers around vLLM's scheduler and KV cache manager. They only translate; the planner decides."""

import functools
from collections.abc import Callable
from typing import Any

from vllm_patches.spans.scheduler import loads
from vllm_patches.spans.vllm_hooks import effect, engine_start, headers, probe, speculation
from vllm_patches.spans.vllm_hooks.adapters import is_running
from vllm_patches.spans.vllm_hooks.engine import SpanCache, has_markers, span_cache_of, state_of
from vllm_patches.spans.vllm_hooks.interfaces import (
    KVCacheManager,
    ModelRunnerOutput,
    Request,
    Scheduler,
    SchedulerOutput,
)

Original = Callable[..., Any]


def add_request(original: Original, self: Scheduler, request: Request) -> Any:
    cache = span_cache_of(self)
    if cache is None and has_markers(request):
        cache = engine_start.attach_after_missed_start(self, "Scheduler.get_kv_connector")
    if cache:
        cache.add_request(request)
    return original(self, request)


def schedule(original: Original, self: Scheduler, *args: Any, **kwargs: Any) -> Any:
    if cache := span_cache_of(self):
        cache.check_wrappers()
        if cache.weights:
            cache.weights.before_step()
        if cache.librarian:
            original = functools.partial(cache.librarian.schedule, original)
        if cache.auditor:
            return cache.auditor.schedule(functools.partial(original, self, *args, **kwargs))
    return original(self, *args, **kwargs)


def size_step(
    original: Original, self: Scheduler, request: Request, num_computed_tokens: int, num_new_tokens: int
) -> int:
    """vLLM's last word on how many tokens a request gets, whether it is running or waiting."""
    offered = original(self, request, num_computed_tokens, num_new_tokens)
    cache = getattr(self, "span_cache", None)
    state = cache and cache.states.get(request.request_id)
    return (
        cache.planner.propose(state, num_computed_tokens, offered) if cache and state and offered else offered
    )


def allocate_slots(
    original: Original, self: KVCacheManager, request: Request, num_new_tokens: int, *args: Any, **kwargs: Any
) -> Any:
    cache = getattr(self, "span_cache", None)
    if cache and cache.states and request.request_id in cache.planner.pending.still_without_room:
        return None
    if cache and cache.auditor and cache.auditor.queue.attempt:
        original = functools.partial(cache.auditor.allocate_or_make_room, original)
    if cache and cache.librarian:
        original = functools.partial(cache.librarian.allocate_or_make_room, original)
    # With a connector, the first request with a plan can appear in the middle of a step.
    if not (cache and (cache.states or cache.has_connector)):
        return original(self, request, num_new_tokens, *args, **kwargs)
    planner, num_slots = cache.planner, num_new_tokens
    if planner.extra_rows_fill_the_batch() and num_new_tokens and not is_running(request):
        return None
    if allocation := planner.allocation(request.request_id):
        num_slots = allocation.num_new_tokens
        kwargs["reserved_blocks"] = kwargs.get("reserved_blocks", 0) + allocation.reserved_blocks
        # vLLM would publish up to its own count, which can be past a load's holes. The planner does it.
        kwargs["delay_cache_blocks"] = True
        if allocation.may_start_without_full_room:
            kwargs["full_sequence_must_fit"] = False
    blocks = original(self, request, num_slots, *args, **kwargs)
    if blocks is not None:
        planner.allocated(request.request_id, num_new_tokens)
    elif allocation and not (cache.librarian and cache.librarian.library.loader.is_overdue):
        planner.found_no_room(request.request_id, allocation)
    return blocks


def cache_blocks(original: Original, self: KVCacheManager, request: Request, num_computed_tokens: int) -> Any:
    if state := state_of(self, request):
        num_computed_tokens = loads.num_publishable_tokens(state, num_computed_tokens)
    return original(self, request, num_computed_tokens)


def reset_prefix_cache(original: Original, self: KVCacheManager) -> bool:
    """The cache is reset when the weights change, and those decide what a probe chooses."""
    cache = span_cache_of(self)
    if cache and cache.weights:
        original = functools.partial(cache.weights.reset_prefix_cache, original)
    if cache and cache.librarian:
        original = functools.partial(cache.librarian.reset_prefix_cache, original)
    was_reset = original(self)
    if was_reset and cache and cache.inventory:
        cache.inventory.catalogue.pool_was_emptied()
        cache.planner.probes.forget_choices()
        if cache.index:
            cache.index.forget_prompts()
    return was_reset


def commit(original: Original, self: Scheduler, scheduler_output: SchedulerOutput) -> Any:
    cache = span_cache_of(self)
    if cache and hasattr(cache, "planner"):
        for new in scheduler_output.scheduled_new_reqs if cache.states else ():
            if state := cache.states.get(new.req_id):
                cache.planner.started(state, new.num_computed_tokens)
        if steps := cache.planner.commit(scheduler_output.num_scheduled_tokens):
            vars(scheduler_output)["span_steps"] = steps
            speculation.correct_drafts(scheduler_output, steps)
    return original(self, scheduler_output)


def preempt(original: Original, self: Scheduler, request: Request, *args: Any, **kwargs: Any) -> Any:
    if (cache := span_cache_of(self)) and (state := state_of(self, request)):
        if cache.inventory:
            cache.inventory.leaves_blocks(state)
        if cache.has_connector and state.plan.is_approximate:
            cache.preempted_ids.add(request.request_id)
        cache.planner.preempt(state)
    return original(self, request, *args, **kwargs)


def free_request(original: Original, self: Scheduler, request: Request, *args: Any, **kwargs: Any) -> Any:
    cache, state = span_cache_of(self), state_of(self, request)
    if cache and state and cache.inventory:
        cache.inventory.leaves_blocks(state)
    result = original(self, request, *args, **kwargs)
    if cache and state:
        if cache.auditor:
            cache.auditor.finished(request)
        cache.planner.finish(state)
    return result


def update_from_output(
    original: Original,
    self: Scheduler,
    scheduler_output: SchedulerOutput,
    model_runner_output: ModelRunnerOutput,
    *args: Any,
    **kwargs: Any,
) -> Any:
    cache = span_cache_of(self)
    if cache and cache.auditor:
        scheduler_output = cache.auditor.read_results(scheduler_output, model_runner_output)
    for request_id, step in getattr(scheduler_output, "span_steps", {}).items():
        if cache and step.question:
            scores = probe.pop_scores(model_runner_output, request_id)
            cache.planner.probes.scored(request_id, step.question, scores)
    by_client = original(self, scheduler_output, model_runner_output, *args, **kwargs)
    if cache:
        if cache.lost_wrapper:
            effect.stop_if_strict(cache.lost_wrapper)
        if cache.librarian:
            cache.librarian.after_step()
        elif cache.inventory:
            cache.inventory.update_gauges()
        if cache.stats.counts:
            _send_counts(cache, by_client)
    return by_client


def _send_counts(cache: SpanCache, by_client: dict[int, Any]) -> None:
    """Counts travel on an output. An engine that works with no request makes one, whose id nobody knows."""
    from vllm.v1.engine import EngineCoreOutput

    counts = cache.stats.counts
    if some := next((one.outputs for one in by_client.values() if one.outputs), None):
        headers.put_counts(some[0], counts)
    elif (cache.auditor or cache.librarian) and by_client and not cache.scheduler.requests:
        carrier = EngineCoreOutput("\0span-counts", [])
        headers.put_counts(carrier, {**counts, headers.NO_REQUEST_OUTPUTS: 1})
        next(iter(by_client.values())).outputs = [carrier]
    else:
        return
    counts.clear()
