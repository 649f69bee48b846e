"""KV connectors: keeping approximate requests from them, and filling the holes in what they load.

A connector may key KV on a prompt's tokens alone, so it never hears of a request that has spliced KV.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from vllm_patches.core.log import logger
from vllm_patches.spans.planning import plan
from vllm_patches.spans.scheduler.admission import Job
from vllm_patches.spans.vllm_hooks.outputs import without

Original = Callable[..., Any]

_ANSWERS_FOR_HIDDEN = {
    "on_new_request": None,
    "may_load_async": False,
    "get_num_new_matched_tokens": (0, False),
    "update_state_after_alloc": None,
}


def attach(scheduler: Any, jobs: dict[str, Job], can_fill_holes: bool) -> None:
    """On the instance, because every connector has a class of its own."""
    connector = scheduler.connector
    if hasattr(connector, "get_computed_token_gaps"):
        managers = scheduler.kv_cache_manager.coordinator.single_type_managers
        # With a sliding window, vLLM allocates no blocks for the early holes.
        can_fill_holes &= all(type(manager).__name__ == "FullAttentionManager" for manager in managers)
        connector.get_num_new_matched_tokens = functools.partial(
            _match, connector.get_num_new_matched_tokens, scheduler, jobs, can_fill_holes
        )
    for name, answer in _ANSWERS_FOR_HIDDEN.items():
        if hasattr(connector, name):
            setattr(
                connector, name, functools.partial(_unless_hidden, getattr(connector, name), jobs, answer)
            )


def _unless_hidden(
    original: Original, jobs: dict[str, Job], answer: Any, request: Any, *args: Any, **kwargs: Any
) -> Any:
    job = jobs.get(request.request_id)
    return answer if job and job.documents else original(request, *args, **kwargs)


def _match(
    original: Original,
    scheduler: Any,
    jobs: dict[str, Job],
    can_fill: bool,
    request: Any,
    num_computed_tokens: int,
) -> tuple[int | None, bool]:
    jobs.pop(request.request_id, None)
    matched, is_async = original(request, num_computed_tokens)
    params = request.sampling_params
    if not matched or getattr(request, "skip_reading_external_kv", False):
        return matched, is_async
    loaded = num_computed_tokens + matched
    try:
        gaps = plan.intervals(scheduler.connector.get_computed_token_gaps(request) or [], request.num_tokens)
    except Exception as error:
        logger.warning("span_cache: nothing is loaded, since get_computed_token_gaps failed: %r", error)
        return 0, False
    holes = [
        (max(a, num_computed_tokens), min(b, loaded))
        for a, b in gaps
        if a < loaded and b > num_computed_tokens
    ]
    if not holes:
        return matched, is_async
    first = holes[0][0]
    text_only = params and not request.mm_features and request.prompt_embeds is None and not request.resumable
    if not (can_fill and text_only and params.prompt_logprobs is None):
        matched = max(first - first % scheduler.block_size - num_computed_tokens, 0)
        return matched, is_async and matched > 0
    job = jobs[request.request_id] = Job(request, [], holes=holes, rewind=first)
    _loaded_up_to(job, loaded)
    return matched, is_async


def _loaded_up_to(job: Job, loaded: int) -> None:
    job.loaded = loaded
    end = min(loaded, job.request.num_tokens - 1)
    job.skips = [plan.Skip(*kept) for kept in plan.subtract(job.holes[0][0], end, job.holes)]


def _jobs(scheduler: Any) -> dict[str, Job]:
    cache = getattr(scheduler, "span_cache", None)
    return cache.planner.jobs if cache else {}


def build_meta(original: Original, self: Any, connector: Any, scheduler_output: Any) -> Any:
    jobs = _jobs(self)
    if not jobs:
        return original(self, connector, scheduler_output)
    hidden = {key for key, job in jobs.items() if job.documents}
    view = without(scheduler_output, hidden)
    view.preempted_req_ids = (view.preempted_req_ids or set()) - hidden
    for key, draft in self.span_cache.planner.drafts.items():
        if key in view.num_scheduled_tokens:
            # Connectors save up to the computed tokens plus the scheduled ones, so holes must not be added.
            view.num_scheduled_tokens[key] = max(draft.walk.end - draft.seen, 0)
    view.total_num_scheduled_tokens = sum(view.num_scheduled_tokens.values())
    return original(self, connector, view)


def request_finished(original: Original, self: Any, request: Any) -> Any:
    job = _jobs(self).get(request.request_id)
    return (False, None) if job and job.documents else original(self, request)


def loading_ended(original: Original, self: Any, request: Any) -> Any:
    """After an asynchronous load, which may have failed part of the way."""
    result = original(self, request)
    if job := _jobs(self).get(request.request_id):
        _loaded_up_to(job, min(job.loaded, request.num_computed_tokens))
    return result


def find_failed_loads(
    original: Original,
    self: Any,
    requests: Iterable[Any],
    invalid_block_ids: set[int],
    num_scheduled_tokens: dict[str, int],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """vLLM takes a load to end where the step's tokens began, which holes make untrue."""
    scheduled = dict(num_scheduled_tokens)
    filling = {key: job for key, job in _jobs(self).items() if job.holes and job.rewind is None}
    for key, job in filling.items():
        scheduled[key] = min(scheduled.get(key, 0), job.request.num_computed_tokens - job.loaded)
    result = original(self, requests, invalid_block_ids, scheduled, *args, **kwargs)
    for key in result[0] & filling.keys():
        job = filling[key]
        job.request.num_computed_tokens = min(job.request.num_computed_tokens, job.holes[0][0])
        job.skips, job.loaded, job.standing_in = [], 0, True
    return result
