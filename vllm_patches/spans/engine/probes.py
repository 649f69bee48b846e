"""From the scores of a request's probe to its next pass."""

import itertools
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np
from cachetools import LRUCache

from vllm_patches.spans.engine.placement import Placement
from vllm_patches.spans.engine.request_state import RequestState
from vllm_patches.spans.engine.revision import Revision
from vllm_patches.spans.engine.stats import SpanCacheStats
from vllm_patches.spans.messages import Question
from vllm_patches.spans.planning import repair
from vllm_patches.spans.planning.intervals import Interval
from vllm_patches.spans.planning.plan import Plan
from vllm_patches.spans.planning.progress import Event, Phase
from vllm_patches.spans.planning.stages import Stage, revised_blocks
from vllm_patches.spans.planning.staging import MAX_REMEMBERED


class Probes:
    """Choices are remembered by stage. So a turn that comes again needs no probe, is a prefix hit, and gets
    the same gaps even where rounding would have decided a near tie the other way."""

    def __init__(self, states: Mapping[str, RequestState], stats: SpanCacheStats) -> None:
        self._states, self._stats = states, stats
        self._remembered: LRUCache[bytes, Sequence[Interval]] = LRUCache(MAX_REMEMBERED)
        # Numbered across requests, since a client may abort one and use its id again.
        self._attempts = itertools.count(1)
        self._probing: dict[bytes, RequestState] = {}
        # A replay that has no model puts its own rule here.
        self.choose_gaps = lambda *arguments: repair.choose_gaps(*arguments)

    def furthest(self, plan: Plan) -> Plan:
        """The last pass that is known, for a request that has no blocks yet."""
        return plan.with_choices(ChainMap(dict(plan.choices), self._remembered)) if plan.stages else plan

    def step_back(self, state: RequestState) -> None:
        """For a waiting request whose pass needs KV that is gone. It tries the turn before, then stage 1."""
        num_repairs = len(state.plan.repairs) - 1
        num_repairs = min(num_repairs, 1) if state.has_stepped_back else num_repairs
        state.set_plan(state.plan.with_choices(state.plan.choices, num_repairs))
        state.has_stepped_back = True

    def forget_choices(self) -> None:
        self._remembered.clear()

    def is_duplicate(self, state: RequestState) -> bool:
        """Whether another request with the same prompt is on its way through it, as happens with `n > 1`."""
        return bool(state.plan.stages) and self._probing.get(state.plan.stages[-1].key, state) is not state

    def started(self, state: RequestState) -> None:
        self._probing.setdefault(state.plan.stages[-1].key, state)
        state.probe_attempt = state.probe_attempt or next(self._attempts)

    def ended(self, state: RequestState) -> None:
        """It is past its segments, or has left them. Scores that are still on their way will be ignored."""
        state.scores, state.probe_attempt, state.num_placed_tokens = None, 0, 0
        if state.plan.stages and not self.is_duplicate(state):
            self._probing.pop(state.plan.stages[-1].key, None)

    def start_again(self, state: RequestState) -> None:
        """For a request that can no longer rely on what its earlier passes left."""
        self.ended(state)
        if state.revision:
            state.revision.release()
        state.revision, state.has_stepped_back = None, False
        if state.plan.stages:
            state.set_plan(state.plan.with_choices(state.plan.choices))

    def scored(
        self, request_id: str, question: Question, scores: Sequence[float] | None, placement: Placement
    ) -> None:
        """A step has computed some of the question. Its `scores` are None if the workers could not score."""
        state = self._states.get(request_id)
        if not (state and (stage := state.plan.stage) and state.probe_attempt == question.attempt):
            return
        if state.scores is None:
            state.scores = np.zeros(stage.end)
        so_far = state.scores[: question.end]
        np.maximum(so_far, np.nan if scores is None else scores, out=so_far)
        if question.end == stage.end:
            gaps = self._choose(state, stage, placement.scores_by_position(state.plan, state.scores))
            self._begin_repair(state, stage, gaps, placement)

    def _choose(self, state: RequestState, stage: Stage, scores: np.ndarray) -> Sequence[Interval]:
        plan = state.plan
        everything = [(plan.stages[0].start, stage.end)]
        if not np.isfinite(scores).all():
            self._stats.record_failed_probe(state)
            return everything
        if stage.key not in self._remembered:
            gaps = self.choose_gaps(
                stage.probe, cast(Sequence[float], scores), plan.earlier_stretches, plan.unrepaired
            )
            self._remembered[stage.key] = everything if gaps is None else gaps
        return self._remembered[stage.key]

    def _begin_repair(
        self, state: RequestState, stage: Stage, gaps: Sequence[Interval], placement: Placement
    ) -> None:
        state.set_plan(state.plan.with_choices({**state.plan.choices, stage.key: gaps}).with_kept_in_place())
        # With nothing to repair, only the token that the answer is sampled from is computed again.
        recomputed = stage.recomputed(gaps) or [(min(stage.end, state.plan.num_prompt_tokens - 1), stage.end)]
        state.num_walked_tokens, state.num_placed_tokens = recomputed[0][0], stage.end
        state.scores, state.probe_attempt = None, 0
        if indices := revised_blocks(stage, gaps, placement.pool.block_size):
            state.revision = Revision(state.request, placement.pool, indices)
        state.on(Event.GAPS_CHOSEN)
        self._stats.record_repair(state, stage, recomputed)
        for other in self._states.values():
            if other.phase is Phase.WAITING and other.plan.stage and other.plan.stage.key == stage.key:
                other.set_plan(self.furthest(other.plan))
