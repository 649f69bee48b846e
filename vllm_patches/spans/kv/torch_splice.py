"""The splice in torch: gather KV, turn the keys, scatter."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from vllm_patches.spans.kv.rope import Rope

# In float32. Small enough to stay in a CPU's cache, and large enough that a GPU is not held up by launches.
CPU_CHUNK_BYTES, CHUNK_BYTES = 2 << 20, 16 << 20


@dataclass(frozen=True, eq=False)
class Layer:
    """`cache` is [blocks, heads, block size, K then V], with any strides. An fp8 cache has its fp8 type."""

    cache: torch.Tensor
    key_size: int
    group: int = 0
    rope: Rope = field(default_factory=Rope)

    def read(self, slots: torch.Tensor) -> torch.Tensor:
        """[tokens, heads, K then V], in float32."""
        rows = self._rows()
        found = self._bits()[self._index(slots)] if rows is None else rows.index_select(0, slots)
        return found.view(self.cache.dtype).float()

    def write(self, slots: torch.Tensor, values: torch.Tensor) -> None:
        if self.cache.element_size() == 1:
            # An fp8 scale is one factor for a head, so it commutes with the turn. But a turn can overflow.
            limit = torch.finfo(self.cache.dtype).max
            values = values.clamp(-limit, limit)
        bits, rows = self._bits(), self._rows()
        values = values.to(self.cache.dtype).view(bits.dtype)
        if rows is None:
            bits[self._index(slots)] = values
        else:
            rows.index_copy_(0, slots, values)

    def _rows(self) -> torch.Tensor | None:
        """One row a slot, if slots are evenly spaced. That is quicker to index."""
        if self.cache.stride(0) != self.cache.shape[2] * self.cache.stride(2):
            return None
        return self._bits().transpose(1, 2).view(-1, self.cache.shape[1], self.cache.shape[3])

    def _bits(self) -> torch.Tensor:
        return self.cache.view(torch.uint8) if self.cache.element_size() == 1 else self.cache

    def _index(self, slots: torch.Tensor) -> tuple[torch.Tensor, slice, torch.Tensor]:
        return slots // self.cache.shape[2], slice(None), slots % self.cache.shape[2]


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """From pinned memory, a copy does not make the host wait."""
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class TorchSplicer:
    def __init__(self, layers: Sequence[Layer], chunk_bytes: int = 0) -> None:
        self._device = layers[0].cache.device
        budget = chunk_bytes or (CPU_CHUNK_BYTES if self._device.type == "cpu" else CHUNK_BYTES)
        self._chunk = max(
            1, budget // max(4 * layer.cache.shape[1] * layer.cache.shape[3] for layer in layers)
        )
        self._by_rope: dict[Rope, list[Layer]] = {}
        for layer in layers:
            self._by_rope.setdefault(layer.rope, []).append(layer)

    def __call__(self, moves: torch.Tensor) -> None:
        for chunk in moves.split(self._chunk, dim=1):
            slots = upload(chunk[1:].contiguous(), self._device)
            for rope, layers in self._by_rope.items():
                cos, sin = (upload(table, self._device) for table in rope.angles(chunk[0]))
                for layer in layers:
                    values = layer.read(slots[2 * layer.group])
                    rope.turn(values, cos, sin)
                    layer.write(slots[2 * layer.group + 1], values)
