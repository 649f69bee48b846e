"""Multi-head latent attention (MLA).

An MLA layer keeps one vector for each token: a latent, from which `kv_b_proj` gives every head's key and
value, and then a small rotary key that all heads share. Only that last part depends on the position.
"""

from vllm_patches.spans.feature import Feature, Trait, on_objects

FEATURE = Feature(
    name="mla",
    handles=Trait.MLA,
    obstacles=f"{__name__}.listener:obstacles",
    listener=f"{__name__}.listener:MlaListener",
    worker=f"{__name__}.layers:LatentLayers",
    targets=[
        on_objects("vllm.model_executor.layers.attention.mla_attention:MLAAttention", "forward_impl", "q")
    ],
)
