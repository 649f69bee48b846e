"""Scoring in two Triton kernels that read the keys in place. Layers that are alike share the launches.

The first finds each query's softmax total. The second computes the logits again, and keeps each key's largest
weight. So all that is written is a number for each query and one for each position.
"""

import math
from collections.abc import Hashable, Mapping, Sequence

import torch
import triton
import triton.language as tl

from vllm_patches.spans.kv.layout import Layer
from vllm_patches.spans.kv.triton_caches import Caches
from vllm_patches.spans.kv.triton_e4m3 import decode
from vllm_patches.spans.worker.scoring import Asking, Shape

_QUERIES, _KEYS = 64, 64
# Only these change between calls, so the self-check compiles all that serving needs.
_VARYING = {
    "do_not_specialize": ["length", "num_tokens", "num_rows"],
    "do_not_specialize_on_alignment": ["slots"],
}


@triton.jit
def _read(pointers: tl.tensor, mask: tl.tensor, E4M3_AS_BYTES: tl.constexpr) -> tl.tensor:
    stored = tl.load(pointers, mask, 0.0)
    return decode(stored) if E4M3_AS_BYTES else stored


@triton.jit(**_VARYING)
def scoring_kernel(
    scores: tl.tensor,
    totals: tl.tensor,
    queries: tl.tensor,
    addresses: tl.tensor,
    slots: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    length: tl.tensor,
    num_tokens: tl.tensor,
    num_rows: tl.tensor,
    FINDS_TOTALS: tl.constexpr,
    DTYPE: tl.constexpr,
    E4M3_AS_BYTES: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    FIRST: tl.constexpr,
    SIZE: tl.constexpr,
    FIRST_ROTATED: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNK: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A program has one layer's KV head, whose rows are the tokens of each query head that shares it.

    With FINDS_TOTALS it takes some rows through all keys, and otherwise some keys through all rows. A key is
    SIZE dimensions from FIRST on, read CHUNK at a time. PAIRS is 0 unless it has yet to be rotated.
    Logits are in base 2.
    """
    tile, head = tl.program_id(0), tl.program_id(1)
    cache = tl.multiple_of(tl.load(addresses + head // HEADS).to(tl.pointer_type(DTYPE)), ALIGNMENT)
    cache += (head % HEADS).to(tl.int64) * HEAD_STRIDE + FIRST
    first_row = head.to(tl.int64) * num_rows
    # Finite, so that a row that has seen no key yet gets weights of 0 and not NaN.
    largest = tl.full([QUERIES if FINDS_TOTALS else KEYS], -1e30, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    for step in range(tl.cdiv(length, KEYS) if FINDS_TOTALS else tl.cdiv(num_rows, QUERIES)):
        row = (tile if FINDS_TOTALS else step) * QUERIES + tl.arange(0, QUERIES)
        position = (step if FINDS_TOTALS else tile) * KEYS + tl.arange(0, KEYS)
        is_row, is_key = row < num_rows, position < length
        slot = tl.load(slots + position, is_key, 0)
        own_keys = (cache + slot // PAGE_SIZE * PAGE_STRIDE + slot % PAGE_SIZE * SLOT_STRIDE)[:, None]
        own_queries = (queries + (first_row + row) * SIZE)[:, None]
        logits = tl.zeros([QUERIES, KEYS], tl.float32)
        for start in range(0, SIZE, CHUNK):
            dimension = start + tl.arange(0, CHUNK)[None, :]
            in_keys = is_key[:, None] & (dimension < SIZE)
            some = tl.load(own_queries + dimension, is_row[:, None] & (dimension < SIZE), 0.0)
            keys = _read(own_keys + dimension, in_keys, E4M3_AS_BYTES).to(some.dtype)
            if PAIRS > 0:
                within = dimension - FIRST_ROTATED
                is_second = within % 2 == 1 if INTERLEAVED else within >= PAIRS
                rotates = in_keys & (within >= 0) & (within < 2 * PAIRS)
                pair = position[:, None] * PAIRS + (within // 2 if INTERLEAVED else within % PAIRS)
                partner = dimension + tl.where(is_second, -1, 1) * (1 if INTERLEAVED else PAIRS)
                crossed = _read(own_keys + partner, rotates, E4M3_AS_BYTES).to(tl.float32)
                crossed *= tl.load(sines + pair, rotates, 0.0) * tl.where(is_second, 1.0, -1.0)
                keys = (keys.to(tl.float32) * tl.load(cosines + pair, rotates, 1.0) + crossed).to(some.dtype)
            logits = tl.dot(some, tl.trans(keys), logits, input_precision="ieee")
        distance = (length - num_tokens + row % num_tokens)[:, None] - position[None, :]
        is_seen = is_row[:, None] & (distance >= 0)
        if WINDOW > 0:
            is_seen &= distance < WINDOW
        logits = tl.where(is_seen, logits, float("-inf"))
        if FINDS_TOTALS:
            new_largest = tl.maximum(largest, tl.max(logits, 1))
            total = total * tl.exp2(largest - new_largest) + tl.sum(tl.exp2(logits - new_largest[:, None]), 1)
            largest = new_largest
        else:
            shares = logits - tl.load(totals + first_row + row, is_row, 0.0)[:, None]
            largest = tl.maximum(largest, tl.max(shares, 0))
    if FINDS_TOTALS:
        own = tile * QUERIES + tl.arange(0, QUERIES)
        tl.store(totals + first_row + own, largest + tl.log2(tl.maximum(total, 1e-30)), own < num_rows)
    else:
        own = tile * KEYS + tl.arange(0, KEYS)
        tl.atomic_max(scores + own, tl.exp2(largest), own < length, sem="relaxed")


class _Launches:
    """For layers that differ only in where their cache is."""

    def __init__(self, layers: Sequence[Layer], window: int) -> None:
        self._caches, first = Caches(layers), layers[0]
        keys, dtype = first.layout.keys, first.cache.dtype
        # fp8 keys are exact in bfloat16, which Triton's interpreter cannot multiply.
        self._dtype = torch.bfloat16 if dtype.itemsize == 1 else dtype
        if triton.knobs.runtime.interpret and self._dtype == torch.bfloat16:
            self._dtype = torch.float32
        self._constants = {
            **self._caches.constants,
            "FIRST": keys.start,
            "SIZE": len(keys),
            "FIRST_ROTATED": first.rotated.start - keys.start,
            "INTERLEAVED": first.rope.interleaved,
            "WINDOW": window,
            "QUERIES": _QUERIES,
            "KEYS": _KEYS,
        }

    def __call__(self, asking: Asking, scores: torch.Tensor) -> None:
        layers = self._caches.layers
        first, slots = layers[0], asking.slots[layers[0].group]
        stacked = torch.stack([asking.queries[layer] for layer in layers]) * math.log2(math.e)
        _, num_tokens, num_heads, size = stacked.shape
        queries = stacked.transpose(1, 2).to(self._dtype).contiguous()
        num_kv_heads = first.cache.shape[1]
        num_rows, totals = num_heads // num_kv_heads * num_tokens, stacked.new_empty(queries.shape[:3])
        angles = [table.contiguous() for table in asking.angles.get(first.rope, ())]
        num_pairs = len(first.rotated) // 2 if angles else 0
        # A tile must fit in registers.
        chunk = (
            16
            if num_pairs or self._dtype == torch.float32
            else min(max(triton.next_power_of_2(size), 16), 64)
        )
        for finds_totals, num_tiles in (
            (True, triton.cdiv(num_rows, _QUERIES)),
            (False, triton.cdiv(len(slots), _KEYS)),
        ):
            scoring_kernel[num_tiles, len(layers) * num_kv_heads](
                scores,
                totals,
                queries,
                self._caches.addresses,
                slots,
                *(angles or (scores, scores)),
                len(slots),
                num_tokens,
                num_rows,
                FINDS_TOTALS=finds_totals,
                PAIRS=num_pairs,
                CHUNK=chunk,
                num_stages=2,
                **self._constants,
            )
            if finds_totals and asking.weights is not None:
                totals -= asking.weights.log2()


class TritonScoring:
    def __init__(self, shapes: Mapping[Layer, Shape]) -> None:
        alike: dict[Hashable, list[Layer]] = {}
        for layer, shape in shapes.items():
            alike.setdefault((layer.group, layer.geometry(), layer.layout, layer.rope, shape), []).append(
                layer
            )
        self._launches = [_Launches(layers, shapes[layers[0]].window) for layers in alike.values()]

    def __call__(self, asking: Asking) -> torch.Tensor:
        scores = torch.zeros(asking.slots.shape[1], device=asking.slots.device, dtype=torch.float32)
        for launch in self._launches:
            launch(asking, scores)
        return scores
