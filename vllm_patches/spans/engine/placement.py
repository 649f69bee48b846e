"""How a source's KV gets to where a request reads it."""

from typing import NamedTuple

import numpy as np

from vllm_patches.spans.engine.pool import Pool
from vllm_patches.spans.engine.request_state import RequestState
from vllm_patches.spans.engine.source import Source, block_ids
from vllm_patches.spans.messages import Blocks, Copy, Step
from vllm_patches.spans.planning.plan import Plan
from vllm_patches.spans.planning.segments import SplicedSegment


class Allocation(NamedTuple):
    """What to ask of vLLM for a proposal.

    num_new_tokens: slots past vLLM's count of computed tokens, for spliced tokens as well as computed ones.
    reserved_blocks: must be left free, for sources and for the other requests' next tokens.
    may_start_without_full_room: the request may start although its generated tokens do not fit yet.
    """

    num_new_tokens: int
    reserved_blocks: int
    may_start_without_full_room: bool


class Placement:
    """By copying it into the request's own blocks. A feature may put another way in its place."""

    copies_cached_runs = True

    def __init__(self, pool: Pool) -> None:
        self.pool = pool

    def num_prompt_blocks(self, plan: Plan) -> int:
        num_slots = plan.num_prompt_tokens + self.pool.drafting.num_lookahead_tokens
        return self.pool.num_groups * -(-num_slots // self.pool.block_size)

    def num_source_blocks(self, plan: Plan) -> int:
        hashes = (document.hashes for document in plan.documents.values())
        return self.pool.num_groups * len(set().union(*hashes))

    def replans(self, state: RequestState) -> bool:
        """Whether it has just given a waiting request another plan."""
        return False

    def allocation(
        self, state: RequestState, asked: Allocation, num_computed_tokens: int, end: int
    ) -> Allocation:
        """What to ask for instead, for a step that reaches `end`."""
        return asked

    def allocated(self, state: RequestState, end: int) -> None:
        """vLLM has accepted a step that reaches `end`."""

    def copies(self, state: RequestState, segment: SplicedSegment, source: Source, start: int) -> list[Copy]:
        """For the segment's positions from `start` on."""
        return [Copy(start, segment.end, segment.offset + start - segment.start, tables_to_copy(source))]

    def copies_for_repair(self, state: RequestState, segment: SplicedSegment) -> list[Copy]:
        """None, since the probe's are still in place."""
        return []

    def unread_blocks(self, state: RequestState) -> Blocks:
        """For a token whose result nobody wants. vLLM never reads block 0."""
        return tuple([0] for _ in range(self.pool.num_groups))

    def for_workers(self, state: RequestState, step: Step, end: int) -> Step:
        return step

    def scores_by_position(self, plan: Plan, by_slot: np.ndarray) -> np.ndarray:
        return by_slot

    def release_unneeded(self, state: RequestState) -> None:
        """Of what it holds for the request beyond its leases, all that no row has read."""

    def release(self, state: RequestState) -> None:
        """The request has ended, or is preempted."""


def tables_to_copy(source: Source) -> Blocks:
    """Nothing is copied from the anchor, so the null block stands for its blocks."""
    return tuple([0] * source.first_block + ids for ids in block_ids(source.tables))
