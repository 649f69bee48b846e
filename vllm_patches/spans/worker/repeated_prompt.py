"""The KV of a prompt of one repeated token, which calibration and the self-check both work from.

In such a prompt, a layer's KV differs by position only through RoPE. So splicing the first half onto the
second must change nothing.
"""

from collections.abc import Sequence

import torch

from vllm_patches.spans.kv.layout import Layer
from vllm_patches.spans.kv.moves import Moves, moves
from vllm_patches.spans.messages import Blocks, Copy, Step
from vllm_patches.spans.planning.block_sizes import BlockSizes

MIN_LENGTH, LENGTH = 16, 128


def first_half_onto_second(block_ids: Blocks, length: int, block_sizes: BlockSizes) -> Moves:
    # Odd, so that a token's place in its block changes too.
    shift = length // 2 + 1 | 1
    step = Step(block_ids, [], [Copy(shift, length, 0, block_ids)], False)
    (found,) = moves([block_sizes.in_smallest_blocks(step)], block_sizes.smallest)
    return found


def relative_errors(
    layer: Layer, found: torch.Tensor, expected: torch.Tensor, parts: Sequence[range] = ()
) -> torch.Tensor:
    """For each token, the error in whichever part is furthest off. By default all of the layout's count."""
    errors = []
    for part in parts or layer.layout.parts:
        wrong, right = (vectors[..., part.start : part.stop] for vectors in (found - expected, expected))
        errors.append(wrong.norm(dim=(1, 2)) / right.norm(dim=(1, 2)))
    return torch.stack(errors).amax(0)
