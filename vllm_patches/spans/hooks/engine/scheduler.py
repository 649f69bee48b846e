"""Wrappers around vLLM's scheduler and KV cache manager. They only translate; the planner decides."""

import functools
from typing import Any

from vllm_patches.spans import messages
from vllm_patches.spans.engine.events import Change
from vllm_patches.spans.hooks import effect
from vllm_patches.spans.hooks.engine import start
from vllm_patches.spans.hooks.engine.adapters import is_running
from vllm_patches.spans.hooks.engine.cache import SpanCache, has_markers, span_cache_of, state_of
from vllm_patches.spans.interfaces import (
    KVCacheManager,
    ModelRunnerOutput,
    Original,
    Request,
    Scheduler,
    SchedulerOutput,
)


def add_request(original: Original, self: Scheduler, request: Request) -> Any:
    cache = span_cache_of(self)
    if cache is None and has_markers(request):
        cache = start.attach_after_missed_start(self, "Scheduler.get_kv_connector")
    if cache:
        cache.add_request(request)
    return original(self, request)


def schedule(original: Original, self: Scheduler, *args: Any, **kwargs: Any) -> Any:
    if cache := span_cache_of(self):
        cache.check_wrappers()
        for listener in cache.listeners:
            listener.step_began()
        if cache.has_planner and cache.background.jobs:
            return cache.background.schedule(functools.partial(original, self, *args, **kwargs))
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
    # With a connector, the first request with a plan can appear in the middle of a step.
    if not (cache and (cache.states or cache.background.jobs or cache.scheduler.connector is not None)):
        return original(self, request, num_new_tokens, *args, **kwargs)
    planner, num_slots = cache.planner, num_new_tokens
    if request.request_id in planner.pending.still_without_room:
        return None
    if planner.extra_rows_fill_the_batch() and num_new_tokens and not is_running(request):
        return None
    if allocation := planner.allocation(request.request_id):
        num_slots = allocation.num_new_tokens
        kwargs["reserved_blocks"] = kwargs.get("reserved_blocks", 0) + allocation.reserved_blocks
        # vLLM would publish up to its own count, which can be past a load's holes. The planner does it.
        kwargs["delay_cache_blocks"] = True
        if allocation.may_start_without_full_room:
            kwargs["full_sequence_must_fit"] = False
    blocks = cache.background.allocate(request, lambda: original(self, request, num_slots, *args, **kwargs))
    if blocks is not None:
        planner.allocated(request.request_id, num_new_tokens)
    elif allocation and not any(job.is_overdue for job in cache.background.jobs):
        planner.found_no_room(request.request_id, allocation)
    return blocks


def reset_prefix_cache(original: Original, self: KVCacheManager) -> bool:
    cache = span_cache_of(self)
    return cache.invalidate(Change.RESET, lambda: original(self)) if cache else original(self)


def commit(original: Original, self: Scheduler, scheduler_output: SchedulerOutput) -> Any:
    cache = span_cache_of(self)
    if cache and cache.has_planner:
        for new in scheduler_output.scheduled_new_reqs if cache.states else ():
            if state := cache.states.get(new.req_id):
                cache.planner.started(state, new.num_computed_tokens)
        if steps := cache.planner.commit(scheduler_output.num_scheduled_tokens):
            vars(scheduler_output)["span_steps"] = steps
        for listener in cache.listeners:
            listener.step_built(scheduler_output, steps)
    return original(self, scheduler_output)


def preempt(original: Original, self: Scheduler, request: Request, *args: Any, **kwargs: Any) -> Any:
    if (cache := span_cache_of(self)) and (state := state_of(self, request)):
        for listener in cache.listeners:
            listener.leaves_blocks(state, is_preempted=True)
        cache.planner.preempt(state)
    return original(self, request, *args, **kwargs)


def free_request(original: Original, self: Scheduler, request: Request, *args: Any, **kwargs: Any) -> Any:
    cache, state = span_cache_of(self), state_of(self, request)
    if cache and state:
        for listener in cache.listeners:
            listener.leaves_blocks(state, is_preempted=False)
    result = original(self, request, *args, **kwargs)
    if cache and state:
        for listener in cache.listeners:
            listener.finished(state)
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
    if (cache := span_cache_of(self)) is None:
        return original(self, scheduler_output, model_runner_output, *args, **kwargs)
    for listener in cache.listeners:
        listener.step_ran(scheduler_output, model_runner_output)
    for request_id, step in getattr(scheduler_output, "span_steps", {}).items():
        if step.question:
            scores = messages.pop_scores(model_runner_output.prompt_logprobs_dict, request_id)
            cache.planner.scored(request_id, step.question, scores)
    by_client = original(self, scheduler_output, model_runner_output, *args, **kwargs)
    if cache.lost_wrapper:
        effect.stop_if_strict(cache.lost_wrapper)
    for listener in cache.listeners:
        listener.step_ended()
    if cache.stats.outcomes:
        _send_outcomes(cache, by_client)
    if cache.stats.counts:
        _send_counts(cache, by_client)
    return by_client


def _send_outcomes(cache: SpanCache, by_client: dict[int, Any]) -> None:
    outcomes = cache.stats.outcomes
    for output in (output for one in by_client.values() for output in one.outputs):
        if outcome := outcomes.pop(output.request_id, None):
            messages.put_outcome(output, outcome)
    for aborted in [one for one in outcomes if one not in cache.scheduler.requests]:
        del outcomes[aborted]


def _send_counts(cache: SpanCache, by_client: dict[int, Any]) -> None:
    """Counts travel on an output. An engine that works with no request makes one, whose id nobody knows."""
    from vllm.v1.engine import EngineCoreOutput

    counts = cache.stats.counts
    if some := next((one.outputs for one in by_client.values() if one.outputs), None):
        messages.put_counts(some[0], counts)
    elif cache.has_planner and cache.background.jobs and by_client and not cache.scheduler.requests:
        carrier = EngineCoreOutput("\0span-counts", [])
        messages.put_counts(carrier, {**counts, messages.NO_REQUEST_OUTPUTS: 1})
        next(iter(by_client.values())).outputs = [carrier]
    else:
        return
    counts.clear()
