"""Hybrid models, in which attention layers alternate with recurrent ones.

Attention's KV is spliced as in any model. A recurrent layer has one state for the whole text, which cannot be
spliced. So it reads only the tokens that a request computes, in their order, as one sequence: the *chain*.
"""

from vllm_patches.core.patch import Target
from vllm_patches.core.settings import Setting, boolean
from vllm_patches.spans.feature import Feature, Trait, on_objects
from vllm_patches.spans.hooks import compat

CHECKED, FORCED = "checked", "force"
_SINCE = compat.WITH_RECURRENT_LAYERS


def _mode(text: str) -> str:
    try:
        return FORCED if text.lower() == FORCED else CHECKED * boolean(text)
    except ValueError as error:
        raise ValueError(f"{FORCED}, {error}") from None


RECURRENT = Setting("VLLM_V1_SPANS_RECURRENT", _mode, "")

FEATURE = Feature(
    name="recurrent",
    switch=RECURRENT,
    implies_patch=True,
    handles=Trait.RECURRENT,
    obstacles=f"{__name__}.support:obstacles",
    listener=f"{__name__}.listener:RecurrentListener",
    worker=f"{__name__}.chains:Chains",
    targets=[
        on_objects(
            "vllm.v1.core.sched.scheduler:Scheduler",
            "_mamba_block_aligned_split",
            *("request", "num_new_tokens", "num_new_local_computed_tokens"),
            versions=_SINCE,
        ),
        on_objects(
            "vllm.v1.core.kv_cache_manager:KVCacheManager", "take_boundary_state_offloads", versions=_SINCE
        ),
        Target(
            "vllm.v1.worker.gpu.model_runner",
            "sort_batch_req_ids",
            wrap=f"{__name__}.order:sort_batch_req_ids",
            params=["num_tokens_per_req"],
            versions=_SINCE,
        ),
        on_objects(
            "vllm.v1.worker.gpu.model_states.mamba_hybrid:MambaHybridModelState",
            "prepare_attn",
            *("input_batch", "cudagraph_mode", "block_tables", "slot_mappings", "attn_groups"),
            versions=_SINCE,
        ),
    ],
)
