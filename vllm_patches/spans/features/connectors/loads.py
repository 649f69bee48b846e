"""Loads of a KV connector that have holes. The request is taken back to the first hole, and the planner
then computes the holes and passes over what was loaded between them."""

from collections.abc import Sequence

from vllm_patches.spans.engine import leases
from vllm_patches.spans.engine.interfaces import Request
from vllm_patches.spans.engine.planner import Planner
from vllm_patches.spans.engine.request_state import RequestState
from vllm_patches.spans.planning.intervals import Interval
from vllm_patches.spans.planning.plan import Plan, plan_load
from vllm_patches.spans.planning.progress import Event, Phase


def matched(request: Request, holes: Sequence[Interval], load_end: int) -> RequestState:
    state = RequestState(request, plan_load(request.num_prompt_tokens, request.num_tokens, holes, load_end))
    state.on(Event.LOAD_MATCHED)
    return state


def arrived(state: RequestState) -> None:
    """An asynchronous load has ended. If part of it failed, vLLM has lowered its count to what is good."""
    request, plan = state.request, state.plan
    load_end = min(plan.load_end, request.num_computed_tokens)
    state.plan = plan_load(plan.num_prompt_tokens, request.num_tokens, plan.holes, load_end)


def num_publishable_tokens(state: RequestState, num_tokens: int) -> int:
    """vLLM would publish a load as soon as it arrives, holes and all."""
    return min(num_tokens, state.plan.holes[0][0]) if state.phase is Phase.LOADING else num_tokens


def failed(state: RequestState, planner: Planner) -> None:
    """A block that the running request has already read turns out not to have been loaded.

    vLLM is about to preempt the request or, before release 0.36, has taken its count back to that block. The
    holes were filled in the failed step, whose results are thrown away, so everything from the first hole on
    is computed anew.
    """
    request, plan = state.request, state.plan
    if plan.holes:
        request.num_computed_tokens = min(request.num_computed_tokens, plan.holes[0][0])
        state.plan = Plan(plan.num_prompt_tokens)
    leases.release(state, planner.sources)
    planner.probes.start_again(state)
    state.on(Event.LOAD_FAILED)
