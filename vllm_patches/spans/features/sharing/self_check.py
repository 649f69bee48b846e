"""The self-check of sharing: attention over shared blocks must give what vLLM's own gives over a copy.

It uses random KV. In the prompt of one repeated token all values are alike, so any weights would do.
"""

from collections.abc import Callable

import torch

from vllm_patches.spans.features.sharing.layout import place
from vllm_patches.spans.features.sharing.shifts import Batch, ShiftTable
from vllm_patches.spans.kv.layout import Layer
from vllm_patches.spans.kv.moves import moves
from vllm_patches.spans.kv.torch_splice import TorchSplicer
from vllm_patches.spans.messages import Copy, Step
from vllm_patches.spans.planning.segments import SplicedSegment
from vllm_patches.spans.worker.self_check import Failed, tolerance

# With the null block, which is left alone.
NUM_BLOCKS = 9
_SOURCE, _REQUEST = [1, 2, 3], [4, 5, 6, 7, 8]
# On top of the shift within so short a prompt, so that slow frequencies rotate too.
_EXTRA_SHIFT = 1000

# The attention of these queries. With no table, it is that of vLLM's own backend.
Attend = Callable[[torch.Tensor, Batch, ShiftTable | None], torch.Tensor]


def compare_with_copying(layer: Layer, num_heads: int, logit_scale: float, attend: Attend) -> None:
    """Raises `Failed`, and overwrites the first blocks. A logit is `logit_scale` * query * stored key."""
    num_blocks, num_kv_heads, size, width = layer.cache.shape
    if num_blocks < NUM_BLOCKS:
        raise Failed(f"{num_blocks} blocks are too few for the self-check")
    device, generator = layer.cache.device, torch.Generator().manual_seed(0)

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)

    def splice(copies: list[Copy]) -> None:
        copies = [copy._replace(extra_shift=copy.extra_shift + _EXTRA_SHIFT) for copy in copies]
        TorchSplicer([layer])(*moves([Step((_REQUEST,), [], copies, False)], size))

    def batch(table: list[int], num_queries: int) -> Batch:
        lists = ([0, num_queries], [5 * size - 3], [table])
        starts, lengths, tables = (torch.tensor(one, dtype=torch.int32, device=device) for one in lists)
        return Batch(starts, lengths, tables, num_queries)

    slots = torch.arange(size, NUM_BLOCKS * size, device=device)
    layer.write(slots, random(len(slots), num_kv_heads, width))
    head_size = len(layer.layout.keys)
    # A prefill and a decode, with logits of about 1.
    queries = [random(count, num_heads, head_size) / (logit_scale * head_size**0.5) for count in (9, 1)]

    segment = SplicedSegment(2 * size - 5, 4 * size, 0, 3)
    splice([Copy(segment.start, segment.end, segment.offset, (_SOURCE,))])
    expected = [attend(some, batch(_REQUEST, len(some)), None) for some in queries]

    placement = place(segment, size)
    splice(placement.copies((_SOURCE,)))
    table, shifts = list(_REQUEST), ShiftTable(1, len(_REQUEST), device)
    table[placement.shared.first] = _SOURCE[placement.first_source_block]
    shifts.write(1, (placement.shared._replace(shift=placement.shared.shift + _EXTRA_SHIFT),))
    shifts.set_batch([1])
    for some, right in zip(queries, expected, strict=True):
        found = attend(some, batch(table, len(some)), shifts)
        error = ((found.float() - right.float()).norm() / right.float().norm()).item()
        # Written so that NaN fails.
        if not error <= tolerance(layer):
            raise Failed(
                f"attention over shared blocks differs from attention over a copy in layer {layer.name}, by "
                f"{error:.2g} where {tolerance(layer)} is allowed"
            )
