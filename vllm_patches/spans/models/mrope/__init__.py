"""M-RoPE, which gives each token a position in time, height and width."""

from vllm_patches.spans.feature import Feature, Trait, on_objects

FEATURE = Feature(
    name="mrope",
    handles=Trait.MROPE,
    obstacles=f"{__name__}.support:obstacles",
    worker=f"{__name__}.worker:Positions",
    targets=[on_objects("vllm.v1.worker.gpu.mm.rope:RopeState", "init_prefill_positions")],
)
