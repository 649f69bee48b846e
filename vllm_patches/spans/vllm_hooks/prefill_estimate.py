"""From release 0.36 on, vLLM sizes some steps by the prefill that is waiting. Stored spans are not that."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm_patches.spans.vllm_hooks.interfaces import Request

if TYPE_CHECKING:
    from vllm_patches.spans.vllm_hooks.engine import SpanCache


def attach(cache: "SpanCache") -> None:
    if estimator := getattr(cache.scheduler, "prefill_estimator", None):
        estimator.num_prefill_tokens = functools.partial(_estimate, estimator.num_prefill_tokens, cache)


def _estimate(original: Callable[[Request], int], cache: "SpanCache", request: Request) -> int:
    """vLLM's own estimate is the lower where its prefix hit reaches into the spans."""
    estimate, state = original(request), cache.states.get(request.request_id)
    return min(estimate, request.num_tokens - state.num_stored_tokens) if state else estimate
