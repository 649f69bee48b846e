"""The library: keeps a catalogue of the stored documents, and lets `/v1/spans` store, pin and remove them."""

from vllm_patches.core.patch import Target
from vllm_patches.core.settings import Setting, boolean
from vllm_patches.spans.feature import Feature, Metric, on_objects

# Without the routes, the catalogue is still kept for the gauges.
ROUTES = Setting("VLLM_V1_SPANS_ROUTES", boolean, False)
ADMIN_KEY = Setting("VLLM_V1_SPANS_ADMIN_KEY", str, "", clients_read_too=True)
PRELOAD = Setting("VLLM_V1_SPANS_PRELOAD", str, "")
PRELOAD_PIN = Setting("VLLM_V1_SPANS_PRELOAD_PIN", boolean, False)

FEATURE = Feature(
    name="library",
    settings=[ROUTES, ADMIN_KEY, PRELOAD, PRELOAD_PIN],
    needs=["background_jobs"],
    listener=f"{__name__}.listener:LibraryListener",
    targets=[
        Target(
            "vllm.entrypoints.serve",
            "register_vllm_serve_api_routers",
            wrap=f"{__name__}.app:register_routers",
            params=["app"],
        ),
        Target(
            "vllm.v1.engine.core",
            "EngineCore._initialize_kv_caches",
            wrap=f"{__name__}.listener:answer_calls",
        ),
        on_objects("vllm.v1.core.block_pool:BlockPool", "get_new_blocks"),
        on_objects("vllm.v1.core.sched.scheduler:Scheduler", "shutdown"),
    ],
    metrics=[
        Metric("evictions", "Stored spans that lost a block of the KV cache to other work."),
        Metric("stored_spans", "Spans that are whole in the KV cache.", "gauge"),
        Metric("stored_blocks", "Blocks of the KV cache that those spans take.", "gauge"),
        Metric("pinned_spans", "Spans that are pinned.", "gauge"),
        Metric("pinned_blocks", "Blocks that count against the cap on pins.", "gauge"),
    ],
)
