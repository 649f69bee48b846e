"""In a full pool, evicts the blocks that are cheap to get back before any others."""

from vllm_patches.spans.feature import Feature, on_objects

FEATURE = Feature(
    name="eviction",
    listener=f"{__name__}.listener:Eviction",
    targets=[
        on_objects("vllm.v1.core.block_pool:BlockPool", "free_blocks", "ordered_blocks"),
        on_objects("vllm.v1.core.block_pool:BlockPool", "get_new_blocks", "num_blocks"),
    ],
)
