"""Every difference between the releases of vLLM that the span cache supports. Importing this needs no
vLLM."""

from collections.abc import Callable, Mapping
from typing import Any

# The scheduler's method that has the last word on a request's tokens in a step, with the releases that have
# it.
LAST_WORD_ON_A_STEPS_SIZE = (("_reserve_prefill_lookahead", "<0.36"), ("_clip_prefill_chunk_end", ">=0.36"))
WITH_SPECULATION = WITH_TIER_LOCK = ">=0.33"
WITH_MAY_LOAD_ASYNC = ">=0.34"
WITH_PREFILL_ESTIMATOR = WITH_INVALIDATION = WITH_RECURRENT_LAYERS = ">=0.36"
WITHOUT_INVALIDATION = "<0.36"

# The connector's set of the blocks that a step may write to, from 0.36 on and before it.
WRITTEN_BLOCKS = ("_current_batch_write_candidate_block_ids", "_current_batch_allocated_block_ids")


# The configuration


def has_limit_on_active_requests(scheduler_config: object) -> bool:
    """Before 0.32 there is only `max_num_seqs`."""
    return hasattr(scheduler_config, "max_num_active_seqs")


def records_graph_sizes(compilation_config: Any) -> bool:
    """From 0.35 on, prefill and decode graphs have sizes of their own, and the old field is only a record."""
    decode_sizes = getattr(compilation_config, "decode_cudagraph_capture_request_sizes", None)
    return bool(compilation_config.cudagraph_capture_sizes and decode_sizes)


def uses_older_model_runner(config: object) -> bool:
    """Later releases have only the newer one."""
    return not getattr(config, "use_v2_model_runner", True)


def returns_routed_experts(config: Any) -> bool:
    in_later_releases = getattr(getattr(config, "aux_output_config", None), "enabled", False)
    return in_later_releases or getattr(config.model_config, "enable_return_routed_experts", False)


def calculates_kv_scales(cache_config: object) -> bool:
    return getattr(cache_config, "calculate_kv_scales", False)


def hashes_a_drafters_lookahead(config: object) -> bool:
    """This came in 0.33, with all else that splicing under speculative decoding needs."""
    return hasattr(config, "num_hash_lookahead_tokens")


def speculator_class(speculative_config: Any) -> str:
    """From 0.34 on, a checkpoint can name a class of its own. Empty before."""
    chosen = getattr(speculative_config, "speculator_config", None)
    return chosen.speculator_class.rpartition(".")[2] if chosen else ""


def can_chain_recurrent_layers() -> bool:
    """Before 0.36, vLLM keeps their states in other ways."""
    from vllm.v1.core.sched.scheduler import Scheduler

    return hasattr(Scheduler, "_clip_prefill_chunk_end")


def trtllm_copies_whole_block_tables() -> bool:
    """In 0.30 every row costs `max_model_len` tokens, however short the contexts are."""
    import vllm

    return vllm.__version__.startswith("0.30.")


# Requests and the scheduler


def group_of_one_attention_layer(block_size: int) -> object:
    """From 0.36 on, a layer's manager is named beside its layout."""
    import torch
    from vllm.v1 import kv_cache_interface as caches
    from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

    shape = {"block_size": block_size, "num_kv_heads": 1, "head_size": 1, "dtype": torch.float32}
    if hasattr(caches, "FullAttentionSpec"):
        return caches.KVCacheGroupSpec(["layer"], caches.FullAttentionSpec(**shape))
    layer = FullAttentionManager.layer_config(caches.AttentionSpec(**shape))
    return caches.KVCacheGroup.from_layers({"layer": layer})


def has_kv_hints(request: object) -> bool:
    return getattr(request, "kv_hints", None) is not None


def asks_for_prompt_logprobs(params: Any) -> bool:
    return params.prompt_logprobs is not None or getattr(params, "prompt_logprob_token_ids", None) is not None


def skips_external_kv(request: object) -> bool:
    return getattr(request, "skip_reading_external_kv", False)


def reads_kv_of_the_same_step(group_manager: object) -> bool:
    """From 0.36 on, a sliding window can deny it."""
    return getattr(group_manager, "same_step_hits", True)


def max_active_requests(scheduler: Any) -> int:
    return getattr(scheduler, "max_num_active_reqs", scheduler.max_num_running_reqs)


def prefill_estimator(scheduler: object) -> object | None:
    return getattr(scheduler, "prefill_estimator", None)


def hits_by_source(connector_stats: object) -> dict[object, int]:
    return getattr(connector_stats, "hits_by_source", {})


def drop_encoder_input_updates(output: object, request_id: str) -> None:
    """From 0.33 on, these drop the pixels of images that a request has passed."""
    if request_id in getattr(output, "encoder_input_updates", ()):
        updates = vars(output)["encoder_input_updates"]
        vars(output)["encoder_input_updates"] = {key: updates[key] for key in updates if key != request_id}


def announces_later_drafts(speculator: object) -> bool:
    """In 0.33 a draft model does not, and finds all its slots in Python."""
    return hasattr(speculator, "on_multi_step_decode_begin")


# Connectors


def find_failed_loads(
    original: Callable[..., Any], scheduler: Any, most_in_flight: Mapping[str, int], *args: Any, **kwargs: Any
) -> Any:
    """Calls `_update_requests_with_invalid_blocks`, with a cap on these requests' tokens that are under way.

    Before 0.36 those are an argument. From then on each request counts its own.
    """
    if len(args) > 2 and isinstance(scheduled := args[2], dict):
        capped = {key: min(scheduled.get(key, 0), most) for key, most in most_in_flight.items()}
        return original(scheduler, *args[:2], scheduled | capped, *args[3:], **kwargs)
    requests = [scheduler.requests[key] for key in most_in_flight]
    counts = [request.num_in_flight_tokens for request in requests]
    for request, count in zip(requests, counts, strict=True):
        most = most_in_flight[request.request_id] + request.num_stale_output_tokens
        request.num_in_flight_tokens = min(count, most)
    try:
        return original(scheduler, *args, **kwargs)
    finally:
        for request, count in zip(requests, counts, strict=True):
            request.num_in_flight_tokens = count


def has_unordered_loads(connector: object) -> bool:
    """Whether it may load into a block that an earlier step is still writing. Before 0.36 none tells."""
    return getattr(connector, "has_unordered_loads", True)


def finishes_saves_first(runner_connector: object) -> bool:
    """From 0.36 on, that is the first thing in a step. Before, it came just ahead of the forward pass."""
    return hasattr(runner_connector, "handle_preemptions")


def written_blocks(offloading_scheduler: object) -> set[int] | None:
    return next(
        (vars(offloading_scheduler)[n] for n in WRITTEN_BLOCKS if n in vars(offloading_scheduler)), None
    )


def stores_what_is_computed(offloading_config: object) -> bool:
    """From 0.36 on, it can be told to store only what is preempted."""
    triggers = getattr(offloading_config, "store_triggers", None)
    return triggers is None or "on_compute" in (trigger.value for trigger in triggers)


def holds_tier_lock(offloading_scheduler: object) -> bool:
    """From 0.33 on it does, through a whole step."""
    return hasattr(offloading_scheduler, "_release_step")


def hit_sources(connector: Any, request: object, num_tokens: int) -> list[str]:
    """The kinds of tier that a load comes from. Before 0.32 the connector does not say."""
    find = getattr(connector, "get_external_cache_hit_sources", None)
    return [source.value for source in find(request, num_tokens)] if find else []


def remove_chunks(ram_tier: Any, chunks: Mapping[bytes, Any]) -> None:
    """From 0.36 on a busy chunk goes once it is released, and one that a client's hint retains stays."""
    if hasattr(ram_tier, "_invalidate"):
        ram_tier._invalidate(list(chunks))
        return
    for key in [key for key, chunk in chunks.items() if chunk.ref_cnt == 0]:
        ram_tier._policy.remove(key)
        ram_tier._free_chunk(chunks[key])
        ram_tier._num_evictable_cache_chunks -= 1


def watch_for_the_end_of_loads(output: object) -> None:
    """Later releases then look for that between steps too."""
    vars(output)["has_pending_kv_transfers"] = True
