"""What rules splicing out under M-RoPE."""

from collections.abc import Iterator
from typing import Any

from vllm_patches.spans.fallbacks import FallbackReason, Obstacle


def obstacles(config: Any) -> Iterator[Obstacle]:
    media = config.model_config.multimodal_config
    if media and media.is_multimodal_pruning_enabled():
        yield Obstacle(
            FallbackReason.MROPE, "pruning videos moves M-RoPE positions; leave out --video-pruning-rate"
        )
