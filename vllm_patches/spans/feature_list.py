"""The span cache's features. This list is the only place that names them."""

from importlib import import_module

from vllm_patches.spans.feature import Feature

# They hear of each event in this order.
FOLDERS = (
    "models.recurrent",
    "models.mla",
    "models.mrope",
    "models.media",
    "models.speculation",
    "models.lora",
    "features.eviction",
    "features.kv_events",
    "features.prefill_estimate",
    "features.connectors",
    "features.library",
    "features.audit",
    "features.offloading",
    "features.sharing",
    "features.discovery",
    "features.rollout",
)

FEATURES: tuple[Feature, ...] = tuple(import_module(f"{__package__}.{one}").FEATURE for one in FOLDERS)
