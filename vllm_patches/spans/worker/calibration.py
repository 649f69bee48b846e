"""Finds each layer's RoPE by trying, since every model has its own way to say which layer uses which."""

import dataclasses
from collections.abc import Sequence

from vllm_patches.spans.kv.layout import Layer
from vllm_patches.spans.kv.moves import Moves
from vllm_patches.spans.kv.rope import Rope
from vllm_patches.spans.worker.repeated_prompt import relative_errors


def calibrate(layer: Layer, ropes: Sequence[Rope], moves: Moves) -> Layer:
    """The layer with the RoPE that best predicts the moves' targets, in a prompt of one repeated token.

    It writes nothing. Whether the best is good enough is for the self-check to say.
    """
    device = layer.cache.device
    on_device = moves.to(device)
    computed = layer.read(on_device.targets(layer.group))

    def error(candidate: Layer) -> float:
        vectors = candidate.read(on_device.sources(layer.group))
        candidate.rotate(vectors, *(table.to(device) for table in candidate.rope.angles(moves.shifts)))
        return relative_errors(candidate, vectors, computed).median().item()

    fitting = (rope for rope in ropes if rope.size <= len(layer.layout.rotary))
    return min((dataclasses.replace(layer, rope=rope) for rope in fitting), key=error)
