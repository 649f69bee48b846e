"""From the scores of a request's probe to its final plan."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
from cachetools import LRUCache

from vllm_patches.spans.engine.placement import Placement
from vllm_patches.spans.engine.request_state import RequestState
from vllm_patches.spans.engine.stats import SpanCacheStats
from vllm_patches.spans.fallbacks import FallbackReason
from vllm_patches.spans.messages import Question
from vllm_patches.spans.planning import repair
from vllm_patches.spans.planning.intervals import Interval
from vllm_patches.spans.planning.progress import Event, Phase

_MAX_REMEMBERED = 4096


class Probes:
    """Choices are remembered by prompt. So the same prompt again needs no probe, is a prefix hit, and gets
    the same gaps even where rounding would have decided a near tie the other way."""

    def __init__(self, states: Mapping[str, RequestState], stats: SpanCacheStats) -> None:
        self._states, self._stats = states, stats
        # None stands for exact computation.
        self._remembered: LRUCache[bytes, list[Interval] | None] = LRUCache(_MAX_REMEMBERED)
        # Numbered across requests, since a client may abort one and use its id again.
        self._attempts = itertools.count(1)
        self._probing: dict[bytes, RequestState] = {}

    def use_remembered_gaps(self, state: RequestState) -> None:
        """For a request that has no blocks yet."""
        if state.plan.probe and state.plan.prompt_key in self._remembered:
            state.set_plan(state.plan.with_gaps(self._chosen_gaps(state)))

    def forget_choices(self) -> None:
        self._remembered.clear()

    def is_duplicate(self, state: RequestState) -> bool:
        """Whether another request with the same prompt is being probed, as happens with `n > 1`."""
        return self._probing.get(state.plan.prompt_key, state) is not state

    def started(self, state: RequestState) -> None:
        self._probing[state.plan.prompt_key] = state
        state.probe_attempt = state.probe_attempt or next(self._attempts)

    def abandoned(self, state: RequestState) -> None:
        """Scores that are still on their way will be ignored."""
        state.scores, state.probe_attempt = None, 0
        if not self.is_duplicate(state):
            self._probing.pop(state.plan.prompt_key, None)

    def scored(
        self, request_id: str, question: Question, scores: Sequence[float] | None, placement: Placement
    ) -> None:
        """A step has computed some of the question. Its `scores` are None if the workers could not score."""
        state = self._states.get(request_id)
        if not (state and state.plan.probe and state.probe_attempt == question.attempt):
            return
        if state.scores is None:
            state.scores = np.zeros(state.plan.num_prompt_tokens)
        so_far = state.scores[: question.end]
        np.maximum(so_far, np.nan if scores is None else scores, out=so_far)
        if question.end < state.plan.num_prompt_tokens:
            return
        state.scores = placement.scores_by_position(state.plan, state.scores)
        if np.isfinite(state.scores).all():
            self._remembered[state.plan.prompt_key] = repair.choose_gaps(
                state.plan.probe, state.scores.tolist()
            )
            gaps = self._chosen_gaps(state)
        else:
            self._stats.record_failed_probe()
            gaps = list(state.plan.spans)
        self._repair(state, gaps)

    def _chosen_gaps(self, state: RequestState) -> list[Interval]:
        if (gaps := self._remembered[state.plan.prompt_key]) is None and state.plan.is_marked:
            self._stats.record_fallback(state.request.request_id, FallbackReason.ATTENTION_TOO_SPREAD)
        return gaps or list(state.plan.spans)

    def _repair(self, state: RequestState, gaps: list[Interval]) -> None:
        key = state.plan.prompt_key
        self._stats.record_probe(state.plan)
        self.abandoned(state)
        state.set_plan(state.plan.with_gaps(gaps))
        state.on(Event.GAPS_CHOSEN)
        self._stats.record_repair(state)
        for other in self._states.values():
            if other.phase is Phase.WAITING and other.plan.prompt_key == key:
                self.use_remembered_gaps(other)
