"""The self-check. In a prompt of one repeated token, a layer's keys differ by position only through RoPE.

So splicing the first half of such a prompt onto the second must change nothing. That tests the cache layout,
each layer's rotation and the splice together.
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from vllm_patches.spans.kv.moves import moves
from vllm_patches.spans.kv.rope import Rope
from vllm_patches.spans.kv.torch_splice import Layer, TorchSplicer
from vllm_patches.spans.planning.step import Blocks, Copy, Step

Splicer = Callable[[torch.Tensor], None]

KERNEL_DEVICES = ("cuda",)
# Relative error. Several times what rounding leaves, and well under the 0.8 of a wrong base or style.
_TOLERANCES = {torch.float32: 2e-3, torch.float16: 0.03, torch.bfloat16: 0.08, torch.float8_e5m2: 0.3}
_FP8_TOLERANCE = 0.15


class Failed(Exception):
    """The model cannot be spliced. The message completes "since ..."."""


@dataclass(frozen=True)
class Report:
    failure: str = ""
    error: float = 0.0
    method: str = ""
    kernel_failure: str = ""
    lost_wrapper: str = ""
    max_context_tokens: int | None = None


def run(
    layers: Sequence[Layer], ropes: Sequence[Rope], blocks: Blocks, block_size: int, length: int
) -> tuple[Splicer, Report]:
    """`blocks` hold the KV of `length` repeats of one token."""
    if not layers:
        return lambda batch: None, Report()
    # Odd, so that a slot's place in its block changes too.
    shift = length // 2 + 1 | 1
    if shift >= length:
        raise Failed(f"{length} tokens are too few for the self-check")
    (batch,) = moves([Step(blocks, [], [Copy(shift, length, 0, blocks)], False)], block_size)
    slots = batch[1:].to(layers[0].cache.device)
    expected = [layer.read(slots[2 * layer.group + 1]) for layer in layers]
    layers = [
        dataclasses.replace(layer, rope=_best_rope(layer, ropes, slots[2 * layer.group], batch[0], computed))
        for layer, computed in zip(layers, expected, strict=True)
    ]

    def spliced_by(splicer: Splicer) -> list[torch.Tensor]:
        for layer, computed in zip(layers, expected, strict=True):
            layer.write(slots[2 * layer.group + 1], torch.zeros_like(computed))
        splicer(batch)
        return [layer.read(slots[2 * layer.group + 1]) for layer in layers]

    splicer = TorchSplicer(layers)
    by_torch = spliced_by(splicer)
    # The median, because rounding can send the odd token of a mixture of experts to another expert.
    error = _compare(layers, by_torch, expected, torch.median, "spliced KV differs from computed KV")
    if layers[0].cache.device.type not in KERNEL_DEVICES:
        return splicer, Report(error=error, method="torch")
    try:
        from vllm_patches.spans.kv.triton_splice import TritonSplicer

        kernel = TritonSplicer(layers)
        _compare(layers, spliced_by(kernel), by_torch, torch.max, "its result differs from torch's")
    except Exception as failure:
        return splicer, Report(error=error, method="torch", kernel_failure=str(failure) or repr(failure))
    return kernel, Report(error=error, method="Triton")


def _best_rope(
    layer: Layer, ropes: Sequence[Rope], sources: torch.Tensor, shifts: torch.Tensor, expected: torch.Tensor
) -> Rope:
    def error(rope: Rope) -> float:
        values = layer.read(sources)
        rope.turn(values, *(table.to(values.device) for table in rope.angles(shifts)))
        return _errors(layer, values, expected).median().item()

    return min((rope for rope in ropes if 2 * len(rope.frequencies) <= layer.key_size), key=error)


def _compare(
    layers: Sequence[Layer],
    found: Sequence[torch.Tensor],
    expected: Sequence[torch.Tensor],
    over_tokens: Callable[[torch.Tensor], torch.Tensor],
    complaint: str,
) -> float:
    worst = 0.0
    for number, (layer, *pair) in enumerate(zip(layers, found, expected, strict=True)):
        error = over_tokens(_errors(layer, *pair)).item()
        limit = _TOLERANCES.get(layer.cache.dtype, _FP8_TOLERANCE)
        if not error <= limit:
            raise Failed(f"{complaint} in layer {number}, by {error:.2g} where {limit} is allowed")
        worst = max(worst, error)
    return worst


def _errors(layer: Layer, found: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """For each token, the larger of the relative errors of its keys and of its values."""
    parts = (slice(layer.key_size), slice(layer.key_size, None))
    keys, values = (
        (found - expected)[..., part].norm(dim=(1, 2)) / expected[..., part].norm(dim=(1, 2))
        for part in parts
    )
    return torch.maximum(keys, values)
