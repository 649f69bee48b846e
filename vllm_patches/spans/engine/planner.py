"""Plans the steps of requests with plans, from inside vLLM's own scheduling loop.

For each request vLLM calls, in this order:

    propose    it offers the request some tokens, and we say how many it takes
    allocated  it has found the blocks; a request of higher priority can still preempt this one
    commit     the step is settled, for all requests at once

vLLM is told only of tokens that are really computed, a source's included. So its budgets, priorities and
preemption work as they do for any request.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from vllm_patches.spans.engine import leases
from vllm_patches.spans.engine.interfaces import Request, StepLimits
from vllm_patches.spans.engine.placement import Allocation, Placement
from vllm_patches.spans.engine.pool import Pool
from vllm_patches.spans.engine.probes import Probes
from vllm_patches.spans.engine.request_state import RequestState
from vllm_patches.spans.engine.sources import Sources
from vllm_patches.spans.engine.stats import SpanCacheStats
from vllm_patches.spans.engine.step_builder import StepBuilder
from vllm_patches.spans.messages import Question, Step
from vllm_patches.spans.planning.drafting import with_rows_charged
from vllm_patches.spans.planning.plan import Plan
from vllm_patches.spans.planning.progress import Event, Phase, Progress
from vllm_patches.spans.planning.proposal import Budget, Proposal, propose


@dataclass
class PendingStep:
    """The step that vLLM is scheduling. All by request id, but `busy_sources`, which holds sources' keys.

    still_without_room: waiting requests that vLLM is to turn away without a look at their spans.
    num_lacking_blocks: for those that it has looked at and turned away, at least how many more it needed.
    """

    proposals: dict[str, Proposal] = field(default_factory=dict)
    progress: dict[str, Progress] = field(default_factory=dict)
    allocated: set[str] = field(default_factory=set)
    still_without_room: set[str] = field(default_factory=set)
    num_lacking_blocks: dict[str, int] = field(default_factory=dict)
    busy_sources: set[bytes] = field(default_factory=set)
    num_extra_rows: int = 0
    num_tokens: int = 0


class Planner:
    """`max_context_tokens` bounds extra rows times the longest prompt, where attention's memory grows so."""

    def __init__(
        self,
        states: dict[str, RequestState],
        pool: Pool,
        limits: StepLimits,
        stats: SpanCacheStats,
        max_context_tokens: int | None = None,
        sources: Sources | None = None,
    ) -> None:
        self._pool, self._limits, self._stats = pool, limits, stats
        self.max_context_tokens = max_context_tokens
        self.sources = sources or Sources(pool)
        self.states = states
        self._steps = StepBuilder(pool, self.sources, stats)
        self.probes = Probes(states, stats)
        self.placement = Placement(pool)
        self.pending = PendingStep()

    def add(self, request: Request, plan: Plan) -> RequestState:
        state = self.states[request.request_id] = RequestState(request, plan)
        state.set_plan(self.probes.furthest(plan))
        return state

    def propose(self, state: RequestState, num_computed_tokens: int, num_offered_tokens: int) -> int:
        """How many tokens to compute for the request in this step. With 0 it waits."""
        progress = Progress(
            state.phase,
            num_computed_tokens,
            state.request.num_tokens,
            state.num_walked_tokens,
            state.num_placed_tokens,
        )
        if not progress.needs_proposal(state.plan):
            return num_offered_tokens
        if state.phase is Phase.AWAITING_SCORES or (
            state.phase is Phase.WAITING and self.probes.is_duplicate(state)
        ):
            return 0
        if state.phase is Phase.WAITING and self._still_has_no_room(state):
            # Not 0, with which the requests behind it would pass it for ever.
            self.pending.still_without_room.add(state.request.request_id)
            return num_offered_tokens
        if state.phase is Phase.WAITING and self.placement.replans(state):
            # vLLM has looked for a prefix hit under hashes that are no longer the request's.
            return 0
        position = progress.position(state.plan)
        if state.phase is Phase.WAITING and not state.cached_runs and self.placement.copies_cached_runs:
            leases.take_cached_runs(state, position, self.placement)
        if state.phase is Phase.WAITING and state.plan.lacks_kept(position):
            leases.release(state, self.sources)
            self.probes.step_back(state)
            return 0
        position = max(position, state.num_placed_tokens)
        leases.lease_ahead(state, position, self.sources, self.placement, self._headroom(state))
        should_wait = self.sources.backing.look_up(state.leases.values(), state.request.request_id)
        if should_wait and not state.request.is_running:
            leases.release(state, self.sources)
            return 0
        budget = self._budget(state, progress, num_offered_tokens)
        proposal = with_rows_charged(
            lambda allowed: propose(state.plan, progress, allowed, state.leases), budget, self._pool.drafting
        )
        self.pending.proposals[state.request.request_id] = proposal
        self.pending.progress[state.request.request_id] = progress
        return proposal.num_tokens

    def extra_rows_fill_the_batch(self) -> bool:
        """If so, vLLM must not start another request, although it believes that there is a row for one."""
        return 0 < self.pending.num_extra_rows >= self._limits.num_free_rows

    def allocation(self, request_id: str) -> Allocation | None:
        """None for a request that vLLM allocates for as usual."""
        proposal = self.pending.proposals.get(request_id)
        if proposal is None:
            return None
        state = self.states[request_id]
        reserved_blocks = sum(source.num_missing_blocks for source in leases.leased_by(state))
        reserved_blocks += state.revision.num_needed_blocks if state.revision else 0
        end, is_starting = proposal.walk.end, state.plan.is_approximate and not state.request.is_running
        if is_starting:
            # It takes all its room at once. If it came for its prompt's blocks only when its sources were
            # computed, other requests would have been admitted into that room, and be preempted for it.
            end = max(end, state.plan.num_prompt_tokens)
            reserved_blocks += self._headroom(state)
        num_computed_tokens = self.pending.progress[request_id].num_computed_tokens
        has_generated = state.request.num_tokens > state.plan.num_prompt_tokens
        asked = Allocation(max(end - num_computed_tokens, 1), reserved_blocks, is_starting and has_generated)
        return self.placement.allocation(state, asked, num_computed_tokens, end)

    def found_no_room(self, request_id: str, allocation: Allocation) -> None:
        """vLLM has refused the allocation."""
        pool = self._pool
        num_needed = (
            allocation.reserved_blocks + allocation.num_new_tokens // pool.block_size * pool.num_groups
        )
        # A hit on a recurrent state is also refused, for one step, while that state is being computed.
        if num_needed > pool.num_free_blocks or not pool.block_sizes.recurrent:
            self.pending.num_lacking_blocks[request_id] = max(num_needed - pool.num_free_blocks, 1)

    def allocated(self, request_id: str, num_tokens: int) -> None:
        pending = self.pending
        pending.num_tokens += num_tokens + self._pool.drafting.num_tokens_per_row
        if proposal := pending.proposals.get(request_id):
            state = self.states[request_id]
            state.num_blocks_awaited = 0
            if state.plan.probe:
                state.on(Event.PROBE_ALLOCATED)
                self.probes.started(state)
            elif state.phase is not Phase.REPAIRING:
                state.on(Event.BLOCKS_ALLOCATED)
            self.placement.allocated(state, proposal.walk.end)
            state.request.publish_blocks(proposal.num_final_tokens)
            for source in leases.leased_by(state):
                self.sources.allocate(source)
            if state.revision:
                state.revision.begin(self._num_spare_blocks(state) - state.revision.num_needed_blocks)
            self.sources.backing.allocated(state.leases.values())
            pending.allocated.add(request_id)
            pending.busy_sources.update(proposal.source_ends)
            pending.num_extra_rows += proposal.num_extra_rows

    def started(self, state: RequestState, prefix_hit: int) -> None:
        """vLLM has moved the request from waiting to running in this step."""
        self._stats.record_start(state, prefix_hit)
        # The copies that were hit will be evicted long before their sources, which must still be there then.
        for span in dict.fromkeys(one.span for one in state.plan.spliced if one.end <= prefix_hit):
            self.sources.touch(state.plan.documents[span])
        if state.phase is Phase.WAITING and state.request.request_id not in self.pending.proposals:
            state.on(Event.SEGMENTS_PASSED)

    def commit(self, scheduled_ids: Container[str]) -> dict[str, Step]:
        """What the workers have to do, by request id."""
        pending, self.pending = self.pending, PendingStep()
        for request_id, state in self.states.items():
            is_planned = state.phase is Phase.ORDINARY or request_id in pending.allocated
            if request_id in scheduled_ids and not is_planned:
                raise RuntimeError(f"span_cache: request {request_id} was scheduled past our wrappers")
        steps = {
            request_id: self._steps.commit(self.states[request_id], proposal, self.placement)
            for request_id, proposal in pending.proposals.items()
            if request_id in pending.allocated
        }
        for state in map(self.states.__getitem__, pending.proposals):
            if not state.request.is_running:
                # Blocks held for a waiting request could keep the running ones from finishing.
                leases.release(state, self.sources)
                if num_lacking := pending.num_lacking_blocks.get(state.request.request_id):
                    state.num_blocks_awaited = self._num_spare_blocks(state) + num_lacking
            elif state.phase is Phase.ORDINARY:
                self.placement.release_unneeded(state)
                self.probes.ended(state)
        return steps

    def scored(self, request_id: str, question: Question, scores: Sequence[float] | None) -> None:
        self.probes.scored(request_id, question, scores, self.placement)

    def preempt(self, state: RequestState) -> None:
        request, pending = state.request, self.pending
        proposal = pending.proposals.pop(request.request_id, None)
        if proposal and request.request_id in pending.allocated:
            pending.allocated.remove(request.request_id)
            pending.busy_sources.difference_update(proposal.source_ends)
            pending.num_extra_rows -= proposal.num_extra_rows
        # Blocks are published as they are allocated. If this step had some, they will now never be filled.
        request.unpublish_blocks_from(request.num_computed_tokens // self._pool.block_size)
        leases.release(state, self.sources)
        self.placement.release(state)
        state.on(Event.PREEMPTED)
        self.probes.start_again(state)
        if not state.plan.is_approximate:
            # The connector is asked afresh when the request resumes.
            self.finish(state)

    def finish(self, state: RequestState) -> None:
        leases.release(state, self.sources)
        self.placement.release(state)
        self.probes.ended(state)
        if state.revision:
            state.revision.release()
        self._stats.forget(state.request.request_id)
        del self.states[state.request.request_id]

    def release_sources(self) -> None:
        """For when the weights change. A request keeps only what it has already read."""
        for state in self.states.values():
            leases.release(state, self.sources)
            self.placement.release_unneeded(state)

    def _still_has_no_room(self, state: RequestState) -> bool:
        """Leasing thousands of sources only to release them again would slow every step down."""
        is_awaiting = state.num_blocks_awaited and self._limits.num_running
        return bool(is_awaiting) and self._num_spare_blocks(state) < state.num_blocks_awaited

    def _num_spare_blocks(self, state: RequestState) -> int:
        return max(self._pool.num_free_blocks - self._headroom(state), 0)

    def _headroom(self, state: RequestState) -> int:
        """A block for each other running request, which may need one for its next token."""
        num_groups = self._pool.num_groups + len(self._pool.block_sizes.recurrent)
        return num_groups * (self._limits.num_running - state.request.is_running)

    def _budget(self, state: RequestState, progress: Progress, num_offered_tokens: int) -> Budget:
        pending, num_tokens = self.pending, num_offered_tokens
        if num_offered_tokens >= progress.num_tokens - progress.num_computed_tokens:
            # vLLM offers no more than the request has left, but sources and holes come on top of that.
            num_taken = pending.num_tokens + self._pool.drafting.num_tokens_per_row
            num_tokens = max(num_tokens, self._limits.num_tokens_for_one_request(num_taken))
        num_rows = self._limits.num_free_rows + state.request.is_running
        if self.max_context_tokens is not None:
            longest = max(self._limits.longest_prefill, progress.num_tokens)
            num_rows = min(num_rows, 1 + self.max_context_tokens // longest)
        return Budget(num_tokens, max(num_rows - pending.num_extra_rows, 1), pending.busy_sources)
