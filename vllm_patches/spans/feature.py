"""What a feature of the span cache is: a declaration that names its code without importing it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Literal, NamedTuple

from vllm_patches.core.patch import Target
from vllm_patches.core.settings import Setting
from vllm_patches.spans.fallbacks import FallbackReason

PATCH_NAME = "span_cache"
# The base class of vLLM's KV connectors, for `on_objects`.
CONNECTOR = "vllm.distributed.kv_transfer.kv_connector.v1.base:KVConnectorBase_V1"


class Trait(Enum):
    """Something in an engine with which splicing is safe only if a feature handles it.

    Each has the reason under which requests run exactly if none does, and its own name in a sentence.
    """

    RECURRENT = FallbackReason.MAMBA, "a model with Mamba or other recurrent layers"
    MLA = FallbackReason.MLA, "multi-head latent attention"
    MROPE = FallbackReason.MROPE, "M-RoPE"
    MEDIA = FallbackReason.MODEL, "a model for images"
    SPECULATION = FallbackReason.SPECULATIVE_DECODING, "speculative decoding"
    LORA = FallbackReason.CONFIGURATION, "LoRA"
    CONNECTOR = FallbackReason.CONFIGURATION, "a KV connector"
    KV_EVENTS = FallbackReason.CONFIGURATION, "publishing KV events"


class Metric(NamedTuple):
    """It is `vllm:span_cache_<name>`. The engine counts it under "<name>", or "<name>:<value of the label>".

    `values` are those of `label` that show as 0 from the start, so that Prometheus sees their first increase.
    """

    name: str
    description: str
    kind: Literal["counter", "gauge"] = "counter"
    label: str = ""
    values: Callable[[], Sequence[str]] = tuple


@dataclass(frozen=True, kw_only=True)
class Feature:
    """
    targets: what it wraps in vLLM. If one is missing or has changed, only this feature is left out.
    switch: the setting that turns it on, if it has one. With `implies_patch` it turns the span cache on too.
    settings: its other settings.
    handles: it runs in just the engines that have this trait, and those splice nothing without it.
    only_with: it runs in just the engines that have this trait, but they can do without it.
    needs: the features, or parts of the span cache, that it builds on.
    listener: as "module:Class", its `Listener` in the engine's process.
    worker: likewise its `WorkerListener`.
    obstacles: likewise a function from vLLM's configuration to the `Obstacle`s that it finds there.
    """

    name: str
    targets: Sequence[Target] = ()
    switch: Setting[bool] | Setting[float] | Setting[str] | None = None
    implies_patch: bool = False
    settings: Sequence[Setting[bool] | Setting[int] | Setting[float] | Setting[str]] = ()
    metrics: Sequence[Metric] = ()
    handles: Trait | None = None
    only_with: Trait | None = None
    needs: Sequence[str] = ()
    listener: str = ""
    worker: str = ""
    obstacles: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "targets", part(self.name, *self.targets))


def part(name: str, *targets: Target) -> tuple[Target, ...]:
    return tuple(replace(target, part=name) for target in targets)


def on_objects(vllm_class: str, method: str, *params: str, versions: str = "") -> Target:
    """A method that is wrapped on single objects. Their class is given as "module:Class"."""
    module, _, name = vllm_class.partition(":")
    return Target(module, f"{name}.{method}", on_objects=True, params=params, versions=versions)
