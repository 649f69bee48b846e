"""Everything that the scheduler keeps for one request with a plan."""

from dataclasses import dataclass, field

import numpy as np

from vllm_patches.spans.engine.cached_runs import CachedRuns
from vllm_patches.spans.engine.interfaces import Request
from vllm_patches.spans.engine.source import Source
from vllm_patches.spans.planning.keys import ApproximateHasher
from vllm_patches.spans.planning.plan import Plan
from vllm_patches.spans.planning.progress import Event, Phase


@dataclass(eq=False)
class RequestState:
    """
    leases: the sources of the next few spliced segments, in order, by the segment's index.
    cached_runs: holds the blocks of the plan's cached segments.
    num_probed_tokens, probe_attempt, scores: how far the probe is, its number (0 if none is under
        way), and its scores so far.
    num_blocks_awaited: once it has found no room to start, the fewest free blocks with which it could.
    """

    request: Request
    plan: Plan
    phase: Phase = Phase.WAITING
    leases: dict[int, Source] = field(default_factory=dict)
    cached_runs: CachedRuns | None = None
    num_probed_tokens: int = 0
    probe_attempt: int = 0
    scores: np.ndarray | None = None
    num_blocks_awaited: int = 0

    def on(self, event: Event) -> None:
        self.phase = self.phase.after(event)

    def set_plan(self, plan: Plan) -> None:
        """For a plan with splices. The request's block hashes follow it."""
        self.plan, self.num_blocks_awaited, request = plan, 0, self.request
        hasher = ApproximateHasher(
            plan.spliced,
            plan.documents,
            request.hash_block_size,
            plan.tenant,
            bool(plan.probe),
            plan.num_hash_lookahead_tokens,
            request.media,
            is_for_one_question=bool(plan.prompt_key),
            is_shared=plan.is_shared,
        )
        request.rehash_from(plan.num_exact_blocks, hasher)
