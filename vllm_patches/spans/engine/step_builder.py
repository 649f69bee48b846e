"""From a proposal that vLLM has accepted to the step that the workers are sent."""

from vllm_patches.spans.engine import leases
from vllm_patches.spans.engine.placement import Placement
from vllm_patches.spans.engine.pool import Pool
from vllm_patches.spans.engine.request_state import RequestState
from vllm_patches.spans.engine.source import Source, block_ids
from vllm_patches.spans.engine.sources import Sources
from vllm_patches.spans.engine.stats import SpanCacheStats
from vllm_patches.spans.messages import Copy, Question, Row, Step
from vllm_patches.spans.planning.intervals import clip
from vllm_patches.spans.planning.progress import Event
from vllm_patches.spans.planning.proposal import Proposal
from vllm_patches.spans.planning.segments import CachedSegment, SplicedSegment


class StepBuilder:
    def __init__(self, pool: Pool, sources: Sources, stats: SpanCacheStats) -> None:
        self._pool, self._sources, self._stats = pool, sources, stats

    def commit(self, state: RequestState, proposal: Proposal, placement: Placement) -> Step:
        """Also moves the request and its sources on, as if the step had run."""
        request, walk = state.request, proposal.walk
        rows = [Row(start, end) for start, end in walk.runs]
        for key, end in proposal.source_ends.items():
            source = self._sources.leased[key]
            rows.append(source_row(source, end))
            self._stats.record_source_work(state, source, end)
            self._sources.advance(source, end)
        if not rows:
            # The one token of a step that only copies.
            rows.append(Row(0, 1, request.prompt_token_ids[:1], placement.unread_blocks(state)))
        copies, question = self._copies(state, proposal, placement), None
        state.num_walked_tokens = walk.end
        if revision := state.revision:
            copies += revision.take_copies()
            if walk.end >= state.plan.repairs[-1].stage.start:
                revision.publish()
                state.revision = None
        if stage := state.plan.stage:
            probe = stage.probe
            if walk.runs and walk.end > probe.question_start:
                start = max(walk.runs[-1][0], probe.question_start)
                echo = probe.echo[start - probe.question_start : walk.end - probe.question_start]
                question = Question(
                    start, walk.end, state.probe_attempt, echo, clip(stage.kept, start, walk.end)
                )
            if walk.end == stage.end:
                state.on(Event.PROMPT_PROBED)
        if proposal.is_last:
            state.on(Event.SEGMENTS_PASSED)
        leases.release_passed(state, self._sources, walk.end)
        # vLLM is about to add the scheduled tokens to its count, which must then be where the walk ended.
        # A step that computes 0-55 and 123-155 and copies 55-123 schedules 87 tokens and ends at 155, so
        # the count is set to 68. If it also computes 100 tokens of a source, the count is set to -32.
        request.num_computed_tokens = proposal.num_final_tokens - proposal.num_tokens
        step = Step(request.block_ids(), rows, copies, proposal.is_last, question)
        return self._pool.block_sizes.with_lanes_joined(placement.for_workers(state, step, walk.end))

    def _copies(self, state: RequestState, proposal: Proposal, placement: Placement) -> list[Copy]:
        copies = []
        for index in proposal.walk.passed:
            segment = state.plan.segments[index]
            if isinstance(segment, SplicedSegment) and segment.end <= state.num_placed_tokens:
                copies += placement.copies_for_repair(state, segment)
            elif isinstance(segment, SplicedSegment):
                source, start = state.leases[index], max(segment.start, proposal.start)
                offset = segment.offset + start - segment.start
                copies += placement.copies(state, segment, source, start)
                self._stats.record_copy(
                    state, SplicedSegment(start, segment.end, segment.span, offset), source
                )
            elif isinstance(segment, CachedSegment) and state.cached_runs:
                copies.append(state.cached_runs.copy(segment))
        return copies


def source_row(source: Source, end: int) -> Row:
    start, tokens = source.num_computed_tokens, source.document.tokens
    return Row(start, end, tokens[start:end], block_ids(source.tables_of_its_row()), *tokens[end : end + 1])
