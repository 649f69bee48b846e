"""The splice as one Triton kernel. Layers of one shape and style share a launch, and the host never waits."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from vllm_patches.spans.kv.torch_splice import Layer, upload

_TILE = 16


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["shifts", "sources", "targets"])
def splice_kernel(
    cache: tl.tensor,
    layer_offsets: tl.tensor,
    turns: tl.tensor,
    shifts: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    count: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    PADDED_PAIRS: tl.constexpr,
    PADDED_REST: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    LIMIT: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    layer = tl.program_id(1)
    token = tl.program_id(0) * TILE + tl.arange(0, TILE)
    live = token < count
    base = cache + tl.load(layer_offsets + layer) * ALIGNMENT
    source = tl.load(sources + token, live, 0)
    target = tl.load(targets + token, live, 0)
    read = (base + source // BLOCK_SIZE * BLOCK_STRIDE + source % BLOCK_SIZE * SLOT_STRIDE)[:, None]
    write = (base + target // BLOCK_SIZE * BLOCK_STRIDE + target % BLOCK_SIZE * SLOT_STRIDE)[:, None]

    # A full turn is 2**64, so the product wraps to the exact angle without float64, which GPUs throttle.
    pair = tl.arange(0, PADDED_PAIRS)[None, :]
    phase = tl.load(shifts + token, live, 0)[:, None] * tl.load(turns + layer * PAIRS + pair, pair < PAIRS, 0)
    angle = (phase >> 32).to(tl.int32).to(tl.float32) * (6.283185307179586 / 4294967296.0)
    cos, sin = tl.cos(angle), tl.sin(angle)

    both = tl.arange(0, 2 * PADDED_PAIRS)[None, :]
    rest = 2 * PAIRS + tl.arange(0, PADDED_REST)[None, :]
    in_pairs = live[:, None] & (pair < PAIRS)
    in_both = live[:, None] & (both < 2 * PAIRS)
    in_rest = live[:, None] & (rest < WIDTH)
    for _ in range(HEADS):
        unturned = tl.load(read + rest, in_rest)
        if PAIRS > 0:
            if INTERLEAVED:
                x, y = tl.split(
                    tl.reshape(tl.load(read + both, in_both).to(tl.float32), TILE, PADDED_PAIRS, 2)
                )
            else:
                x = tl.load(read + pair, in_pairs).to(tl.float32)
                y = tl.load(read + PAIRS + pair, in_pairs).to(tl.float32)
            x, y = x * cos - y * sin, y * cos + x * sin
            if LIMIT > 0:
                x, y = tl.clamp(x, -LIMIT, LIMIT), tl.clamp(y, -LIMIT, LIMIT)
            if INTERLEAVED:
                tl.store(write + both, tl.reshape(tl.join(x, y), TILE, 2 * PADDED_PAIRS), in_both)
            else:
                tl.store(write + pair, x, in_pairs)
                tl.store(write + PAIRS + pair, y, in_pairs)
        tl.store(write + rest, unturned, in_rest)
        read += HEAD_STRIDE
        write += HEAD_STRIDE


class Launch:
    """Layers that differ only in where their cache is, and in their frequencies."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        first = layers[0]
        self.cache, self.group = first.cache, first.group
        offsets = [
            (layer.cache.data_ptr() - self.cache.data_ptr()) // self.cache.element_size() for layer in layers
        ]
        # Stored divided, so that the compiler can see that wide loads are aligned.
        alignment = math.gcd(16, *offsets)
        turns = [_fixed_point(frequency) for layer in layers for frequency in layer.rope.frequencies]
        self.offsets = torch.tensor([offset // alignment for offset in offsets], device=self.cache.device)
        self.turns = torch.tensor(turns or [0], dtype=torch.int64, device=self.cache.device)
        _, heads, block_size, width = self.cache.shape
        pairs = len(first.rope.frequencies)
        self.constants: dict[str, Any] = {
            "BLOCK_STRIDE": self.cache.stride(0),
            "HEAD_STRIDE": self.cache.stride(1),
            "SLOT_STRIDE": self.cache.stride(2),
            "BLOCK_SIZE": block_size,
            "HEADS": heads,
            "WIDTH": width,
            "PAIRS": pairs,
            "PADDED_PAIRS": triton.next_power_of_2(max(pairs, 1)),
            "PADDED_REST": triton.next_power_of_2(width - 2 * pairs),
            "INTERLEAVED": first.rope.interleaved,
            "LIMIT": torch.finfo(self.cache.dtype).max if self.cache.element_size() == 1 else 0.0,
            "ALIGNMENT": alignment,
            "TILE": _TILE,
        }

    def __call__(self, moves: torch.Tensor) -> None:
        count = moves.shape[1]
        sources, targets = moves[1 + 2 * self.group], moves[2 + 2 * self.group]
        splice_kernel[triton.cdiv(count, _TILE), len(self.offsets)](
            self.cache, self.offsets, self.turns, moves[0], sources, targets, count, **self.constants
        )


class TritonSplicer:
    def __init__(self, layers: Sequence[Layer]) -> None:
        alike: dict[Any, list[Layer]] = {}
        for layer in layers:
            cache, rope = layer.cache, layer.rope
            if cache.stride(3) != 1:
                raise ValueError("a head's dimensions are not contiguous in the cache")
            kind = (
                layer.group,
                cache.dtype,
                cache.shape,
                cache.stride(),
                len(rope.frequencies),
                rope.interleaved,
            )
            alike.setdefault(kind, []).append(layer)
        self.launches = [Launch(group) for group in alike.values()]

    def __call__(self, moves: torch.Tensor) -> None:
        moves = upload(moves, self.launches[0].cache.device)
        for launch in self.launches:
            launch(moves)


def _fixed_point(frequency: float) -> int:
    return (round(frequency / math.tau * 2**64) + 2**63) % 2**64 - 2**63
