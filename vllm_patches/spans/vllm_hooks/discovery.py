"""Gives a request that marks nothing the spans that the engine's index finds in it.

Such a request has asked for nothing. So where it cannot be spliced it runs exactly, uncounted and unlogged.
"""

import contextlib
from typing import TYPE_CHECKING, Any

from vllm_patches.spans.discovery.index import Index, Prompt
from vllm_patches.spans.planning.policies import QueryAware
from vllm_patches.spans.prompt import markers
from vllm_patches.spans.scheduler.admission import Fallback
from vllm_patches.spans.vllm_hooks import interfaces
from vllm_patches.spans.vllm_hooks.adapters import RequestAdapter
from vllm_patches.spans.vllm_hooks.vocabulary import vocabulary_of

if TYPE_CHECKING:
    from vllm_patches.spans.vllm_hooks.engine import SpanCache


def index_for(model_config: Any) -> Index:
    from vllm.tokenizers import cached_tokenizer_from_config

    return Index(vocabulary_of(cached_tokenizer_from_config(model_config)))


def add_request(cache: "SpanCache", index: Index, request: interfaces.Request) -> bool:
    """False for a request that is not discovery's business. The index then learns nothing of it."""
    adapter, admission = RequestAdapter(request, cache.scheduler), cache.admission
    if request.sampling_params is None or adapter.reason_to_run_exactly():
        return False
    try:
        given = markers.read(adapter.extra_args, adapter.num_prompt_tokens)
    except (TypeError, ValueError):
        return False
    if (
        (given.spans and not given.are_automatic)
        or given.fallback
        or markers.is_turned_off(adapter.extra_args)
    ):
        return False
    coordinator = cache.scheduler.kv_cache_manager.coordinator
    prefix_hit = coordinator.find_longest_cache_hit(request.block_hashes, adapter.num_prompt_tokens - 1)[1]
    prompt = Prompt(
        admission.tenant(adapter), adapter.prompt_token_ids, prefix_hit, adapter.media, given.spans
    )
    policy = admission.policy if given.gap_length is None else None
    sighting = index.see(prompt, policy.effort if isinstance(policy, QueryAware) else None)
    plan = None
    if sighting.spans and not cache.look_for_obstacle():
        with contextlib.suppress(Fallback):
            plan = admission.admit(adapter, sighting.spans)
    index.record(sighting, is_spliced=plan is not None)
    if plan:
        cache.add_plan(request, adapter, plan)
    return True
