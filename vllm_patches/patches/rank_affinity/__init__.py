"""Sends a request to the data-parallel rank that has most of it cached, unless that rank is busier."""

from vllm_patches.core import front_end
from vllm_patches.core.patch import Patch, Target

PATCH = Patch(
    name="rank_affinity",
    purpose="Keep a conversation and its documents on one data-parallel rank.",
    upstream="https://github.com/vllm-project/vllm/issues/52463",
    remove_when="vLLM's own balancer looks at what each rank has cached",
    versions=">=0.30",
    tested="0.36.0",
    check=front_end.must_be_python,
    default=False,
    targets=[
        Target(
            "vllm.v1.engine.core_client",
            "DPLBAsyncMPClient.get_core_engine_for_request",
            wrap=f"{__name__}.client:choose_engine",
            params=["request"],
        )
    ],
)
