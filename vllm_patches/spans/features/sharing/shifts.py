"""What attention needs in order to read shared blocks: each block's shift, and each layer's rotation.

Every tensor here keeps its address and is changed in place, so a CUDA graph may capture it. That holds for a
layer's rotation too, which calibration finds only after vLLM has captured its graphs.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from vllm_patches.spans.kv.moves import upload
from vllm_patches.spans.kv.rope import Rope, fixed_point
from vllm_patches.spans.messages import SharedBlocks

# A request's shared blocks, in order.
Shared = tuple[SharedBlocks, ...]


class Batch(NamedTuple):
    """Under vLLM's names. A row's queries are the last of its `seq_lens` tokens."""

    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor
    block_table: torch.Tensor
    max_query_len: int


class Rotation:
    """A layer's RoPE, in a form that needs no kernel of its own for each style.

    A query is rotated back by a shift as `query * cos(angle) + query[partners] * sin(angle)`, where `angle`
    is the shift times `frequencies`. Those are in `fixed_point`, and 0 for dimensions that RoPE leaves alone.
    """

    def __init__(self, head_size: int, device: torch.device) -> None:
        self.rope = Rope()
        self.partners = torch.arange(head_size, dtype=torch.int32, device=device)
        self.frequencies = torch.zeros(head_size, dtype=torch.int64, device=device)

    def set(self, rope: Rope) -> None:
        self.rope, size = rope, len(self.partners)
        partners, frequencies = list(range(size)), [0] * size
        for pair, frequency in enumerate(rope.frequencies):
            x, y = (2 * pair, 2 * pair + 1) if rope.interleaved else (pair, pair + len(rope.frequencies))
            partners[x], partners[y] = y, x
            frequencies[x], frequencies[y] = fixed_point(frequency), fixed_point(-frequency)
        self.partners.copy_(torch.tensor(partners))
        self.frequencies.copy_(torch.tensor(frequencies))


class ShiftTable:
    """It has a line for each request that shares, and line 0 for all the others.

    lines: [lines, blocks, 2]. For each place in a block table, its shift, and the place where the stretch of
        blocks with that shift ends. An end of 0 means never, so a line of zeros is ordinary attention.
    line_of_row: for each row of the batch. The rows of one request have the same line.
    """

    def __init__(self, max_rows: int, max_blocks: int, device: torch.device) -> None:
        self.lines = torch.zeros(max_rows + 1, max_blocks, 2, dtype=torch.int32, device=device)
        self.line_of_row = torch.zeros(max_rows, dtype=torch.int32, device=device)
        self._shared: list[Shared] = [()] * (max_rows + 1)
        self._line_of_row = [0] * max_rows

    def write(self, line: int, shared: Shared) -> None:
        if shared == self._shared[line]:
            return
        length = max(some[-1].indices.stop for some in (shared, self._shared[line]) if some)
        entries, reached = np.zeros((length, 2), np.int32), 0
        for blocks in shared:
            entries[reached : blocks.first] = 0, blocks.first
            reached = blocks.indices.stop
            entries[blocks.first : reached] = blocks.shift, reached
        self.lines[line, :length] = upload(torch.from_numpy(entries), self.lines.device)
        self._shared[line] = shared

    def set_batch(self, lines: list[int]) -> None:
        if lines != self._line_of_row[: len(lines)]:
            self._line_of_row[: len(lines)] = lines
            self.line_of_row[: len(lines)] = upload(torch.tensor(lines, dtype=torch.int32), self.lines.device)

    def shared_by_row(self, row: int) -> Shared:
        return self._shared[self._line_of_row[row]]


def angles_by_slot(
    rope: Rope, shared: Sequence[SharedBlocks], num_blocks: int, block_size: int, device: torch.device
) -> list[torch.Tensor]:
    """For `Rope.rotate`: what the key in each slot of a request's first blocks has yet to be rotated by."""
    by_block = rope.angles(_shifts_by_block(shared, num_blocks))
    return [
        upload(table, device).unsqueeze(1).expand(-1, block_size, -1, -1).flatten(0, 1) for table in by_block
    ]


def _shifts_by_block(shared: Sequence[SharedBlocks], num_blocks: int) -> torch.Tensor:
    shifts = np.zeros(num_blocks, np.int64)
    for first, count, shift in shared:
        shifts[first : first + count] = shift
    return torch.from_numpy(shifts)


def rotate_shared_keys(keys: torch.Tensor, rope: Rope, shared: Shared) -> None:
    """Attention's part in torch, on the CPU. `keys` are a copy of a row's, as [blocks, slots, heads, size].

    Rotating them in place leaves one ordinary call of attention, where rotating the query would need a call
    for each stretch of blocks.
    """
    if shared and rope.size:
        rotated = keys.float()
        rope.rotate(rotated, *_angles(rope, shared, len(keys)))
        if rotated is not keys:
            keys.copy_(rotated)


# Every layer asks for the same, and so does every step until the row has grown by a block.
@functools.lru_cache(maxsize=128)
def _angles(rope: Rope, shared: Shared, num_blocks: int) -> tuple[torch.Tensor, torch.Tensor]:
    cos, sin = rope.angles(_shifts_by_block(shared, num_blocks))
    return cos[:, None], sin[:, None]
