"""KV cache groups whose blocks hold different numbers of tokens, as in Gemma 4.

Every block of vLLM's pool has the same number of bytes, so a group of layers with less KV for each token gets
longer blocks. The span cache holds its own blocks in units of the `common` size, a multiple of them all. A
group with several blocks to a unit then counts as several *lanes*, each with one block to a unit:

    tokens               0      16     32     48     64
    group 0, size 16     | lane 0 | lane 1 | lane 0 | lane 1 |
    group 1, size 32     |     lane 2      |     lane 2      |

So the scheduler's side deals with one size, and takes each lane for a group. The workers get vLLM's groups.

A group of recurrent layers has no lane, since its blocks hold a state and not the KV of some tokens.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import NamedTuple

from vllm_patches.spans.messages import Blocks, Step


class Lane(NamedTuple):
    """`num_after` of its group's blocks follow its own in a unit."""

    group: int
    num_after: int

    def hash_of(self, unit_hash: bytes) -> bytes:
        """The blocks of one group need different hashes."""
        return bytes([unit_hash[0] ^ self.num_after]) + unit_hash[1:] if self.num_after else unit_hash


@dataclass(frozen=True)
class BlockSizes:
    by_group: tuple[int, ...]
    recurrent: tuple[int, ...] = ()

    @cached_property
    def common(self) -> int:
        return math.lcm(*self.by_group)

    @cached_property
    def smallest(self) -> int:
        """The largest size that divides them all."""
        return math.gcd(*self.by_group)

    @property
    def are_equal(self) -> bool:
        return self.common == self.smallest

    @property
    def lanes_are_groups(self) -> bool:
        return self.are_equal and not self.recurrent

    @cached_property
    def _num_lanes(self) -> dict[int, int]:
        sizes = enumerate(self.by_group)
        return {group: self.common // size for group, size in sizes if group not in self.recurrent}

    @cached_property
    def lanes(self) -> list[Lane]:
        counts = self._num_lanes.items()
        return [Lane(group, after) for group, count in counts for after in reversed(range(count))]

    def join(self, by_lane: Blocks) -> Blocks:
        """From a table for each lane to a table for each group.

        The recurrent groups' tables may follow the lanes. Otherwise they are made of null blocks.
        """
        if self.lanes_are_groups:
            return by_lane
        lanes, tables = iter(by_lane), {}
        for group, count in self._num_lanes.items():
            tables[group] = list(chain.from_iterable(zip(*islice(lanes, count), strict=True)))
        tables |= {group: next(lanes, [0] * len(by_lane[0])) for group in self.recurrent}
        return tuple(tables[group] for group in sorted(tables))

    def with_lanes_joined(self, step: Step) -> Step:
        """The request's own tables are vLLM's, so only those of its rows and copies are by lane."""
        if self.lanes_are_groups:
            return step
        rows = [row._replace(block_ids=row.block_ids and self.join(row.block_ids)) for row in step.rows]
        copies = [copy._replace(block_ids=self.join(copy.block_ids)) for copy in step.copies]
        return step._replace(rows=rows, copies=copies)

    def up_to(self, tables: Blocks, num_tokens: int) -> Blocks:
        """Of each group's table, the blocks that the first `num_tokens` tokens need."""
        pairs = zip(tables, self.by_group, strict=True)
        return tuple(table[: -(-num_tokens // size)] for table, size in pairs)

    def in_smallest_blocks(self, step: Step) -> Step:
        """For finding slots: the step as if every block were cut into blocks of the `smallest` size."""
        if self.are_equal:
            return step
        copies = [copy._replace(block_ids=self._split(copy.block_ids)) for copy in step.copies]
        return step._replace(block_ids=self._split(step.block_ids), copies=copies)

    def _split(self, tables: Blocks) -> Blocks:
        """Each slot keeps its number. The tables are cut to one length."""
        counts = (size // self.smallest for size in self.by_group)
        split = [
            [block * count + part for block in table for part in range(count)]
            for table, count in zip(tables, counts, strict=True)
        ]
        length = min(map(len, split))
        return tuple(table[:length] for table in split)
