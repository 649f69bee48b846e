"""Which features an engine wants, and which of those it can have."""

import pkgutil
from collections.abc import Iterable, Iterator
from typing import Any

from vllm_patches.core.registry import registry
from vllm_patches.spans import interfaces
from vllm_patches.spans.fallbacks import Obstacle
from vllm_patches.spans.feature import PATCH_NAME, Feature, Trait
from vllm_patches.spans.feature_list import FEATURES
from vllm_patches.spans.hooks import targets


def traits_of(config: Any) -> list[Trait]:
    model, events = config.model_config, config.kv_events_config
    found = {
        Trait.MLA: model.use_mla or getattr(model.hf_text_config, "kv_lora_rank", None),
        Trait.MROPE: model.uses_mrope,
        Trait.MEDIA: model.is_multimodal_model,
        Trait.SPECULATION: config.speculative_config,
        Trait.LORA: config.lora_config,
        Trait.CONNECTOR: config.kv_transfer_config,
        Trait.KV_EVENTS: events and events.enable_kv_cache_events,
    }
    return [trait for trait, is_there in found.items() if is_there]


def traits_of_the_cache(scheduler: interfaces.Scheduler) -> list[Trait]:
    """By the layers that the model has: a class that can have recurrent ones may have been given none."""
    # This comes before the check of vLLM's attributes.
    manager = getattr(scheduler, "kv_cache_manager", None)
    managers = getattr(getattr(manager, "coordinator", None), "single_type_managers", ())
    return [Trait.RECURRENT] * any(type(one).__name__ == interfaces.RECURRENT_CACHE for one in managers)


def wanted(scheduler: interfaces.Scheduler) -> list[Feature]:
    traits = [None, *traits_of_the_cache(scheduler), *traits_of(scheduler.vllm_config)]
    switched_on = (one for one in FEATURES if one.switch is None or one.switch.read())
    return [one for one in switched_on if (one.handles or one.only_with) in traits]


def why_unavailable(feature: Feature) -> str:
    """In this process. Empty if the feature can run."""
    parts = {target.part for target in targets.ALL}.union(one.name for one in FEATURES)
    for name in feature.needs:
        if problem := registry.why_without(PATCH_NAME, name) if name in parts else "it is not installed":
            return f"it needs {name}: {problem}"
    return registry.why_without(PATCH_NAME, feature.name)


def obstacles_in(config: Any, traits: Iterable[Trait]) -> Iterator[Obstacle]:
    """Those that the features find, and each trait that none handles."""
    handlers = {feature.handles: feature for feature in FEATURES}
    for trait in traits:
        handler = handlers.get(trait)
        if handler and handler.switch and not handler.switch.read():
            yield unhandled(trait, f"{handler.switch.name} is off")
        elif problem := why_unavailable(handler) if handler else "no feature handles it":
            yield unhandled(trait, problem)
        elif handler and handler.obstacles:
            yield from pkgutil.resolve_name(handler.obstacles)(config)


def unhandled(trait: Trait, problem: str) -> Obstacle:
    reason, name = trait.value
    return Obstacle(reason, f"{name} is not supported here: {problem}")
