"""From a proposal that vLLM has accepted to the step that the workers are sent."""

from vllm_patches.spans.planning.plan import Plan
from vllm_patches.spans.planning.progress import Event, Phase
from vllm_patches.spans.planning.proposal import Proposal
from vllm_patches.spans.planning.segments import CachedSegment, SplicedSegment
from vllm_patches.spans.planning.sharing import place
from vllm_patches.spans.planning.step import Blocks, Copy, Question, Row, Step
from vllm_patches.spans.scheduler import leases, sharing
from vllm_patches.spans.scheduler.request_state import RequestState
from vllm_patches.spans.scheduler.stats import SpanCacheStats
from vllm_patches.spans.store.pool import Pool
from vllm_patches.spans.store.sources import Source, Sources, block_ids


class StepBuilder:
    def __init__(self, pool: Pool, sources: Sources, stats: SpanCacheStats) -> None:
        self._pool, self._sources, self._stats = pool, sources, stats

    def commit(self, state: RequestState, proposal: Proposal) -> Step:
        """Also moves the request and its sources on, as if the step had run."""
        request, walk = state.request, proposal.walk
        rows = [Row(start, end) for start, end in walk.runs]
        for key, end in proposal.source_ends.items():
            source = self._sources.leased[key]
            rows.append(source_row(source, end))
            self._stats.record_source_work(state, source, end)
            self._sources.advance(source, end)
        if not rows:
            # The one token of a step that only copies. It writes to block 0, which vLLM never reads.
            null_block = tuple([0] for _ in range(self._pool.num_groups))
            rows.append(Row(0, 1, request.prompt_token_ids[:1], null_block))
        make_copies = self._copies_for_repair if state.phase is Phase.REPAIRING else self._copies
        copies = make_copies(state, proposal)
        question = None
        if probe := state.plan.probe:
            state.num_probed_tokens = walk.end
            if walk.runs and walk.end > probe.question_start:
                question = Question(
                    max(walk.runs[-1][0], probe.question_start), walk.end, state.probe_attempt
                )
            if walk.end == state.plan.num_prompt_tokens:
                state.on(Event.PROMPT_PROBED)
        if proposal.is_last:
            state.on(Event.SEGMENTS_PASSED)
        leases.release_passed(state, self._sources, walk.end)
        # vLLM is about to add the scheduled tokens to its count, which must then be where the walk ended.
        # A step that computes 0-55 and 123-155 and copies 55-123 schedules 87 tokens and ends at 155, so
        # the count is set to 68. If it also computes 100 tokens of a source, the count is set to -32.
        request.num_computed_tokens = num_final_tokens(state.plan, proposal) - proposal.num_tokens
        step = Step(request.block_ids(), rows, copies, proposal.is_last, question)
        if state.plan.is_shared:
            tables, shared = sharing.tables_for_workers(state, walk.end, self._pool.block_size)
            step = step._replace(block_ids=tables, shared=shared)
        return self._pool.block_sizes.with_lanes_joined(step)

    def _copies(self, state: RequestState, proposal: Proposal) -> list[Copy]:
        copies = []
        for index in proposal.walk.passed:
            if isinstance(segment := state.plan.segments[index], SplicedSegment):
                source, start = state.leases[index], max(segment.start, proposal.start)
                offset = segment.offset + start - segment.start
                if state.plan.is_shared:
                    copies += place(segment, self._pool.block_size).copies(_tables_to_copy(source), start)
                else:
                    copies.append(Copy(start, segment.end, offset, _tables_to_copy(source)))
                self._stats.record_copy(
                    state, SplicedSegment(start, segment.end, segment.span, offset), source
                )
            elif isinstance(segment, CachedSegment) and state.cached_runs:
                copies.append(state.cached_runs.copy(segment))
        return copies

    def _copies_for_repair(self, state: RequestState, proposal: Proposal) -> list[Copy]:
        """The probe's copies are still in place. But with shared blocks, the gaps make other leftovers."""
        copies = []
        for index in proposal.walk.passed if state.plan.is_shared else ():
            if isinstance(segment := state.plan.segments[index], SplicedSegment):
                tables = _tables_to_copy(state.shared_sources[segment.span])
                copies += place(segment, self._pool.block_size).copies(tables)
        return copies


def _tables_to_copy(source: Source) -> Blocks:
    """Nothing is copied from the anchor, so the null block stands for its blocks."""
    return tuple([0] * source.first_block + ids for ids in block_ids(source.tables))


def source_row(source: Source, end: int) -> Row:
    start, tokens = source.num_computed_tokens, source.document.tokens
    return Row(start, end, tokens[start:end], block_ids(source.tables_with_anchor()), *tokens[end : end + 1])


def num_final_tokens(plan: Plan, proposal: Proposal) -> int:
    """How much of the prompt has KV that will not change again. Past its first splice, a probe's may."""
    return min(proposal.walk.end, plan.segments[0].start) if plan.probe else proposal.walk.end
