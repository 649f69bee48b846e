"""KV connectors: keeps approximate requests from them, and fills the holes in what they load."""

from vllm_patches.core.patch import Target
from vllm_patches.spans.feature import CONNECTOR, Feature, Trait, on_objects
from vllm_patches.spans.hooks import compat


def _wrap(module: str, attribute: str, wrapper: str, *params: str) -> Target:
    return Target(f"vllm.v1.core.{module}", attribute, wrap=f"{__name__}.listener:{wrapper}", params=params)


FEATURE = Feature(
    name="connectors",
    handles=Trait.CONNECTOR,
    listener=f"{__name__}.listener:Connectors",
    worker=f"{__name__}.pending_saves:SavesBeforeCopies",
    targets=[
        _wrap(
            "sched.scheduler",
            "Scheduler._build_kv_connector_meta",
            "build_meta",
            "connector",
            "scheduler_output",
        ),
        _wrap("sched.scheduler", "Scheduler._connector_finished", "request_finished", "request"),
        _wrap("sched.scheduler", "Scheduler._update_waiting_for_remote_kv", "loading_ended", "request"),
        _wrap(
            "sched.scheduler",
            "Scheduler._update_requests_with_invalid_blocks",
            "find_failed_loads",
            "requests",
            "invalid_block_ids",
        ),
        _wrap(
            "kv_cache_manager",
            "KVCacheManager.cache_blocks",
            "cache_blocks",
            "request",
            "num_computed_tokens",
        ),
        on_objects(CONNECTOR, "on_new_request", "request"),
        on_objects(CONNECTOR, "may_load_async", "request", versions=compat.WITH_MAY_LOAD_ASYNC),
        on_objects(CONNECTOR, "get_num_new_matched_tokens", "request"),
        on_objects(CONNECTOR, "update_state_after_alloc", "request"),
        on_objects(CONNECTOR, "build_connector_meta"),
        on_objects(CONNECTOR, "handle_preemptions"),
        on_objects("vllm.v1.core.block_pool:BlockPool", "get_new_blocks"),
    ],
)
