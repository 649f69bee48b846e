"""Wrappers that notice when the weights of a LoRA adapter may change."""

from collections.abc import Callable

from vllm_patches.spans.vllm_hooks.engine import span_cache_of
from vllm_patches.spans.vllm_hooks.interfaces import LoRARequest

Original = Callable[..., bool]


def add_lora(original: Original, self: object, lora_request: LoRARequest) -> bool:
    _reloaded(self, lora_request.lora_int_id)
    return original(self, lora_request)


def remove_lora(original: Original, self: object, lora_id: int) -> bool:
    _reloaded(self, lora_id)
    return original(self, lora_id)


def _reloaded(executor: object, lora_id: int) -> None:
    if (cache := span_cache_of(executor)) and not cache.obstacle:
        cache.admission.lora_versions.reloaded(lora_id)
