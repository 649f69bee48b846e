"""Which of a source's blocks a request reads where they are, and where the leftover tokens go.

No query lies inside a segment. So each query sees either all of a segment's keys or none, and their order in
the cache does not matter. The source's whole blocks therefore take the place of the request's whole blocks,
whatever the alignment, and the leftover tokens are copied into the slots that remain. With blocks of 4:

    source    | .  a  b  c | d  e  f  g | h  i  j  k | l  .  .  . |
    request   | .  .  .  a | d  e  f  g | h  i  j  k | b  c  l  . |
                 private      shared       shared       private

A copied key is rotated to its true position. A shared key cannot be, so attention rotates the query back.
"""

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from vllm_patches.spans.messages import Blocks, Copy, SharedBlocks
from vllm_patches.spans.planning.plan import Plan
from vllm_patches.spans.planning.segments import SplicedSegment


class Leftover(NamedTuple):
    """The slots of the request's positions [start, end) take the source's tokens from `offset` on."""

    start: int
    end: int
    offset: int


class Arrangement(NamedTuple):
    """Of one segment. The source's blocks from `first_source_block` on stand at `shared`."""

    shared: SharedBlocks
    first_source_block: int
    leftovers: list[Leftover]

    def copies(self, source: Blocks, position: int = 0) -> list[Copy]:
        """Those that fill the slots from `position` on."""
        shift = self.shared.shift
        return [
            Copy(max(start, position), end, offset + max(position - start, 0), source, shift - start + offset)
            for start, end, offset in self.leftovers
            if end > position
        ]


def place(segment: SplicedSegment, block_size: int) -> Arrangement:
    start, end, _, offset = segment
    shift = start - offset
    first, first_in_source = -(-start // block_size), -(-offset // block_size)
    count = max(min(end // block_size - first, (end - shift) // block_size - first_in_source), 0)
    shared = SharedBlocks(first, count, shift)
    if not count:
        return Arrangement(shared, first_in_source, [Leftover(start, end, offset)])
    # The leftover tokens are numbered in order, and so are the free slots. Each numbering jumps over the
    # shared blocks, but at a place of its own.
    jump = count * block_size
    slots_before, tokens_before = first * block_size - start, first_in_source * block_size - offset
    cuts = sorted({0, slots_before, tokens_before, end - start - jump})
    leftovers = []
    for low, high in pairwise(cuts):
        slot = start + low + jump * (low >= slots_before)
        leftovers.append(Leftover(slot, slot + high - low, offset + low + jump * (low >= tokens_before)))
    return Arrangement(shared, first_in_source, leftovers)


def shared_indices(plan: Plan, block_size: int) -> set[int]:
    """The places in the request's block table that take no block of its own."""
    return {index for segment in plan.spliced for index in place(segment, block_size).shared.indices}


def num_shared_blocks(plan: Plan, block_size: int) -> int:
    return sum(place(segment, block_size).shared.num_blocks for segment in plan.spliced)


def least_shared_blocks(plan: Plan, block_size: int) -> int:
    """How many blocks are shared in the end, unless a probe chooses over twice the usual tokens.

    A request that then finds no room is preempted, and copies its spans if it still has none.
    """
    if not plan.probe:
        return num_shared_blocks(plan, block_size)
    num_segments = len(plan.spliced) + plan.probe.max_runs
    # A segment leaves less than a block over at each end.
    num_private = min(2 * plan.probe.usual_tokens, plan.probe.most_tokens) + num_segments * 2 * (
        block_size - 1
    )
    return max(sum(one.end - one.start for one in plan.spliced) - num_private, 0) // block_size


def slots_by_position(segments: Iterable[SplicedSegment], num_tokens: int, block_size: int) -> list[int]:
    """For each position of the prompt, the position whose slot holds its KV."""
    slots = list(range(num_tokens))
    for segment in segments:
        (first, count, shift), first_in_source, leftovers = place(segment, block_size)
        whole = Leftover(first * block_size, (first + count) * block_size, first_in_source * block_size)
        for start, end, offset in (whole, *leftovers):
            slots[offset + shift : offset + shift + end - start] = range(start, end)
    return slots
