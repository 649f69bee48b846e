"""KV connectors: keeping approximate requests from them, and filling the holes in what they load.

A connector may key KV on a prompt's tokens alone, so it must never hear of a request that has spliced KV.
"""

import functools
from collections.abc import Iterable
from typing import Any

from vllm_patches.core.log import logger
from vllm_patches.spans.engine.request_state import RequestState
from vllm_patches.spans.features.connectors import loads, pending_saves
from vllm_patches.spans.hooks import compat, support
from vllm_patches.spans.hooks.engine.adapters import RequestAdapter
from vllm_patches.spans.hooks.engine.cache import SpanCache, span_cache_of, state_of
from vllm_patches.spans.hooks.engine.listener import Listener
from vllm_patches.spans.hooks.outputs import without
from vllm_patches.spans.interfaces import KVCacheManager, Original, Request, Scheduler, SchedulerOutput
from vllm_patches.spans.planning import intervals
from vllm_patches.spans.planning.progress import RUNNING_PHASES

# The connector's methods that take a request, and what each answers for one that is kept from it.
_ANSWERS_FOR_HIDDEN = {
    "on_new_request": None,
    "may_load_async": False,
    "get_num_new_matched_tokens": (0, False),
    "update_state_after_alloc": None,
}


class Connectors(Listener):
    def attach(self) -> None:
        """Also where nothing is spliced, since a load must then end before its first hole."""
        connector = self.scheduler.connector
        # Requests with spliced KV that were preempted since the connector was last shown a step.
        self.preempted_ids: set[str] = set()
        if hasattr(connector, "get_computed_token_gaps"):
            self.wrap(
                connector, "get_num_new_matched_tokens", functools.partial(_match_with_holes, self.cache)
            )
        for name, answer in _ANSWERS_FOR_HIDDEN.items():
            if hasattr(connector, name):
                self.wrap(connector, name, functools.partial(self._unless_hidden, answer))
                self.cache.watch.add_own(connector, name)
        pending_saves.check(connector)

    def start(self) -> None:
        pending_saves.report_all_allocations(self)

    def leaves_blocks(self, state: RequestState, is_preempted: bool) -> None:
        if is_preempted and state.plan.is_approximate:
            self.preempted_ids.add(state.request.request_id)

    def _unless_hidden(
        self, answer: object, original: Original, request: Request, *args: Any, **kwargs: Any
    ) -> Any:
        state = self.cache.states.get(request.request_id)
        return answer if state and state.plan.is_approximate else original(request, *args, **kwargs)


def _match_with_holes(
    cache: SpanCache, original: Original, request: Request, num_computed_tokens: int
) -> tuple[int | None, bool]:
    # A request that was matched before, and then had to wait, is matched afresh.
    cache.states.pop(request.request_id, None)
    num_matched, is_async = original(request, num_computed_tokens)
    if not num_matched or compat.skips_external_kv(request):
        return num_matched, is_async
    scheduler, load_end = cache.scheduler, num_computed_tokens + num_matched
    try:
        gaps = intervals.checked(
            scheduler.connector.get_computed_token_gaps(request) or [], request.num_tokens
        )
    except Exception as error:
        logger.warning("span_cache: nothing is loaded, since get_computed_token_gaps failed: %r", error)
        return 0, False
    holes = intervals.clip(gaps, num_computed_tokens, load_end)
    if holes and not _can_fill_holes(cache, request):
        first_hole = holes[0][0]
        num_matched = max(first_hole - first_hole % scheduler.block_size - num_computed_tokens, 0)
        return num_matched, is_async and num_matched > 0
    if holes and scheduler.vllm_config.speculative_config and load_end >= request.num_tokens - 1:
        # vLLM pads a single remaining token with drafts, and then insists on a step of just that size.
        load_end = (request.num_tokens - 2) // scheduler.block_size * scheduler.block_size
        num_matched = max(load_end - num_computed_tokens, 0)
        holes, is_async = intervals.clip(holes, num_computed_tokens, load_end), is_async and num_matched > 0
    if holes:
        cache.states[request.request_id] = loads.matched(RequestAdapter(request, scheduler), holes, load_end)
    return num_matched, is_async


def _can_fill_holes(cache: SpanCache, request: Request) -> bool:
    params = request.sampling_params
    is_plain_text = not request.mm_features and request.prompt_embeds is None and not request.resumable
    return (
        not cache.obstacle
        # With a sliding window, vLLM allocates no blocks for the early holes.
        and support.cache_kinds(cache.scheduler) == {"FullAttentionManager"}
        and is_plain_text
        and params is not None
        and params.prompt_logprobs is None
    )


def build_meta(
    original: Original, self: Scheduler, connector: object, scheduler_output: SchedulerOutput
) -> Any:
    cache = span_cache_of(self)
    listener = cache and cache.features.get("connectors")
    if not (cache and listener and (cache.states or listener.preempted_ids)):
        return original(self, connector, scheduler_output)
    hidden = {request_id for request_id, state in cache.states.items() if state.plan.is_approximate}
    view = without(scheduler_output, hidden)
    view.preempted_req_ids = (view.preempted_req_ids or set()) - listener.preempted_ids
    listener.preempted_ids.clear()
    pending = cache.planner.pending
    for request_id in pending.proposals.keys() & view.num_scheduled_tokens.keys():
        # A connector saves up to the computed plus the scheduled tokens. With 208 loaded, 24 in holes and 4
        # new ones, 28 are scheduled, but the prompt ends at 212. So it is shown only the 4.
        end = pending.proposals[request_id].walk.end
        view.num_scheduled_tokens[request_id] = max(end - pending.progress[request_id].num_computed_tokens, 0)
    view.total_num_scheduled_tokens = sum(view.num_scheduled_tokens.values())
    return original(self, connector, view)


def cache_blocks(original: Original, self: KVCacheManager, request: Request, num_computed_tokens: int) -> Any:
    if state := state_of(self, request):
        num_computed_tokens = loads.num_publishable_tokens(state, num_computed_tokens)
    return original(self, request, num_computed_tokens)


def request_finished(original: Original, self: Scheduler, request: Request) -> Any:
    state = state_of(self, request)
    return (False, None) if state and state.plan.is_approximate else original(self, request)


def loading_ended(original: Original, self: Scheduler, request: Request) -> Any:
    result = original(self, request)
    if state := state_of(self, request):
        loads.arrived(state)
    return result


def find_failed_loads(
    original: Original,
    self: Scheduler,
    requests: Iterable[Request],
    invalid_block_ids: set[int],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """vLLM looks for failed blocks below a request's computed tokens, less those of the steps under way.

    Those include our holes. With 208 loaded and 28 scheduled it would look below 212 - 28 = 184, and miss the
    end of the load. So for this call, only the tokens past the load count as under way.
    """
    cache = span_cache_of(self)
    if cache is None:
        return original(self, requests, invalid_block_ids, *args, **kwargs)
    running = {key: state for key, state in cache.states.items() if state.phase in RUNNING_PHASES}
    past_the_load = {
        key: state.request.num_computed_tokens - state.plan.load_end
        for key, state in running.items()
        if state.plan.holes
    }
    result = compat.find_failed_loads(
        original, self, past_the_load, requests, invalid_block_ids, *args, **kwargs
    )
    for key in result[0] & running.keys():
        loads.failed(running[key], cache.planner)
    return result
