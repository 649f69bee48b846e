"""From the scores of a request's probe to its final plan."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from vllm_patches.spans.planning import repair, sharing
from vllm_patches.spans.planning.intervals import Interval
from vllm_patches.spans.planning.progress import Event, Phase
from vllm_patches.spans.planning.step import Question
from vllm_patches.spans.scheduler.request_state import RequestState
from vllm_patches.spans.scheduler.stats import SpanCacheStats

_MAX_REMEMBERED = 4096


class Probes:
    """Choices are remembered by prompt. So the same prompt again needs no probe, is a prefix hit, and gets
    the same gaps even where rounding would have decided a near tie the other way."""

    def __init__(self, states: Mapping[str, RequestState], stats: SpanCacheStats, block_size: int) -> None:
        self._states, self._stats, self._block_size = states, stats, block_size
        self._remembered: dict[bytes, list[Interval]] = {}
        # Numbered across requests, since a client may abort one and use its id again.
        self._attempts = itertools.count(1)
        self._probing: dict[bytes, RequestState] = {}

    def use_remembered_gaps(self, state: RequestState) -> None:
        """For a request that has no blocks yet."""
        if state.plan.probe and (gaps := self._remembered.pop(state.plan.prompt_key, None)) is not None:
            self._remembered[state.plan.prompt_key] = gaps
            state.set_plan(state.plan.with_gaps(gaps))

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

    def scored(self, request_id: str, question: Question, scores: Sequence[float] | None) -> None:
        """A step has computed some of the question. Its `scores` are None if the workers could not score."""
        state = self._states.get(request_id)
        if not (state and state.plan.probe and state.probe_attempt == question.attempt):
            return
        if state.scores is None:
            state.scores = np.zeros(state.plan.num_prompt_tokens)
        state.scores[: question.end] += np.nan if scores is None else scores
        if question.end < state.plan.num_prompt_tokens:
            return
        if state.plan.is_shared:
            # The workers have scored slots.
            slots = sharing.slots_by_position(state.plan.spliced, question.end, self._block_size)
            state.scores = state.scores[slots]
        if np.isfinite(state.scores).all():
            gaps = self._remembered[state.plan.prompt_key] = repair.choose_gaps(
                state.plan.probe, state.scores.tolist()
            )
            if len(self._remembered) > _MAX_REMEMBERED:
                del self._remembered[next(iter(self._remembered))]
        else:
            self._stats.record_failed_probe()
            gaps = list(state.plan.spans)
        self._repair(state, gaps)

    def _repair(self, state: RequestState, gaps: list[Interval]) -> None:
        key = state.plan.prompt_key
        self.abandoned(state)
        state.set_plan(state.plan.with_gaps(gaps))
        state.on(Event.GAPS_CHOSEN)
        self._stats.record_repair(state)
        for other in self._states.values():
            if other.phase is Phase.WAITING and other.plan.prompt_key == key:
                self.use_remembered_gaps(other)
