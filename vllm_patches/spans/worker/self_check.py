"""The self-check: splicing within a prompt of one repeated token must reproduce what the model computed.

That tests the cache layout, each layer's rotation and the splice together.
"""

import functools
from collections.abc import Container, Mapping, Sequence

import torch

from vllm_patches.spans.kv.layout import Layer
from vllm_patches.spans.kv.moves import Moves, Splicer
from vllm_patches.spans.kv.torch_splice import TorchSplicer
from vllm_patches.spans.messages import Report
from vllm_patches.spans.worker import scoring
from vllm_patches.spans.worker.repeated_prompt import relative_errors

KERNEL_DEVICES = ("cuda",)
# Relative error. Several times what rounding leaves, and well under the 0.8 of a wrong base or style.
_TOLERANCES = {torch.float32: 2e-3, torch.float16: 0.03, torch.bfloat16: 0.08, torch.float8_e5m2: 0.3}
_E4M3_TOLERANCE = 0.15
# The kernel rounds queries to 16 bits, where the cache has no more.
_SCORE_TOLERANCE = 0.03


class Failed(Exception):
    """The model cannot be spliced. The message completes "since ..."."""


def verify(layers: Sequence[Layer], moves: Moves, deeper: Container[str] = ()) -> tuple[Splicer, Report]:
    """The fastest splicer that passes on these calibrated layers. It overwrites the moves' targets.

    `deeper` names the layers that come after another layer's attention.
    """
    if not layers:
        # A pipeline stage may have no attention.
        return lambda moves: None, Report()
    device = layers[0].cache.device
    on_device = moves.to(device)

    def read_targets() -> list[torch.Tensor]:
        return [layer.read(on_device.targets(layer.group)) for layer in layers]

    computed = read_targets()

    def spliced_by(splicer: Splicer) -> list[torch.Tensor]:
        # Or a splicer that did nothing would pass.
        for layer, vectors in zip(layers, computed, strict=True):
            layer.write(on_device.targets(layer.group), torch.zeros_like(vectors))
        splicer(moves)
        return read_targets()

    in_torch = TorchSplicer(layers)
    by_torch = spliced_by(in_torch)
    error = max(
        _compare_with_computed(layer, found, expected, layer.read(on_device.sources(layer.group)), deeper)
        for layer, found, expected in zip(layers, by_torch, computed, strict=True)
    )
    if device.type not in KERNEL_DEVICES:
        return in_torch, Report(error=error, method="torch")
    try:
        from vllm_patches.spans.kv.triton_splice import TritonSplicer

        kernel = TritonSplicer(layers)
        for layer, *pair in zip(layers, spliced_by(kernel), by_torch, strict=True):
            _require(layer, relative_errors(layer, *pair).max(), "its result differs from torch's")
    except Exception as failure:
        return in_torch, Report(error=error, method="torch", kernel_failure=str(failure) or repr(failure))
    return kernel, Report(error=error, method="Triton")


def verify_scoring(shapes: Mapping[Layer, scoring.Shape], moves: Moves) -> tuple[scoring.Scoring, str]:
    """The kernel if it agrees with torch on the keys at the moves' sources. Otherwise torch, and why."""
    in_torch, device = functools.partial(scoring.in_torch, shapes), next(iter(shapes)).cache.device
    if device.type not in KERNEL_DEVICES:
        return in_torch, ""
    slots = torch.stack([moves.sources(group) for group in range(moves.num_groups)]).to(device)
    generator, queries = torch.Generator().manual_seed(0), {}
    for layer, shape in shapes.items():
        keys = layer.read(slots[layer.group])[..., layer.layout.keys.start : layer.layout.keys.stop]
        noise = torch.randn(3, shape.num_query_heads, keys.shape[-1], generator=generator).to(device)
        # So that logits are near 1, whatever the model's scale.
        queries[layer] = noise / keys.norm(dim=-1).max().clamp(min=1e-6)
    asking = scoring.Asking(queries, slots, {})
    try:
        from vllm_patches.spans.worker.triton_scoring import TritonScoring

        kernel = TritonScoring(shapes)
        torch.testing.assert_close(kernel(asking), in_torch(asking), rtol=_SCORE_TOLERANCE, atol=1e-6)
    except Exception as failure:
        return in_torch, str(failure) or repr(failure)
    return kernel, ""


def tolerance(layer: Layer) -> float:
    return _TOLERANCES.get(layer.cache.dtype, _E4M3_TOLERANCE)


def _compare_with_computed(
    layer: Layer, spliced: torch.Tensor, computed: torch.Tensor, source: torch.Tensor, deeper: Container[str]
) -> float:
    """With an fp8 cache, some kernels also round the attention weights, differently at each position. Deeper
    layers then get other inputs in the prompt's two halves, and quantised activations amplify that.

    The parts that RoPE leaves alone show by how much, so the rotated part may be off by that much more.
    """
    plain = [part for part in layer.layout.parts if part != layer.layout.rotary]
    if plain:
        _require(
            layer, relative_errors(layer, spliced, source, plain).max(), "a copy differs from its source"
        )
    # The median, because rounding can send the odd token of a mixture of experts to another expert.
    if plain and layer.name in deeper and layer.cache.element_size() == 1:
        noise = relative_errors(layer, source, computed, plain).median().item()
        parts = [layer.layout.rotary] if layer.layout.rotary else plain
    else:
        noise, parts = 0.0, list(layer.layout.parts)
    error = relative_errors(layer, spliced, computed, parts).median()
    return _require(layer, error, "spliced KV differs from computed KV", noise)


def _require(layer: Layer, error: torch.Tensor, complaint: str, noise: float = 0.0) -> float:
    found, limit = error.item(), tolerance(layer) + noise
    # Written so that NaN fails.
    if not found <= limit:
        raise Failed(f"{complaint} in layer {layer.name}, by {found:.2g} where {limit:.2g} is allowed")
    return found
