"""Everything that the scheduler keeps for one request with a plan."""

from dataclasses import dataclass, field

import numpy as np

from vllm_patches.spans.engine.cached_runs import CachedRuns
from vllm_patches.spans.engine.interfaces import Request
from vllm_patches.spans.engine.revision import Revision
from vllm_patches.spans.engine.source import Source
from vllm_patches.spans.planning.plan import Plan
from vllm_patches.spans.planning.progress import Event, Phase


@dataclass(eq=False)
class RequestState:
    """
    leases: the sources of the next few spliced segments, in order, by the segment's index.
    cached_runs: holds the blocks of the plan's cached segments.
    num_walked_tokens, num_placed_tokens: see `Progress`.
    probe_attempt, scores: the probe's number (0 if none is under way), and its scores so far.
    revision: the blocks of earlier turns that its pass has yet to write again.
    has_stepped_back: since it began to wait, it has found the KV for one of its passes missing.
    num_blocks_awaited: once it has found no room to start, the fewest free blocks with which it could.
    """

    request: Request
    plan: Plan
    phase: Phase = Phase.WAITING
    leases: dict[int, Source] = field(default_factory=dict)
    cached_runs: CachedRuns | None = None
    num_walked_tokens: int = 0
    num_placed_tokens: int = 0
    revision: Revision | None = None
    has_stepped_back: bool = False
    probe_attempt: int = 0
    scores: np.ndarray | None = None
    num_blocks_awaited: int = 0

    def on(self, event: Event) -> None:
        self.phase = self.phase.after(event)

    def set_plan(self, plan: Plan) -> None:
        """For a plan with splices. The request's block hashes follow it."""
        self.plan, self.num_blocks_awaited, request = plan, 0, self.request
        request.rehash_from(plan.num_exact_blocks, plan.hasher(request.hash_block_size, request.media))
