"""Where things are in a layer's KV cache. No other file knows.

A **slot** holds one token's KV. Slots are numbered as in vLLM's slot mapping, straight through the pool. The
scheduler deals in blocks of slots. An attention backend may want smaller ones, and vLLM then shapes the
tensor as *pages*, several to a block and in order, which leaves every slot's number as it was:

    block  |       0       |       1       |      `slot_numbers` goes from blocks to slots
    slot    0 1 2 3 4 5 6 7 8 9 ...
    page   |   0   |   1   |   2   |   3   |      `Geometry` goes from slots to memory

In a slot, each head has a vector of `width` numbers. A `Layout` says what they are.

To add a layout, write a function like `keys_then_values` and list it in `LAYOUTS`. If it needs more facts
about a layer, add them to `Declared`, which `hooks/worker/layers.py` fills in. The torch splice, the kernel,
calibration, the self-check and the probe all follow the `Layout` that it returns.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from vllm_patches.spans.kv.rope import Rope


class Layout(NamedTuple):
    """A head's vector for one token. The self-check judges each of its `parts` against its own magnitude.

    RoPE rotates the first dimensions of the part `rotary`, as many as the layer's frequencies cover.
    `keys` is what a query is multiplied with. Without it, a probe cannot score the layer.
    """

    parts: tuple[range, ...]
    rotary: range
    keys: range = range(0)


class Declared(NamedTuple):
    """What vLLM says of a layer. `repacked` is true if its backend arranges heads in a way of its own.

    `latent_size` is 0 unless the layer has multi-head latent attention.
    """

    num_kv_heads: int
    head_size: int
    head_size_v: int
    repacked: bool = False
    latent_size: int = 0


# A view of the cache as [pages, heads, page size, width], with any strides, and what the last axis holds.
Recognised = tuple[torch.Tensor, Layout]


def keys_then_values(cache: torch.Tensor, declared: Declared) -> Recognised | None:
    """The cache of FlashAttention, FlashInfer, Triton attention and FlexAttention."""
    width = declared.head_size + declared.head_size_v
    # The shape alone is not enough: with two KV heads, a cache of all keys and then all values has it too.
    if declared.repacked or cache.dim() != 4 or cache.shape[1::2] != (declared.num_kv_heads, width):
        return None
    keys, values = range(declared.head_size), range(declared.head_size, width)
    return cache, Layout(parts=(keys, values), rotary=keys, keys=keys)


def latent_then_rotary(cache: torch.Tensor, declared: Declared) -> Recognised | None:
    """The cache of multi-head latent attention. It has one head, no values, and in some models no RoPE."""
    width = declared.head_size
    if not declared.latent_size or declared.repacked or cache.dim() != 3 or cache.shape[2] != width:
        return None
    latent, rotary = range(declared.latent_size), range(declared.latent_size, width)
    return cache.unsqueeze(1), Layout((latent, rotary) if rotary else (latent,), rotary, keys=range(width))


LAYOUTS: tuple[Callable[[torch.Tensor, Declared], Recognised | None], ...] = (
    latent_then_rotary,
    keys_then_values,
)


def recognise(cache: torch.Tensor, declared: Declared, block_size: int) -> Recognised | None:
    """None if no layout fits, or if a block is not a whole number of pages."""
    for layout in LAYOUTS:
        if (found := layout(cache, declared)) and block_size % found[0].shape[2] == 0:
            return found
    return None


def slot_numbers(block_tables: np.ndarray, positions: np.ndarray, block_size: int) -> np.ndarray:
    """The slots of these positions as [groups, positions], from block ids as [groups, blocks]."""
    block, offset = np.divmod(positions, block_size)
    return block_tables[:, block] * block_size + offset


class Geometry(NamedTuple):
    """All that a kernel needs to find a number in a layer's cache. Counted in elements, it is at

    slot // page_size * page_stride + slot % page_size * slot_stride + head * head_stride + dimension
    """

    dtype: torch.dtype
    page_size: int
    page_stride: int
    slot_stride: int
    head_stride: int
    heads: int
    width: int
    rotated: range


@dataclass(frozen=True, eq=False)
class Layer:
    """One layer's cache, as `recognise` gives it. An fp8 cache has its fp8 type, not uint8.

    `group` is the layer's KV cache group, each of which has block tables of its own.
    """

    cache: torch.Tensor
    layout: Layout
    group: int = 0
    rope: Rope = field(default_factory=Rope)
    name: str = ""

    @cached_property
    def rotated(self) -> range:
        """The dimensions that change with a token's position. The rest are copied as they are."""
        return self.layout.rotary[: self.rope.size]

    @property
    def numbers_per_slot(self) -> int:
        return self.cache.shape[1] * self.cache.shape[3]

    @property
    def limit(self) -> float | None:
        """The largest fp8 number. An fp8 scale is one factor for a head, so it commutes with a rotation. But
        vLLM chose it for the keys as they were, and a rotation can take one out of range."""
        return torch.finfo(self.cache.dtype).max if self.cache.element_size() == 1 else None

    def geometry(self) -> Geometry:
        _, heads, page_size, width = self.cache.shape
        page_stride, head_stride, slot_stride, dimension_stride = self.cache.stride()
        if dimension_stride != 1:
            raise ValueError("a head's dimensions are not contiguous in the cache")
        return Geometry(
            self.cache.dtype, page_size, page_stride, slot_stride, head_stride, heads, width, self.rotated
        )

    def read(self, slots: torch.Tensor) -> torch.Tensor:
        """A copy as [tokens, heads, width], in float32."""
        by_slot = self._by_slot
        found = self._bits[self._index(slots)] if by_slot is None else by_slot.index_select(0, slots)
        return found.view(self.cache.dtype).float()

    def rotate(self, vectors: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> None:
        """Moves what `read` gave to other positions, in place. The angles are from `Rope.angles`."""
        self.rope.rotate(vectors[..., self.rotated.start : self.rotated.stop], cos, sin)

    def write(self, slots: torch.Tensor, vectors: torch.Tensor) -> None:
        if limit := self.limit:
            vectors = vectors.clamp(-limit, limit)
        bits = vectors.to(self.cache.dtype).view(self._bits.dtype)
        if self._by_slot is None:
            self._bits[self._index(slots)] = bits
        else:
            self._by_slot.index_copy_(0, slots, bits)

    def erase(self, slots: torch.Tensor) -> None:
        self._bits[self._index(slots)] = 0

    @cached_property
    def _bits(self) -> torch.Tensor:
        """torch cannot index every fp8 type."""
        return self.cache.view(torch.uint8) if self.cache.element_size() == 1 else self.cache

    @cached_property
    def _by_slot(self) -> torch.Tensor | None:
        """A view as [slots, heads, width], if slots are evenly spaced. That is quicker to index."""
        _, heads, page_size, width = self.cache.shape
        if self.cache.stride(0) != page_size * self.cache.stride(2):
            return None
        return self._bits.transpose(1, 2).view(-1, heads, width)

    def _index(self, slots: torch.Tensor) -> tuple[torch.Tensor, slice, torch.Tensor]:
        page_size = self.cache.shape[2]
        return slots // page_size, slice(None), slots % page_size
