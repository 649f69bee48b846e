"""Tells the engine whenever the workers may read an adapter's weights again."""

from vllm_patches.spans import interfaces
from vllm_patches.spans.engine.events import Change
from vllm_patches.spans.hooks.engine.adapters import lora_of
from vllm_patches.spans.hooks.engine.cache import SpanCache, span_cache_of
from vllm_patches.spans.hooks.engine.listener import Listener
from vllm_patches.spans.interfaces import LoRARequest, Original


class LoraListener(Listener):
    def arrived(self, request: interfaces.Request) -> None:
        if lora := request.lora_request:
            self.cache.admission.adapters.seen(lora.lora_int_id, lora.lora_path, lora.load_inplace)
            if lora.load_inplace:
                _reloaded(self.cache, lora.lora_int_id)
            # Requests without spans count too, since they leave blocks in the prefix cache.
            self.cache.admission.lora_versions.version(lora_of(request))


def add_lora(original: Original, self: object, lora_request: LoRARequest) -> bool:
    if cache := span_cache_of(self):
        _reloaded(cache, lora_request.lora_int_id)
        cache.admission.adapters.seen(
            lora_request.lora_int_id, lora_request.lora_path, lora_request.load_inplace
        )
    return original(self, lora_request)


def remove_lora(original: Original, self: object, lora_id: int) -> bool:
    if cache := span_cache_of(self):
        _reloaded(cache, lora_id)
        cache.admission.adapters.removed(lora_id)
    return original(self, lora_id)


def _reloaded(cache: SpanCache, lora_id: int) -> None:
    cache.admission.lora_versions.reloaded(lora_id)
    cache.invalidate(Change.ADAPTER)
