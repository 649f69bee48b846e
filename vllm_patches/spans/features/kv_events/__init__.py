"""Keeps sources and approximate blocks out of vLLM's KV events."""

from vllm_patches.spans.feature import CONNECTOR, Feature, Trait, on_objects

FEATURE = Feature(
    name="kv_events",
    handles=Trait.KV_EVENTS,
    listener=f"{__name__}.listener:KvEvents",
    targets=[
        on_objects("vllm.v1.core.kv_cache_manager:KVCacheManager", "take_events"),
        on_objects(CONNECTOR, "take_events"),
    ],
)
