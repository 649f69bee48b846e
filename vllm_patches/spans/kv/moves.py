"""From a step's copies to cache slots, a bounded number at a time."""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
import torch

from vllm_patches.spans.planning.step import Blocks, Step

_BATCH = 1 << 15


def moves(steps: Sequence[Step], block_size: int) -> Iterator[torch.Tensor]:
    """Tensors with a column for each token. Row 0 is its shift in position; rows 1 + 2g and 2 + 2g are its
    source and target slots in KV cache group g."""
    tables: list[Blocks] = []
    runs = []
    used = 0

    def place(blocks: Blocks) -> int:
        """Where the table's position 0 is, once all tables are laid end to end."""
        nonlocal used
        tables.append(blocks)
        used += len(blocks[0])
        return (used - len(blocks[0])) * block_size

    for step in steps:
        target = place(step.block_ids) if step.copies else 0
        for start, end, offset, blocks in step.copies:
            runs.append((end - start, start - offset, place(blocks) + offset, target + start))
    if not runs:
        return
    table = np.stack([np.fromiter(chain(*group), np.int64, used) for group in zip(*tables, strict=True)])
    lengths, shifts, sources, targets = np.array(runs, np.int64).T
    ends = lengths.cumsum()
    for first in range(0, ends[-1], _BATCH):
        tokens = np.arange(first, min(first + _BATCH, ends[-1]))
        run = ends.searchsorted(tokens, "right")
        within = tokens - (ends - lengths)[run]
        result = np.empty((1 + 2 * len(table), len(tokens)), np.int64)
        result[0] = shifts[run]
        for row, starts in ((1, sources), (2, targets)):
            block, offset = np.divmod(starts[run] + within, block_size)
            result[row::2] = table[:, block] * block_size + offset
        yield torch.from_numpy(result)
