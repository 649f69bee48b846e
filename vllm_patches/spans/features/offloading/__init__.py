"""Offloading: keeps spans in RAM and on disk, through vLLM's own OffloadingConnector."""

from vllm_patches.spans.feature import CONNECTOR, Feature, Trait, on_objects

FEATURE = Feature(
    name="offloading",
    only_with=Trait.CONNECTOR,
    needs=["connectors"],
    listener=f"{__name__}.listener:OffloadingListener",
    targets=[
        on_objects(CONNECTOR, method)
        for method in ("build_connector_meta", "has_pending_push_work", "update_connector_output")
    ],
)
