"""Divides a step's rows among attention calls. Layers that are given the same rows share one plan.

Rows whose block tables agree share a context: one copy of those blocks out of the KV cache. Short rows that
are near each other in a context share a tile: one call, with a mask that hides from each query what its own
row may not see. A tile covers only keys that at least one of its rows would read by itself.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

# Queries that see an earlier context go in tiles, so that little of the masked half is computed.
_MOST_QUERIES = 256
# A call costs about as much as this many more queries, plus this many more pairs of a query and a key.
_CALL_IN_QUERIES = 16
_CALL_IN_PAIRS = 4000


class Tile(NamedTuple):
    """`tokens` index the batch and `keys` the context.

    `positions` are the queries', counted from the start of `keys`, in rising order.
    """

    tokens: slice | torch.Tensor
    keys: slice
    positions: range | tuple[int, ...]


class Context(NamedTuple):
    blocks: torch.Tensor
    tiles: list[Tile]
    longest_row: int


class _Run(NamedTuple):
    """Consecutive tokens of one row. They see the keys at positions [oldest, end)."""

    tokens: range
    oldest: int
    end: int

    @classmethod
    def of(cls, tokens: range, end: int, window: int) -> "_Run":
        # Blocks that have left the window may have been given to someone else.
        return cls(tokens, max(end - len(tokens) - window + 1, 0) if window else 0, end)


@dataclass
class _SharedBlocks:
    """Columns of a block table, from `first_column` on, and the rows that read them."""

    first_column: int
    ids: list[int]
    rows: list[_Run]
    longest_row: int

    def join(self, row: _Run, first_column: int, ids: list[int]) -> bool:
        """Take a row that ends no later than the others, if the columns that both have are equal."""
        more = max(self.first_column - first_column, 0)
        start, common = first_column + more - self.first_column, ids[more:]
        if not common or self.ids[start : start + len(common)] != common:
            return False
        self.first_column, self.ids = self.first_column - more, ids[:more] + self.ids
        self.rows.append(row)
        return True


def plan(
    query_start_loc: torch.Tensor,
    seq_lens: torch.Tensor,
    block_table: torch.Tensor,
    block_size: int,
    window: int,
    has_causal_kernel: bool,
) -> list[Context]:
    """`window` is 0 for none. A causal kernel needs no mask, so it gets a row from position 0 whole."""
    starts, lengths = tuple(query_start_loc.tolist()), tuple(seq_lens.tolist())
    width = -(-max(lengths, default=0) // block_size)
    # Plans are found by content, since drafting changes these tensors in place between passes.
    table = block_table.numpy()[: len(starts) - 1, :width].astype(np.int32, copy=False)
    return _plan(starts, lengths, table.tobytes(), table.shape, block_size, window, has_causal_kernel)


@functools.lru_cache(maxsize=16)
def _plan(
    starts: tuple[int, ...],
    lengths: tuple[int, ...],
    cells: bytes,
    shape: tuple[int, ...],
    block_size: int,
    window: int,
    has_causal_kernel: bool,
) -> list[Context]:
    table = np.frombuffer(cells, np.int32).reshape(shape)
    groups: list[_SharedBlocks] = []
    holders: dict[int, _SharedBlocks] = {}
    for index in sorted(range(len(starts) - 1), key=lengths.__getitem__, reverse=True):
        row = _Run.of(range(starts[index], starts[index + 1]), lengths[index], window)
        if not row.tokens or not row.end:
            continue
        first_column = row.oldest // block_size
        ids = table[index, first_column : -(-row.end // block_size)].tolist()
        group = holders.get(ids[-1])
        if group is None or not group.join(row, first_column, ids):
            group = _SharedBlocks(first_column, ids, [row], index)
            groups.append(group)
        holders.update(dict.fromkeys(ids, group))
    contexts = []
    for group in groups:
        runs = [run for row in group.rows for run in _split(row, window, has_causal_kernel)]
        tiles = [_tile(near, group.first_column * block_size) for near in _neighbours(runs)]
        contexts.append(Context(torch.tensor(group.ids), tiles, group.longest_row))
    return contexts


def _split(row: _Run, window: int, has_causal_kernel: bool) -> Iterator[_Run]:
    is_whole = has_causal_kernel and len(row.tokens) == row.end and not 0 < window < row.end
    size = row.end if is_whole else _MOST_QUERIES
    for start in range(0, len(row.tokens), size):
        tokens = row.tokens[start : start + size]
        yield _Run.of(tokens, row.end - (row.tokens.stop - tokens.stop), window)


def _neighbours(runs: Sequence[_Run]) -> Iterator[list[_Run]]:
    """Runs share a call until the pairs that its mask must hide would cost more than another call."""
    near: list[_Run] = []
    count = needed = oldest = 0
    for run in sorted(runs, key=lambda run: run.end, reverse=True):
        if near:
            queries, keys = count + len(run.tokens), near[0].end - min(oldest, run.oldest)
            hidden = queries * keys - needed - len(run.tokens) * (run.end - run.oldest)
            is_cheap = hidden <= _CALL_IN_QUERIES * keys + _CALL_IN_PAIRS
            if not is_cheap or queries > _MOST_QUERIES or run.end < oldest:
                yield near
                near, count, needed = [], 0, 0
        oldest = min(oldest, run.oldest) if near else run.oldest
        count, needed = count + len(run.tokens), needed + len(run.tokens) * (run.end - run.oldest)
        near.append(run)
    yield near


def _tile(runs: Sequence[_Run], context_start: int) -> Tile:
    oldest = min(run.oldest for run in runs)
    keys = slice(oldest - context_start, runs[0].end - context_start)
    positions = [range(run.end - len(run.tokens) - oldest, run.end - oldest) for run in runs]
    if len(runs) == 1:
        return Tile(slice(runs[0].tokens.start, runs[0].tokens.stop), keys, positions[0])
    pairs = (zip(some, run.tokens, strict=True) for some, run in zip(positions, runs, strict=True))
    rising, tokens = zip(*sorted(itertools.chain.from_iterable(pairs)), strict=True)
    return Tile(torch.tensor(tokens), keys, rising)
