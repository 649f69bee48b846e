"""The splice in torch: gather KV, rotate the keys, scatter."""

from collections.abc import Sequence

from vllm_patches.spans.kv.layout import Layer
from vllm_patches.spans.kv.moves import Moves, upload
from vllm_patches.spans.kv.rope import Rope

# How much of one layer is handled at once, in float32. Small enough to stay in a CPU's cache, and large
# enough that a GPU is not held up by launches.
CPU_CHUNK_BYTES, CHUNK_BYTES = 2 << 20, 16 << 20


class TorchSplicer:
    def __init__(self, layers: Sequence[Layer], chunk_bytes: int = 0) -> None:
        self._device = layers[0].cache.device
        chunk_bytes = chunk_bytes or (CPU_CHUNK_BYTES if self._device.type == "cpu" else CHUNK_BYTES)
        self._chunk_tokens = max(1, chunk_bytes // max(4 * layer.numbers_per_slot for layer in layers))
        self._by_rope: dict[Rope, list[Layer]] = {}
        for layer in layers:
            self._by_rope.setdefault(layer.rope, []).append(layer)

    def __call__(self, moves: Moves) -> None:
        for chunk in moves.split(self._chunk_tokens):
            on_device = chunk.to(self._device)
            for rope, layers in self._by_rope.items():
                cos, sin = (upload(table, self._device) for table in rope.angles(chunk.shifts))
                for layer in layers:
                    vectors = layer.read(on_device.sources(layer.group))
                    layer.rotate(vectors, cos, sin)
                    layer.write(on_device.targets(layer.group), vectors)
