"""From a step's copies to cache slots, a bounded number of tokens at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch

from vllm_patches.spans.kv.layout import slot_numbers
from vllm_patches.spans.messages import Blocks, Step

_MAX_TOKENS = 1 << 15


@dataclass(frozen=True, eq=False)
class Moves:
    """For each of some tokens: how far its position moves, and between which slots in each KV cache group.

    They are rows of one tensor, so that one transfer takes them to the device.
    """

    _table: torch.Tensor

    @classmethod
    def of(cls, shifts: np.ndarray, sources: np.ndarray, targets: np.ndarray) -> "Moves":
        """From [tokens], [groups, tokens] and [groups, tokens]."""
        # Left to choose, NumPy may store the result by columns, and the kernel needs each row in one piece.
        table = np.empty((1 + len(sources) + len(targets), len(shifts)), np.int64)
        return cls(torch.from_numpy(np.concatenate([shifts[None], sources, targets], out=table)))

    def __len__(self) -> int:
        return self._table.shape[1]

    @property
    def num_groups(self) -> int:
        return len(self._table) // 2

    @property
    def shifts(self) -> torch.Tensor:
        return self._table[0]

    def sources(self, group: int) -> torch.Tensor:
        return self._table[1 + group]

    def targets(self, group: int) -> torch.Tensor:
        return self._table[1 + self.num_groups + group]

    def split(self, num_tokens: int) -> list["Moves"]:
        return [Moves(part) for part in self._table.split(num_tokens, dim=1)]

    def to(self, device: torch.device) -> "Moves":
        return Moves(upload(self._table, device))


# Copies the tokens' KV in every layer, and rotates their keys.
Splicer = Callable[[Moves], None]


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy to a GPU makes the host wait unless it is from memory that is pinned and has no gaps."""
    if device.type == "cuda":
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=True)


def moves(steps: Sequence[Step], block_size: int) -> Iterator[Moves]:
    """All copies of these steps, on the CPU."""
    # The block tables of all requests and sources are laid end to end, as if they were one long sequence's.
    tables: list[Blocks] = []
    num_blocks = 0

    def append(block_ids: Blocks) -> int:
        """Returns the position in that long sequence at which this table begins."""
        nonlocal num_blocks
        tables.append(block_ids)
        num_blocks += len(block_ids[0])
        return (num_blocks - len(block_ids[0])) * block_size

    copies = []
    for step in steps:
        request = append(step.block_ids) if step.copies else 0
        for start, end, offset, block_ids, extra_shift, _ in step.copies:
            shift = start - offset + extra_shift
            copies.append((end - start, shift, append(block_ids) + offset, request + start))
    if not copies:
        return
    by_group = zip(*tables, strict=True)
    joined = np.stack([np.fromiter(chain(*group), np.int64, num_blocks) for group in by_group])
    lengths, shifts, source_starts, target_starts = np.array(copies, np.int64).T
    ends = lengths.cumsum()
    for first in range(0, ends[-1], _MAX_TOKENS):
        tokens = np.arange(first, min(first + _MAX_TOKENS, ends[-1]))
        copy = ends.searchsorted(tokens, "right")
        within = tokens - (ends - lengths)[copy]
        yield Moves.of(
            shifts[copy],
            slot_numbers(joined, source_starts[copy] + within, block_size),
            slot_numbers(joined, target_starts[copy] + within, block_size),
        )
