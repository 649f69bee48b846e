"""The splice as one Triton kernel. Layers of one shape and style share a launch, and the host never waits."""

from collections.abc import Hashable, Sequence

import torch
import triton
import triton.language as tl

from vllm_patches.spans.kv.layout import Layer
from vllm_patches.spans.kv.moves import Moves
from vllm_patches.spans.kv.rope import fixed_point
from vllm_patches.spans.kv.triton_caches import Caches
from vllm_patches.spans.kv.triton_e4m3 import decode, encode

_TOKENS_PER_PROGRAM = 16


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor, E4M3_AS_BYTES: tl.constexpr) -> tl.tensor:
    stored = tl.load(pointers, mask)
    return decode(stored) if E4M3_AS_BYTES else stored.to(tl.float32)


@triton.jit
def _store(
    pointers: tl.tensor, numbers: tl.tensor, mask: tl.tensor, LIMIT: tl.constexpr, E4M3_AS_BYTES: tl.constexpr
) -> None:
    if E4M3_AS_BYTES:
        tl.store(pointers, encode(numbers), mask)
    elif LIMIT > 0:
        tl.store(pointers, tl.clamp(numbers, -LIMIT, LIMIT), mask)
    else:
        tl.store(pointers, numbers, mask)


# Triton compiles again for each new value or alignment of an argument that it specialises on. Only these four
# change between calls, so the self-check's call compiles all that serving needs.
@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["shifts", "sources", "targets"])
def splice_kernel(
    addresses: tl.tensor,
    frequencies: tl.tensor,
    shifts: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    count: tl.tensor,
    DTYPE: tl.constexpr,
    E4M3_AS_BYTES: tl.constexpr,
    LIMIT: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    BEFORE: tl.constexpr,
    PAIRS: tl.constexpr,
    AFTER: tl.constexpr,
    PADDED_BEFORE: tl.constexpr,
    PADDED_PAIRS: tl.constexpr,
    PADDED_AFTER: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program moves TILE tokens in one layer. Of a head's vector, it copies BEFORE dimensions, rotates
    PAIRS pairs and copies AFTER more. `Geometry` explains the strides."""
    layer = tl.program_id(1)
    token = tl.program_id(0) * TILE + tl.arange(0, TILE)
    live = token < count
    cache = tl.multiple_of(tl.load(addresses + layer).to(tl.pointer_type(DTYPE)), ALIGNMENT)
    source = tl.load(sources + token, live, 0)
    target = tl.load(targets + token, live, 0)
    read = (cache + source // PAGE_SIZE * PAGE_STRIDE + source % PAGE_SIZE * SLOT_STRIDE)[:, None]
    write = (cache + target // PAGE_SIZE * PAGE_STRIDE + target % PAGE_SIZE * SLOT_STRIDE)[:, None]

    # A full circle is 2**64, so the product wraps to the exact angle without float64, which GPUs throttle.
    pair = tl.arange(0, PADDED_PAIRS)[None, :]
    frequency = tl.load(frequencies + layer * PAIRS + pair, pair < PAIRS, 0)
    phase = tl.load(shifts + token, live, 0)[:, None] * frequency
    angle = phase.to(tl.float32) * (6.283185307179586 / 18446744073709551616.0)
    cos, sin = tl.cos(angle), tl.sin(angle)

    before = tl.arange(0, PADDED_BEFORE)[None, :]
    rotated = tl.arange(0, 2 * PADDED_PAIRS)[None, :]
    after = tl.arange(0, PADDED_AFTER)[None, :]
    in_before = live[:, None] & (before < BEFORE)
    in_pairs = live[:, None] & (pair < PAIRS)
    in_rotated = live[:, None] & (rotated < 2 * PAIRS)
    in_after = live[:, None] & (after < AFTER)
    for _ in range(HEADS):
        # Loaded early, so that it is on its way while the pairs are rotated.
        if AFTER > 0:
            tail = tl.load(read + BEFORE + 2 * PAIRS + after, in_after)
        if PAIRS > 0:
            if INTERLEAVED:
                both = _load(read + BEFORE + rotated, in_rotated, E4M3_AS_BYTES)
                x, y = tl.split(tl.reshape(both, TILE, PADDED_PAIRS, 2))
            else:
                x = _load(read + BEFORE + pair, in_pairs, E4M3_AS_BYTES)
                y = _load(read + BEFORE + PAIRS + pair, in_pairs, E4M3_AS_BYTES)
            x, y = x * cos - y * sin, y * cos + x * sin
            if INTERLEAVED:
                both = tl.reshape(tl.join(x, y), TILE, 2 * PADDED_PAIRS)
                _store(write + BEFORE + rotated, both, in_rotated, LIMIT, E4M3_AS_BYTES)
            else:
                _store(write + BEFORE + pair, x, in_pairs, LIMIT, E4M3_AS_BYTES)
                _store(write + BEFORE + PAIRS + pair, y, in_pairs, LIMIT, E4M3_AS_BYTES)
        if AFTER > 0:
            tl.store(write + BEFORE + 2 * PAIRS + after, tail, in_after)
        if BEFORE > 0:
            tl.store(write + before, tl.load(read + before, in_before), in_before)
        read += HEAD_STRIDE
        write += HEAD_STRIDE


class Launch:
    """Layers that differ only in where their cache is, and in their frequencies."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self._caches = Caches(layers)
        first = layers[0]
        device, geometry = first.cache.device, first.geometry()
        frequencies = [fixed_point(frequency) for layer in layers for frequency in layer.rope.frequencies]
        self._frequencies = torch.tensor(frequencies or [0], dtype=torch.int64, device=device)
        rotated = geometry.rotated
        sizes = {"BEFORE": rotated.start, "PAIRS": len(rotated) // 2, "AFTER": geometry.width - rotated.stop}
        self._constants = {
            **self._caches.constants,
            "LIMIT": first.limit or 0.0,
            **sizes,
            **{f"PADDED_{name}": triton.next_power_of_2(max(size, 1)) for name, size in sizes.items()},
            "INTERLEAVED": first.rope.interleaved,
            "TILE": _TOKENS_PER_PROGRAM,
        }

    def __call__(self, moves: Moves) -> None:
        """The moves must be on the device."""
        layers = self._caches.layers
        group = layers[0].group
        splice_kernel[triton.cdiv(len(moves), _TOKENS_PER_PROGRAM), len(layers)](
            self._caches.addresses,
            self._frequencies,
            moves.shifts,
            moves.sources(group),
            moves.targets(group),
            len(moves),
            **self._constants,
        )


class TritonSplicer:
    def __init__(self, layers: Sequence[Layer]) -> None:
        self._device = layers[0].cache.device
        alike: dict[Hashable, list[Layer]] = {}
        for layer in layers:
            alike.setdefault((layer.group, layer.geometry(), layer.rope.interleaved), []).append(layer)
        self.launches = [Launch(kind) for kind in alike.values()]

    def __call__(self, moves: Moves) -> None:
        on_device = moves.to(self._device)
        for launch in self.launches:
            launch(on_device)
