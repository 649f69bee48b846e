"""Wrappers that notice when the weights of a LoRA adapter may change."""

from collections.abc import Callable

from vllm_patches.spans.vllm_hooks.engine import span_cache_of
from vllm_patches.spans.vllm_hooks.interfaces import LoRARequest

Original = Callable[..., bool]


def add_lora(original: Original, self: object, lora_request: LoRARequest) -> bool:
    if (cache := span_cache_of(self)) and not cache.obstacle:
        cache.admission.lora_versions.reloaded(lora_request.lora_int_id)
        cache.admission.adapters.seen(
            lora_request.lora_int_id, lora_request.lora_path, lora_request.load_inplace
        )
    return original(self, lora_request)


def remove_lora(original: Original, self: object, lora_id: int) -> bool:
    if (cache := span_cache_of(self)) and not cache.obstacle:
        cache.admission.lora_versions.reloaded(lora_id)
        cache.admission.adapters.removed(lora_id)
    return original(self, lora_id)
