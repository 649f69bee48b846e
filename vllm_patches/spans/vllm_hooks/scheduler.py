"""Wrappers around vLLM's scheduler and KV cache manager. They only translate; the planner decides."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from vllm_patches.spans.planning.policies import GapPolicy
from vllm_patches.spans.prompt import markers
from vllm_patches.spans.scheduler.admission import Fallback, Intake, Job
from vllm_patches.spans.scheduler.planner import Planner
from vllm_patches.spans.scheduler.stats import Tally
from vllm_patches.spans.vllm_hooks import connector, metrics

Original = Callable[..., Any]


@dataclass(frozen=True)
class SpanCache:
    intake: Intake
    planner: Planner
    tally: Tally
    has_connector: bool


def attach(scheduler: Any, policy: GapPolicy, anchor: Sequence[int], obstacle: str = "") -> None:
    tally = Tally(already_said=obstacle)
    planner = Planner(scheduler, tally)
    cache = SpanCache(
        Intake(scheduler, policy, anchor, obstacle), planner, tally, scheduler.connector is not None
    )
    scheduler.span_cache = scheduler.kv_cache_manager.span_cache = cache
    if scheduler.connector is not None:
        connector.attach(scheduler, planner.jobs, can_fill_holes=not obstacle)


def _job(owner: Any, request: Any) -> Job | None:
    cache = getattr(owner, "span_cache", None)
    return cache.planner.jobs.get(request.request_id) if cache else None


def add_request(original: Original, self: Any, request: Any) -> Any:
    cache = getattr(self, "span_cache", None)
    keys = request.sampling_params and request.sampling_params.extra_args
    if cache and keys and not markers.KEYS.isdisjoint(keys) and request.request_id not in self.requests:
        try:
            if job := cache.intake.admit(request):
                cache.planner.jobs[request.request_id] = job
        except Fallback as fallback:
            cache.tally.fell_back(request, fallback)
    return original(self, request)


def size_step(
    original: Original, self: Any, request: Any, num_computed_tokens: int, num_new_tokens: int
) -> int:
    """vLLM's last word on how many tokens a request gets, whether it is running or waiting."""
    offered = original(self, request, num_computed_tokens, num_new_tokens)
    cache = getattr(self, "span_cache", None)
    job = cache and cache.planner.jobs.get(request.request_id)
    return cache.planner.draft(job, num_computed_tokens, offered) if cache and job and offered else offered


def allocate_slots(
    original: Original, self: Any, request: Any, num_new_tokens: int, *args: Any, **kwargs: Any
) -> Any:
    cache = getattr(self, "span_cache", None)
    # A connector's holes can make the first job in the middle of a step.
    if cache and (cache.planner.jobs or cache.has_connector):
        return cache.planner.allocate(original, request, num_new_tokens, *args, **kwargs)
    return original(self, request, num_new_tokens, *args, **kwargs)


def cache_blocks(original: Original, self: Any, request: Any, num_computed_tokens: int) -> Any:
    """vLLM publishes what a connector has loaded as soon as it arrives, holes and all."""
    job = _job(self, request)
    if job and job.rewind is not None:
        num_computed_tokens = min(num_computed_tokens, job.rewind)
    return original(self, request, num_computed_tokens)


def commit(original: Original, self: Any, scheduler_output: Any) -> Any:
    if cache := getattr(self, "span_cache", None):
        for new in scheduler_output.scheduled_new_reqs:
            if job := cache.planner.jobs.get(new.req_id):
                cache.tally.admitted(job, new.num_computed_tokens)
        cache.planner.commit(scheduler_output)
    return original(self, scheduler_output)


def preempt(original: Original, self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    if job := _job(self, request):
        self.span_cache.planner.preempt(job)
    return original(self, request, *args, **kwargs)


def free_request(original: Original, self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(self, request, *args, **kwargs)
    if job := _job(self, request):
        self.span_cache.planner.finish(job)
    return result


def update_from_output(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    outputs = original(self, *args, **kwargs)
    cache = getattr(self, "span_cache", None)
    if cache and cache.tally.counts:
        metrics.send(cache.tally.counts, outputs.values())
    return outputs
