"""LoRA: notices when the weights of an adapter may change."""

from vllm_patches.core.patch import Target
from vllm_patches.spans.feature import Feature, Trait

_EXECUTOR = "vllm.v1.executor.abstract"

FEATURE = Feature(
    name="lora",
    handles=Trait.LORA,
    listener=f"{__name__}.listener:LoraListener",
    targets=[
        Target(_EXECUTOR, "Executor.add_lora", wrap=f"{__name__}.listener:add_lora", params=["lora_request"]),
        Target(
            _EXECUTOR, "Executor.remove_lora", wrap=f"{__name__}.listener:remove_lora", params=["lora_id"]
        ),
    ],
)
