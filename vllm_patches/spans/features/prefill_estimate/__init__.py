"""Leaves stored spans out of the waiting prefill, by which vLLM sizes some of its steps."""

from vllm_patches.spans.feature import Feature, on_objects
from vllm_patches.spans.hooks import compat

FEATURE = Feature(
    name="prefill_estimate",
    listener=f"{__name__}.listener:PrefillEstimate",
    targets=[
        on_objects(
            "vllm.v1.core.sched.prefill_utils:WaitingPrefillEstimator",
            "num_prefill_tokens",
            "request",
            versions=compat.WITH_PREFILL_ESTIMATOR,
        )
    ],
)
