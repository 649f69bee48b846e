"""Speculative decoding, whose drafter runs on the same rows and keeps its KV in the same pool."""

from vllm_patches.spans.feature import Feature, Trait, on_objects
from vllm_patches.spans.hooks import compat

_SPECULATORS = "vllm.v1.worker.gpu.spec_decode"

FEATURE = Feature(
    name="speculation",
    handles=Trait.SPECULATION,
    obstacles=f"{__name__}.listener:obstacles",
    listener=f"{__name__}.listener:SpeculationListener",
    worker=f"{__name__}.worker:Drafter",
    targets=[
        on_objects(
            f"{_SPECULATORS}.speculator:BaseSpeculator",
            "propose",
            "input_batch",
            versions=compat.WITH_SPECULATION,
        ),
        on_objects(
            f"{_SPECULATORS}.mtp.speculator:MTPSpeculator",
            "on_multi_step_decode_begin",
            versions=compat.WITH_SPECULATION,
        ),
        on_objects(
            "vllm.v1.worker.gpu.block_table:BlockTables",
            "compute_slot_mappings",
            "idx_mapping",
            "query_start_loc",
            versions=compat.WITH_SPECULATION,
        ),
    ],
)
